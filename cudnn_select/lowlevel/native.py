"""Ownership of native objects, and conversion of Python values for native calls."""

from __future__ import annotations

import atexit
import operator
import os
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from ..dtypes import DTYPES
from ..errors import ArgumentError, ArgumentTypeError
from .enums import DataType
from .library import call, cudnn, ffi

#: A device address, None for a null pointer, or anything with ``__cuda_array_interface__``.
Buffer = Any


class Native:
    """Owns one native object, and frees it on `close` or when collected."""

    __slots__ = ("_born", "_destroy", "_pointer")

    # At exit CUDA may already be unloaded, and a forked child does not own its parent's objects.
    # Both start a new era, and objects of an earlier one are left alone.
    _era: ClassVar[int] = 0

    def __init__(self, pointer: Any, destroy: Callable[[Any], object]) -> None:
        self._born, self._destroy = self._era, destroy
        self._pointer = pointer

    @property
    def pointer(self) -> Any:
        """The object as cffi data, for calls that this package does not wrap."""
        if self._pointer is None:
            raise ArgumentError(f"this {type(self).__name__} is closed")
        return self._pointer

    def close(self) -> None:
        """Free the object now. Closing twice is harmless."""
        pointer, self._pointer = getattr(self, "_pointer", None), None
        if pointer is not None and self._born == self._era:
            self._destroy(pointer)

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise ArgumentTypeError(f"a {type(self).__name__} cannot be copied or pickled")


def _new_era() -> None:
    Native._era += 1


atexit.register(_new_era)
os.register_at_fork(after_in_child=_new_era)


def create(ctype: str, suffix: str) -> tuple[Any, Callable[[Any], object]]:
    """Call ``cudnnCreate<suffix>``; return the new object and the function that frees it."""
    out = ffi.new(f"{ctype} *")
    call(f"cudnnCreate{suffix}", out)
    return out[0], getattr(cudnn(), f"cudnnDestroy{suffix}")


def address(buffer: Buffer, name: str = "the buffer") -> int:
    if buffer is None:
        return 0
    if isinstance(buffer, int | np.integer):
        return int(buffer)
    interface = getattr(buffer, "__cuda_array_interface__", None)
    if interface is None:
        raise ArgumentTypeError(
            f"{name} is a {type(buffer).__name__}; pass a GPU array or a device address"
        )
    return int(interface["data"][0])


def pointer_to(buffer: Buffer, name: str) -> Any:
    return ffi.cast("void *", address(buffer, name))


def stream_address(stream: Any) -> int:
    """The ``cudaStream_t`` behind an int, None, or a CuPy, PyTorch or cuda.core stream."""
    if stream is None or isinstance(stream, int):
        return stream or 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("ptr", "cuda_stream"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    raise ArgumentTypeError(f"stream is a {type(stream).__name__}; pass a stream or its address")


def dtype_name(dtype: Any) -> str:
    """The name of a supported dtype, given as text or as anything that NumPy understands."""
    if isinstance(dtype, str) and dtype in DTYPES:
        return dtype
    try:
        name = str(np.dtype(dtype).name)
    except TypeError:
        name = str(dtype).removeprefix("torch.")
    if dtype is None or name not in DTYPES:
        raise ArgumentTypeError(f"dtype {dtype} is not supported; use one of {', '.join(DTYPES)}")
    return name


def data_type(dtype: Any) -> DataType:
    if isinstance(dtype, DataType):
        return dtype
    if (number := DTYPES[dtype_name(dtype)]).complex:
        raise ArgumentTypeError(f"cuDNN has no {number.name}; the layers, such as Conv2d, take it")
    return DataType[number.cudnn]


def sum_type(dtype: DataType) -> DataType:
    """The type in which sums, alpha and beta are held."""
    return DataType.DOUBLE if dtype == DataType.DOUBLE else DataType.FLOAT


def scalar(value: float, dtype: DataType) -> Any:
    """alpha or beta as cuDNN and cuBLAS expect it for tensors of `dtype`."""
    return ffi.new("double *" if dtype == DataType.DOUBLE else "float *", value)


def int32s(values: Any, name: str) -> list[int]:
    try:
        numbers = [operator.index(value) for value in values]
    except TypeError:
        raise ArgumentTypeError(f"{name} must be a sequence of ints, not {values!r}") from None
    if any(abs(number) >= 2**31 for number in numbers):
        raise ArgumentError(f"{name} {tuple(numbers)} is past the classic interface's 32 bits")
    return numbers
