"""Every name of PyTorch's that is not public. The compiler's are imported on first use."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...errors import InstallationError
from ...problem import dense_strides
from ...runtime import threads

_C: Any = torch._C


def _unwrapped(name: str) -> Callable[..., Any]:
    """One of PyTorch's C functions, which take a tenth of the time of their public wrappers."""

    def missing(*_: object) -> None:
        raise InstallationError(f"PyTorch {torch.__version__} has no torch._C.{name}")

    return getattr(_C, name, missing)


DEVICE = "cuda"
current_device = _unwrapped("_cuda_getDevice")
current_stream = _unwrapped("_cuda_getCurrentRawStream")
is_capturing = _unwrapped("_cuda_isCurrentStreamCapturing")
reserve = _unwrapped("_cuda_cudaCachingAllocator_raw_alloc")
free = _unwrapped("_cuda_cudaCachingAllocator_raw_delete")
synchronize = torch.cuda.synchronize
is_tracing = _unwrapped("_is_tracing")
cudnn_is_on = _unwrapped("_get_cudnn_enabled")
has_storage = _unwrapped("_has_storage")
_dynamo_is_watching = getattr(_C._dynamo.eval_frame, "get_eval_frame_callback", bool)
top_function_mode: Callable[[], object] = torch.overrides._get_current_function_mode
#: Takes a shape, strides and a dtype, and allocates on the current GPU without the dispatcher.
empty: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
CONV_LAYER = torch.nn.modules.conv._ConvNd

SCRIPTED: Any = getattr(torch.jit, "ScriptModule", ())  # TorchScript is on its way out

_FOLDS_EXPORTING = torch.__version__ < "2.12"
_precision = getattr(_C, "_get_fp32_precision_getter", None)
_PRE_DISPATCH, _forward_ad = _C.DispatchKey.PreDispatch, torch.autograd.forward_ad


def flags() -> tuple[bool, bool]:
    """Whether PyTorch is set to allow TF32 in convolutions, and to be deterministic."""
    tf32 = _precision("cuda", "conv") == "tf32" if _precision else _C._get_cudnn_allow_tf32()
    return tf32, _C._get_cudnn_deterministic() or _C._get_deterministic_algorithms()


def is_pytorchs_to_run() -> bool:
    """Whether cuDNN is switched off, or a dispatch mode is watching, to which we are invisible."""
    return bool(
        not cudnn_is_on()
        or _C._len_torch_dispatch_stack()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_transformed() -> bool:
    """Whether PyTorch must see each operator, as under a trace, vmap or forward-mode gradients."""
    return (
        is_pytorchs_to_run()
        or is_tracing()
        or _C._are_functorch_transforms_active()
        or _forward_ad._current_level >= 0
    )


def is_being_compiled() -> bool:
    """Whether this call is within a compiled one, even in a frame that Dynamo leaves alone."""
    return torch.compiler.is_compiling() or bool(_dynamo_is_watching())


def _waits_for_this_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward" and _C._current_graph_task_id() >= 0


def _compiling_threads() -> list[threading.Thread]:
    """Inductor starts them for its first C++ kernel, and never ends them."""
    with contextlib.suppress(KeyError, AttributeError):
        pool = sys.modules["torch._inductor.async_compile"].AsyncCompile.pool
        if pool.cache_info().currsize:
            return list(pool()._threads)
    return []


threads.WAITS_FOR_US.append(_waits_for_this_backward)
threads.POOLS.append(_compiling_threads)


def is_exporting() -> bool:
    """Before 2.12, Dynamo takes the public function to be True under torch.compile too."""
    return (
        bool(torch.compiler._is_exporting_flag)
        if _FOLDS_EXPORTING
        else torch.compiler.is_exporting()
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., torch.Tensor]:
    """The C function itself, without what `Function.apply` adds for transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return, misc]


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo still traces through it. As a graph of its own, a hook breaks 2.8's strict export."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, skip)


def side_padding(layer: Any) -> Sequence[int]:
    return layer._reversed_padding_repeated_twice  # type: ignore[no-any-return]


def geometry_of(layer: Any) -> Any:
    """All that `_conv_forward` reads of its layer."""
    names = "stride", "padding", "dilation", "groups", "padding_mode"
    found = {name: getattr(layer, name) for name in names}
    return SimpleNamespace(**found, _reversed_padding_repeated_twice=side_padding(layer))


def shallow_copy(module: Any) -> Any:
    """The same tensors, but hooks and children that can be changed apart from the original's."""
    copy = object.__new__(type(module))
    vars(copy).update({k: v.copy() if isinstance(v, dict) else v for k, v in vars(module).items()})
    return copy


def children(module: Any) -> dict[str, Any]:
    return module._modules  # type: ignore[no-any-return]


_HOOKS = "_forward_pre_hooks", "_forward_hooks"


class Watcher:
    """Its methods may be hooks that change no value."""


def _watches(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), Watcher)


