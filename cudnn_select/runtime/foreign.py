"""Other libraries' arrays: viewing them as CuPy's, and keeping their streams in step with ours."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from typing import Any, Self

from ..errors import ArgumentError, ArgumentTypeError
from . import streams
from .arrays import Array, numpy_dtype
from .capture import is_capturing
from .cuda import cupy
from .host import is_hosted

_DLPACK_DEVICES = 2, 13  # CUDA, and its managed memory
_NOT_WRITABLE = 0b11  # DLPack's flags for read-only, and for a copy
_FLAGS_OFFSET = 24  # in a DLManagedTensorVersioned
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")  # whatever their exports say


def _has_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_DEVICES


def _interface(value: Any) -> dict[str, Any]:
    """Producers raise where it cannot describe an array, as with bfloat16."""
    with contextlib.suppress(AttributeError, RuntimeError, TypeError, KeyError):
        return dict(value.__cuda_array_interface__)
    return {}


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_read_only(value: Any) -> bool:
    if type(value).__module__.partition(".")[0] in _IMMUTABLE:
        return True
    if _is_torch(value) or _interface(value).get("data", (0, False))[1]:
        return not _is_torch(value)
    with contextlib.suppress(AttributeError, TypeError, ValueError, BufferError, RuntimeError):
        capsule = value.__dlpack__(stream=-1, max_version=(1, 0))
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        at = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        return bool(ctypes.c_uint64.from_address(at + _FLAGS_OFFSET).value & _NOT_WRITABLE)
    return False


def is_gpu_array(value: Any) -> bool:
    ours = type(value).__module__ == "cupy"
    return ours or _has_dlpack(value) or hasattr(value, "__cuda_array_interface__")


def require_gpu_array(value: Any, name: str) -> None:
    if not is_gpu_array(value):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        fix = f"move it there with cupy.asarray({name})" if value is not None else "pass one"
        raise ArgumentTypeError(f"{name} is a {kind}, not an array on the GPU; {fix}")


def resolved(value: Any) -> Any:
    """The array, or a copy of it whose memory holds its values."""
    return value.resolve_conj().resolve_neg() if _is_torch(value) else value


def require_as_stored(value: Any, name: str, written: bool) -> None:
    """Raises unless the array's memory holds its values, and may be written if need be."""
    if _is_torch(value) and value.is_neg():
        raise ArgumentError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    if _is_torch(value) and value.is_conj():
        raise ArgumentError(f"{name} is a lazily conjugated view; pass {name}.resolve_conj()")
    if written and _is_read_only(value):
        raise ArgumentError(f"{name} is read-only; pass an array that may be written")


def _order_streams(first: int | None, then: int | None) -> None:
    if first is None or then is None or max(first, 1) == max(then, 1):  # 0 and 1: the default
        return
    cuda = cupy().cuda
    event = cuda.Event(disable_timing=True)
    cuda.runtime.eventRecord(event.ptr, first)
    cuda.runtime.streamWaitEvent(then, event.ptr)


def _as_cupy(value: Any, name: str) -> Array:
    cp = cupy()
    if _has_dlpack(value):
        if "bfloat16" in str(getattr(value, "dtype", "")):
            numpy_dtype("bfloat16")
        try:
            return cp.from_dlpack(value)  # the producer makes our stream wait
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(f"{name} cannot be shared through DLPack: {error}") from error
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ArgumentError(f"{name} is a masked array; fill it first")
    _order_streams(interface.get("stream"), streams.current())
    at = interface["data"][0]
    pointer = cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(at, 0, value, -1 if at else 0), 0)
    return cp.ndarray(interface["shape"], interface["typestr"], pointer, interface.get("strides"))


class Loan:
    """Views for one call. At its end, their owners' streams wait for what we have queued."""

    def __init__(self) -> None:
        self._lent: list[tuple[Any, bool]] = []

    def __enter__(self) -> Self:
        return self

    def view(self, value: Any, name: str, written: bool = False) -> Array:
        """A CuPy view of a GPU array, safe to use on the current stream."""
        require_gpu_array(value, name)
        if isinstance(value, cupy().ndarray):
            return value
        value = value if written else resolved(value)
        require_as_stored(value, name, written)
        view = _as_cupy(value, name)
        self._lent.append((value, written))
        return view

    def __exit__(self, *_: object) -> None:
        for value, written in self._lent:
            ours, theirs = streams.current(), _interface(value).get("stream")
            if _is_torch(value):
                theirs = sys.modules["torch"].cuda.current_stream(value.device).cuda_stream
            if theirs is not None:
                _order_streams(ours, theirs)
            elif written and _has_dlpack(value) and not (is_hosted() or is_capturing(ours)):
                streams.synchronize()  # DLPack has no way to name the stream that will read it
