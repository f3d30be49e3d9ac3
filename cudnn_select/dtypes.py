"""The one table of what we know about each dtype."""

from __future__ import annotations

from dataclasses import dataclass

TF32_TOLERANCE = 3e-3

#: Those that a filter's arrays may have in memory, by their sizes.
INTEGERS = {"uint8": 1, "int8": 1, "uint16": 2, "int16": 2, "int32": 4}


@dataclass(frozen=True)
class Dtype:
    name: str
    itemsize: int
    sums: str  # the dtype in which sums, alpha and beta are held
    tolerance: float  # the relative L2 error against float64 that a right result stays under
    cudnn: str
    cuda: str
    aliases: tuple[str, ...]
    has_tf32: bool = False
    overflows: bool = False  # ordinary sums can pass its largest value
    of_parts: str = ""  # if it is complex

    @property
    def complex(self) -> bool:
        return bool(self.of_parts)

    @property
    def real(self) -> str:
        """The dtype that kernels see its memory as."""
        return self.of_parts or self.name

    @property
    def parts(self) -> int:
        return 1 + self.complex

    @property
    def narrow(self) -> bool:
        """Whether storing a sum rounds it."""
        return self.sums != self.name

    @property
    def double(self) -> bool:
        return self.real == "float64"


DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("float16", 2, "float32", 5e-3, "HALF", "16F", ("half", "fp16"), overflows=True),
        Dtype("bfloat16", 2, "float32", 3e-2, "BFLOAT16", "16BF", ("bf16",)),
        Dtype("float32", 4, "float32", 1e-4, "FLOAT", "32F", ("float", "fp32"), has_tf32=True),
        Dtype("float64", 8, "float64", 1e-10, "DOUBLE", "64F", ("double", "fp64")),
        Dtype("complex64", 8, "complex64", 1e-4, "", "", (), has_tf32=True, of_parts="float32"),
        Dtype("complex128", 16, "complex128", 1e-10, "", "", (), of_parts="float64"),
    )
}


def tolerance(dtype: str, allow_tf32: bool) -> float:
    return TF32_TOLERANCE if allow_tf32 and DTYPES[dtype].has_tf32 else DTYPES[dtype].tolerance


def itemsize_of(dtype: str) -> int:
    return INTEGERS.get(dtype) or DTYPES[dtype].itemsize
