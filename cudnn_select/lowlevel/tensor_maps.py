"""Tensor maps, which tell Hopper's copy engine how a tensor lies and how to cut it into boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import driver
from .library import ffi

#: The constants that we use, under their C names.
CONSTANTS = {
    "CU_TENSOR_MAP_DATA_TYPE_FLOAT16": 6,
    "CU_TENSOR_MAP_DATA_TYPE_BFLOAT16": 9,
    "CU_TENSOR_MAP_DATA_TYPE_TFLOAT32": 11,
    "CU_TENSOR_MAP_INTERLEAVE_NONE": 0,
    "CU_TENSOR_MAP_SWIZZLE_NONE": 0,
    "CU_TENSOR_MAP_SWIZZLE_32B": 1,
    "CU_TENSOR_MAP_SWIZZLE_64B": 2,
    "CU_TENSOR_MAP_SWIZZLE_128B": 3,
    "CU_TENSOR_MAP_L2_PROMOTION_L2_128B": 2,
    "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE": 0,
    "sizeof(CUtensorMap)": 128,
}

_SIZE = CONSTANTS["sizeof(CUtensorMap)"]
_NOWHERE = 1024  # an aligned address, until the first launch gives one


class TensorMap(NamedTuple):
    """The axis that lies densest comes first. float32 is rounded to TF32 as it is copied."""

    buffer: str  # the name of the tensor, among those of a step
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second axis on
    box: tuple[int, ...]
    steps: tuple[int, ...]  # a box takes every so many elements
    swizzle: int  # bytes, or 0

    def encode(self, target: object) -> None:
        dtype = "TFLOAT32" if self.dtype == "float32" else self.dtype.upper()
        driver.call(
            "cuTensorMapEncodeTiled",
            target,
            CONSTANTS[f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"],
            len(self.shape),
            ffi.cast("void *", _NOWHERE),
            self.shape,
            self.strides,
            self.box,
            self.steps,
            CONSTANTS["CU_TENSOR_MAP_INTERLEAVE_NONE"],
            CONSTANTS[f"CU_TENSOR_MAP_SWIZZLE_{f'{self.swizzle}B' if self.swizzle else 'NONE'}"],
            CONSTANTS["CU_TENSOR_MAP_L2_PROMOTION_L2_128B"],
            CONSTANTS["CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE"],
        )


class Argument:
    """A kernel's struct of tensor maps and then `rest`. A launch, or its capture, copies it."""

    def __init__(self, maps: Sequence[TensorMap], rest: bytes) -> None:
        # Both the start and the size of a struct with maps are rounded up.
        self._memory = ffi.new("char[]", (len(maps) + 2) * _SIZE + len(rest))
        start = self._memory + -int(ffi.cast("uintptr_t", self._memory)) % _SIZE
        self.address = int(ffi.cast("uintptr_t", start))
        ffi.memmove(start + len(maps) * _SIZE, rest, len(rest))
        self._maps = [ffi.cast("CUtensorMap *", start + i * _SIZE) for i in range(len(maps))]
        self._tensors = [_NOWHERE] * len(maps)
        for each, target in zip(maps, self._maps, strict=True):
            each.encode(target)

    def point(self, tensors: list[int]) -> None:
        """Give each map the address of its tensor."""
        known = self._tensors
        if tensors != known:
            for i, address in enumerate(tensors):
                if address != known[i]:
                    pointer = ffi.cast("void *", address)
                    driver.call("cuTensorMapReplaceAddress", self._maps[i], pointer)
                    known[i] = address