class Hooks(OrderedDict[int, Any]):
    """A module's hooks, with a length that leaves out a `Watcher`'s.

    PyTorch counts hooks to see whether they might change a result, and `make_graphed_callables`
    refuses a module that has any.
    """

    def __len__(self) -> int:
        return sum(not _watches(hook) for hook in self.values())

    def __bool__(self) -> bool:
        return bool(OrderedDict.__len__(self))


def add_hooks(module: Any, before: Callable[..., None], after: Callable[..., None]) -> None:
    for name in _HOOKS:
        if not getattr(module, name):  # else the user's handles point to it
            vars(module)[name] = Hooks()
    module.register_forward_pre_hook(before)
    module.register_forward_hook(after, always_call=True)


def drop_hooks(module: Any) -> None:
    """Those of a `Watcher`. Copying and fusing tools lose their handles."""
    for name in _HOOKS:
        hooks = getattr(module, name)
        for key in [key for key, hook in hooks.items() if _watches(hook)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
        if isinstance(hooks, Hooks) and not hooks:
            vars(module)[name] = OrderedDict()


def uncompiled(model: Any) -> Any:
    """The module inside what torch.compile returned."""
    return children(model).get("_orig_mod", model)


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Steps outside the compiler's fake tensors."""
    from torch._dispatch.python import no_python_dispatcher
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), no_python_dispatcher():
        yield


def inductor(mode: str | None, options: dict[str, Any] | None) -> Any:
    """PyTorch's own back end. It has `config`, the settings that these stand for, and `reset`."""
    return torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call]


def inductor_setting(name: str, patches: dict[str, Any]) -> Any:
    from torch._inductor import config

    found: Any = config
    for part in name.split("."):
        found = getattr(found, part, None)
    return patches.get(name, found)


def compile_with(
    module: GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
    rewrite: Callable[[Graph, str, bool, int | None], bool],
    name: str,
) -> Any:
    """Inductor, with `rewrite` as its last pass. Its caches know that pass by `name`.

    `rewrite` takes a graph, its kind, whether Inductor would put its 2-D convolutions in channels
    last, and the first output that is only saved for the backward pass. It says if it changed any.
    """
    from torch._inductor import compile_fx, config
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.graph import GraphLowering

    users = inductor_setting("post_grad_custom_post_pass", patches) or []
    users = list(users) if isinstance(users, list | tuple) else [users]
    names = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in users]
    under_way: list[tuple[GraphModule, dict[str, Any]]] = []

    class Pass(CustomGraphPass):
        def uuid(self) -> object:
            return (name, *names) if all(names) else None

        def __deepcopy__(self, memo: object) -> Pass:
            return self

        def __call__(self, graph: Graph) -> None:
            for each in users:
                each(graph)
            (top, facts), owner = under_way[-1], graph.owning_module
            assert owner
            inference, last = bool(facts.get("is_inference")), facts.get("layout_opt")
            if last is None:
                last = GraphLowering.decide_layout_opt(owner, is_inference=inference)
            kind = (
                "backward" if facts.get("is_backward") else "inference" if inference else "forward"
            )
            if owner is not top:
                rewrite(graph, f"{kind} {id(graph)}", last, None)
            elif rewrite(graph, kind, last, _first_saved() if kind == "forward" else None):
                # The convolutions that are left must not sway that decision.
                config.layout_optimization = config.force_layout_optimization = last

    def inner(graph: GraphModule, example: Any, **facts: Any) -> Any:
        under_way.append((graph, facts))
        restored = "layout_optimization", "force_layout_optimization"
        try:
            with config.patch({each: getattr(config, each) for each in restored}):
                return compile_fx.compile_fx_inner(graph, example, **facts)
        finally:
            under_way.pop()

    patches = patches | {"post_grad_custom_post_pass": Pass()}
    return compile_fx.compile_fx(module, inputs, inner_compile=inner, config_patches=patches)


