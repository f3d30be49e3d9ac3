"""Launch shapes of the kernels that cast float32 parameters to 16 bits, and gradients back."""

from __future__ import annotations

from ..problem import ceil_div
from ..runtime.kernels import THREADS, KernelCall, Source
from .sums import KERNELS

_EACH = 4


def _call(name: str, dtype: str, first: int, second: int) -> KernelCall:
    grid = ceil_div(first + second, _EACH * THREADS), 1
    return KernelCall(Source(KERNELS / "casts.cu", dtype), name, grid, (first, second))


def narrow_both(dtype: str, first: int, second: int) -> KernelCall:
    return _call("narrow_both", dtype, first, second)


def widen(dtype: str, count: int) -> KernelCall:
    return _call("widen_all", dtype, count, 0)
