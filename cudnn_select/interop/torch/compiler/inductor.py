"""Inductor's private names, which are imported on first use."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

_CACHEABLE = "unsafe_marked_cacheable_functions"


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Steps outside the compiler's fake tensors."""
    from torch._dispatch.python import no_python_dispatcher
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), no_python_dispatcher():
        yield


def own_backend(mode: str | None, options: dict[str, Any] | None) -> Any:
    """PyTorch's own back end. It has `config`, the settings that these stand for, and `reset`."""
    return torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call]


def setting(name: str, patches: dict[str, Any]) -> Any:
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
    functions: Sequence[Callable[..., Any]],
) -> Any:
    """Inductor, with `rewrite` as its last pass. Its caches know that pass by `name`.

    `rewrite` takes a graph, its kind, whether Inductor would put its 2-D convolutions in channels
    last, and the first output that is only saved for the backward pass. It says if it changed any.
    `functions` are those of ours that the graph may call.
    """
    from torch._inductor import compile_fx, config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    users = setting("post_grad_custom_post_pass", patches) or []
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
                last = _likes_channels_last(owner, inference)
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
    if (cacheable := setting(_CACHEABLE, patches)) is not None:
        patches[_CACHEABLE] = cacheable | {f"{f.__module__}.{f.__name__}": "" for f in functions}
    return compile_fx.compile_fx(module, inputs, inner_compile=inner, config_patches=patches)


def _likes_channels_last(module: GraphModule, inference: bool) -> bool:
    """Inductor's answer for 2-D convolutions. It says no for any dynamic size, even the batch."""
    from torch._inductor.graph import GraphLowering

    found = module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    traced = {each: each.meta["val"] for node in found for each in (node, node.args[0])}
    try:
        for node, tensor in traced.items():
            batch, *rest = tensor.shape
            node.meta["val"] = faked(tensor.new_empty, [hint(batch) or batch, *rest])
        return bool(GraphLowering.decide_layout_opt(module, is_inference=inference))
    finally:
        for node, tensor in traced.items():
            node.meta["val"] = tensor


def frame_being_compiled() -> object:
    """The same for all the graphs that Dynamo compiles from one function."""
    return getattr(torch._guards.CompileContext.current_compile_id(), "frame_id", None)


def modules_in_frame() -> list[torch.nn.Module]:
    """Those among the variables of the function that Dynamo is compiling."""
    from torch._dynamo import symbolic_convert

    translator = getattr(symbolic_convert.tls, "current_tx", None)
    values = translator.f_locals.values() if translator else ()
    owners = (each.__self__ if inspect.ismethod(each) else each for each in values)
    return [each for each in owners if isinstance(each, torch.nn.Module)]


def is_ahead_of_time() -> bool:
    """Whether `aot_compile` is at work."""
    from torch._functorch import config

    return bool(getattr(config, "force_autograd_cache", False))


def _first_saved() -> int | None:
    context = torch._guards.TracingContext.try_get()
    return context.fw_metadata.num_forward if context and context.fw_metadata else None


def hint(size: Any) -> int | None:
    """A size in the call that is being compiled, without making the graph depend on it."""
    return size if isinstance(size, int) else size.node.hint


def always(condition: Any) -> bool:
    """Whether it holds at every size."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def as_constant(size: Any) -> int | None:
    """A size, if it is the same in every call."""
    found = hint(size)
    return found if found is not None and always(size == found) else None


def is_fake(tensor: object) -> bool:
    """Whether it stands for a tensor of no subclass."""
    return type(tensor) is torch._subclasses.FakeTensor


def mutates(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def faked(target: Callable[..., Any], *arguments: Any) -> Any:
    """What an operator gives for the fake tensors of the graph that is being compiled."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor.virtualized import V

    with V.fake_mode, enable_python_dispatcher():
        return target(*arguments)


def calls_a_subgraph(node: Node) -> bool:
    given = (each for each in node.all_input_nodes if each.op == "get_attr")
    owner = node.graph.owning_module
    return isinstance(node.target, torch._ops.HigherOrderOperator) and any(
        isinstance(getattr(owner, str(each.target), None), GraphModule) for each in given
    )
