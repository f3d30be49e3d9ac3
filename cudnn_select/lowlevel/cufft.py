"""cuFFT's batched transforms, on a workspace and a stream that the caller gives."""

from __future__ import annotations

import functools
from typing import Any

from ..errors import CudnnError, CudnnMemoryError
from .driver import relaxed_capture
from .library import ffi, locate
from .native import Native

#: The constants that we use, under their C names.
CONSTANTS = {
    "CUFFT_R2C": 0x2A,
    "CUFFT_C2R": 0x2C,
    "CUFFT_C2C": 0x29,
    "CUFFT_D2Z": 0x6A,
    "CUFFT_Z2D": 0x6C,
    "CUFFT_Z2Z": 0x69,
    "CUFFT_FORWARD": -1,
    "CUFFT_INVERSE": 1,
    "CUFFT_ALLOC_FAILED": 2,
}
_KINDS = {  # forward and inverse, by the dtype that is not transformed
    "float32": ("R2C", "C2R"),
    "float64": ("D2Z", "Z2D"),
    "complex64": ("C2C", "C2C"),
    "complex128": ("Z2Z", "Z2Z"),
}


@functools.cache
def cufft() -> Any:
    return ffi.dlopen(str(locate("cufft")))


def _call(function: str, *arguments: object) -> None:
    if status := getattr(cufft(), function)(*arguments):
        kind = CudnnMemoryError if status == CONSTANTS["CUFFT_ALLOC_FAILED"] else CudnnError
        raise kind(function, f"cuFFT status {status}")


def _destroy(handle: int) -> None:
    with relaxed_capture():  # it frees device memory
        cufft().cufftDestroy(handle)


class Transform(Native):
    """Dense arrays, one after another. An inverse is not scaled, and may overwrite its input."""

    __slots__ = ("_direction", "_placed", "workspace_size")

    def __init__(self, shape: tuple[int, ...], batch: int, dtype: str, inverse: bool) -> None:
        handle, size = ffi.new("cufftHandle *"), ffi.new("size_t *")
        _call("cufftCreate", handle)
        super().__init__(handle[0], _destroy)
        _call("cufftSetAutoAllocation", self.pointer, 0)
        kind, dense = CONSTANTS[f"CUFFT_{_KINDS[dtype][inverse]}"], (ffi.NULL, 1, 0)
        _call(
            "cufftMakePlanMany", self.pointer, len(shape), shape, *dense, *dense, kind, batch, size
        )
        self.workspace_size, self._placed = int(size[0]), (0, 0)
        self._direction = CONSTANTS["CUFFT_INVERSE" if inverse else "CUFFT_FORWARD"]

    def launch(self, stream: int, source: int, target: int, workspace: int) -> None:
        if (stream, workspace) != self._placed:
            _call("cufftSetStream", self.pointer, ffi.cast("cudaStream_t", stream))
            _call("cufftSetWorkArea", self.pointer, ffi.cast("void *", workspace))
            self._placed = stream, workspace
        arrays = ffi.cast("void *", source), ffi.cast("void *", target)
        _call("cufftXtExec", self.pointer, *arrays, self._direction)
