"""The programs that cast float32 parameters to 16 bits, and gradients back."""

from __future__ import annotations

from ...problem import ceil_div
from ...program.epilogue import Epilogue
from ...program.kernels import THREADS, KernelCall, Source
from ...program.steps import Kernel, Program

_EACH = 4


def _program(name: str, dtype: str, first: int, second: int) -> Program:
    source, grid = (
        Source.beside(__file__, "casts.cu", dtype),
        (ceil_div(first + second, _EACH * THREADS),),
    )
    call = KernelCall(source, name, grid, (first, second))
    return Program((Kernel(call, epilogue=Epilogue(bias=1.0 if second else None)),))


def narrow_both(dtype: str, first: int, second: int) -> Program:
    return _program("narrow_both", dtype, first, second)


def widen(dtype: str, count: int) -> Program:
    return _program("widen_all", dtype, count, 0)
