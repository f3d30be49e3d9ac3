"""PyTorch's private names for its state and its GPU. eager/patches.py and compiler/ have others."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ...errors import InstallationError
from ...runtime import threads

_C: Any = torch._C


def _unwrapped(name: str) -> Callable[..., Any]:
    """One of PyTorch's C functions, which take a tenth of the time of their public wrappers."""

    def missing(*_: object) -> None:
        raise InstallationError(f"PyTorch {torch.__version__} has no torch._C.{name}")

    return getattr(_C, name, missing)


DEVICE = "cuda"
DETERMINISM, NO_CUDNN = "determinism is asked for", "cuDNN is switched off"
current_device = _unwrapped("_cuda_getDevice")
current_stream = _unwrapped("_cuda_getCurrentRawStream")
is_capturing = _unwrapped("_cuda_isCurrentStreamCapturing")
reserve = _unwrapped("_cuda_cudaCachingAllocator_raw_alloc")
free = _unwrapped("_cuda_cudaCachingAllocator_raw_delete")
synchronize = torch.cuda.synchronize
is_tracing = _unwrapped("_is_tracing")
cudnn_is_on = _unwrapped("_get_cudnn_enabled")
subclasses_are_on = _unwrapped("_is_torch_function_enabled")
without_subclasses = _C.DisableTorchFunctionSubclass
pad = _C._nn.pad  # what `F.pad` is in a graph
has_storage = _unwrapped("_has_storage")
dynamo_is_watching = getattr(_C._dynamo.eval_frame, "get_eval_frame_callback", bool)
#: Takes a shape, strides and a dtype, and allocates on the current GPU without the dispatcher.
empty: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda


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


def why_not_ours() -> str:
    """Why PyTorch runs every call, where its user may not expect that."""
    if not cudnn_is_on():
        return NO_CUDNN
    if is_tracing() or is_being_compiled() or not _C._len_torch_dispatch_stack():
        return ""
    mode = type(_C._get_dispatch_stack_at(_C._len_torch_dispatch_stack() - 1)).__name__
    return f"a dispatch mode, {mode}, must see each operator, as in selective checkpointing"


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
    return torch.compiler.is_compiling() or bool(dynamo_is_watching())


def compiles_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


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


def uncompiled(model: Any) -> Any:
    """The module inside what torch.compile returned."""
    return model._modules.get("_orig_mod", model)
