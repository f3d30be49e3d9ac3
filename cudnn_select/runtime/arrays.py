"""The caller's arrays: reading their order in memory, and making dense copies."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ..errors import InstallationError
from ..lowlevel.driver import relaxed_capture
from ..problem import ALIGNMENT, Shape, dense_strides
from . import streams
from .context import current_context
from .cuda import cupy
from .memory import allocate, allocate_to_keep

#: A CuPy array; as an argument, also any GPU array with DLPack or ``__cuda_array_interface__``.
Array = Any

_MOST_WORK: Any = 100_000  # on deciding whether arrays overlap; NumPy's stubs allow only 0 and -1


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401 - registers the dtype with NumPy
        except ImportError:
            raise InstallationError("bfloat16 arrays need `pip install ml_dtypes`") from None
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def is_cupys(value: object) -> bool:
    return isinstance(value, cupy().ndarray)


def uploaded(values: Any) -> Array:
    return cupy().asarray(values)


def is_channels_last(shape: Shape, strides: Shape, default: bool) -> bool:
    """The order in memory of an array whose axes are (batch, channels, *space)."""
    steps = [abs(s) for s, size in zip(strides[2:], shape[2:], strict=True) if size > 1 and s]
    if shape[1] == 1 or not strides[1] or not steps:
        return default
    return abs(strides[1]) < min(steps)


@dataclass(frozen=True)
class Form:
    """The shape and byte strides that a launch needs of an array, in the caller's axes."""

    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    gaps: int = 0  # bytes between a slice's pixels and after the last, all of which may be read

    @classmethod
    def dense(cls, shape: Shape, dtype: np.dtype[Any], channels_last: bool = False) -> Form:
        return cls(
            shape, tuple(s * dtype.itemsize for s in dense_strides(shape, channels_last)), dtype
        )

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize + self.gaps

    def describes(self, array: Array) -> bool:
        """Whether an array of this shape has these strides, wherever they matter."""
        axes = zip(self.shape, self.strides, array.strides, strict=True)
        return 0 in self.shape or all(size == 1 or ours == its for size, ours, its in axes)

    def fits(self, array: Array) -> bool:
        if self.gaps and array.data.ptr + self.nbytes > array.data.mem.ptr + array.data.mem.size:
            return False
        return self.describes(array) and not array.data.ptr % ALIGNMENT

    def empty(self, purpose: str) -> Array:
        return cupy().ndarray(self.shape, self.dtype, allocate(self.nbytes, purpose), self.strides)

    def conform(self, array: Array, name: str) -> Array:
        """`array` itself if a launch can read it, else a copy that it can."""
        if self.fits(array):
            return array
        copy = self.empty(f"a dense copy of {name}")
        copy[...] = array
        return copy


def constant(values: np.ndarray[Any, Any]) -> Array:
    """A small array to keep, on the current device. Any stream may read it, a captured one too."""
    with relaxed_capture(), current_context().private_stream:
        block = allocate_to_keep(values.nbytes, "weights")
        streams.upload(block.ptr, values)
        streams.synchronize()
    return cupy().ndarray(values.shape, values.dtype, block)


def _host_twin(array: Array) -> np.ndarray[Any, Any]:
    """A NumPy array over the same addresses, for arithmetic on them. It must never be read."""
    interface = {
        "version": 3,
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.dtype.itemsize}",
        "data": (array.data.ptr, True),
    }
    return np.asarray(type("Addresses", (), {"__array_interface__": interface})())


def overlaps(first: Array, second: Array) -> bool:
    """Whether two arrays have an element in common. Interleaved slices of one array do not."""
    if not first.size or not second.size:
        return False
    try:
        return bool(np.shares_memory(_host_twin(first), _host_twin(second), max_work=_MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def repeats_elements(array: Array) -> bool:
    """Whether the strides let two indices name one element, as in a broadcast view."""
    reach = array.dtype.itemsize
    for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and step < reach:
            return bool(array.size)
        reach += step * (size - 1)
    return False