def _first_saved() -> int | None:
    context = torch._guards.TracingContext.try_get()
    return context.fw_metadata.num_forward if context and context.fw_metadata else None


def hint(size: Any) -> int | None:
    """A size in the call that is being compiled, without making the graph depend on it."""
    return size if isinstance(size, int) else size.node.hint


def mutates(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def faked(target: Callable[..., Any], *arguments: Any) -> Any:
    """What an operator gives for the fake tensors of the graph that is being compiled."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor.virtualized import V

    with V.fake_mode, enable_python_dispatcher():
        return target(*arguments)


def _dense(tensor: Any, last: bool) -> Any:
    from torch._inductor import ir

    strides = dense_strides(tuple(tensor.get_size()), last and len(tensor.get_size()) > 2)
    tensor = ir.ExternKernel.realize_input(tensor)
    return ir.ExternKernel.require_exact_strides(tensor, strides)


def lower_to_order(operator: Any) -> None:
    """Have ``operator(tensor, last)`` be that tensor, written in that order in the first place."""
    from torch._inductor import ir, lowering

    def lower(tensor: Any, last: bool) -> Any:
        dense = _dense(tensor, last)
        return dense if isinstance(dense, ir.TensorBox) else ir.TensorBox(dense)

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def calls_a_subgraph(node: Node) -> bool:
    given = (each for each in node.all_input_nodes if each.op == "get_attr")
    owner = node.graph.owning_module
    return isinstance(node.target, torch._ops.HigherOrderOperator) and any(
        isinstance(getattr(owner, str(each.target), None), GraphModule) for each in given
    )


def lower_to_lent(operator: Any) -> None:
    """Have ``operator(tensor)`` be that tensor, as it was traced, in memory that is not reused."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def lower(tensor: Any) -> Any:
        constrain: Any = lowering.constrain_to_fake_tensor
        tensor = ir.ExternKernel.realize_input(constrain(tensor, V.graph.current_node.meta["val"]))
        V.graph.never_reuse_buffers.add(tensor.get_name())
        return tensor if isinstance(tensor, ir.TensorBox) else ir.TensorBox(tensor)

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def lower_to_call(operator: Any, function: Callable[..., None]) -> None:
    """Have ``operator(inputs, text, last, ...)`` call ``function(*inputs, text, out=...)``.

    Inductor owns all the tensors, and the call goes through no dispatcher.
    """
    from torch._inductor import ir, lowering, select_algorithm, utils
    from torch._inductor.virtualized import V

    def lower(inputs: list[Any], text: str, last: bool, *_: Any) -> Any:
        like = V.graph.current_node.meta["val"]
        size = utils.convert_shape_to_inductor(like.shape)
        layout = ir.FixedLayout(like.device, like.dtype, size, dense_strides(tuple(size), last))
        dense, name = [_dense(each, last) for each in inputs], "extern_kernels.cudnn_select"
        return ir.TensorBox.create(
            ir.ExternKernelOut(layout, dense, (text,), python_kernel_name=name)
        )

    vars(select_algorithm.extern_kernels)["cudnn_select"] = function
    lowering.register_lowering(operator, type_promotion_kind=None)(lower)
