"""The last steps of programs that sum in parts."""

from __future__ import annotations

from ..dtypes import DTYPES
from ..fusion import Fusion
from ..problem import ceil_div
from .kernels import THREADS, KernelCall, Source, Wide
from .steps import Kernel, Program, Step

#: Blocks that fill any GPU. It is fixed, so that the order of the sums is too.
ENOUGH_BLOCKS = 1024


def sum_size(dtype: str) -> int:
    """Bytes of the type in which sums of `dtype` are held."""
    return DTYPES[DTYPES[dtype].sums].itemsize


def sum_partials(dtype: str, count: int, parts: int) -> KernelCall:
    """Adds `parts` rows of `count` unrounded sums, and writes them as `dtype`."""
    dtype, count = DTYPES[dtype].real, count * DTYPES[dtype].parts
    # Few, long sums get several threads each.
    down = min(32, max(1, parts // 4), ceil_div(ENOUGH_BLOCKS * THREADS, count))
    lane_bits = THREADS.bit_length() - down.bit_length()
    source, grid = Source.beside(__file__, "sums.cu", dtype), (ceil_div(count, 1 << lane_bits),)
    return KernelCall(source, "sum_partials", grid, (Wide(count), parts, lane_bits))


def summed(
    first: Step, dtype: str, count: int, parts: int, fusion: Fusion, notes: tuple[str, ...] = ()
) -> Program:
    """`first`, which writes rows of partial sums into the workspace, and then their total."""
    total = Kernel(sum_partials(dtype, count, parts), a=first.out, fusion=fusion)
    return Program(
        (first, total), first.out.offset + count * parts * sum_size(dtype), notes
    ).taking(fusion)
