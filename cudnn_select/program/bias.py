"""The gradient of a bias."""

from __future__ import annotations

from math import prod

from ..dtypes import DTYPES
from ..fusion import PLAIN, Fusion
from ..problem import ALIGNMENT, Shape, ceil_div
from .finish import around_channels
from .kernels import INDEX_LIMIT, THREADS, KernelCall, Source, Wide, divisor, widest_vector
from .steps import WORKSPACE, Kernel, Program
from .sums import ENOUGH_BLOCKS, summed


def _call(name: str, dtype: str, vector: int, grid: Shape, axes: Shape, lanes: int) -> KernelCall:
    outer, channels, inner = axes
    small = prod(axes) < INDEX_LIMIT
    inner32 = divisor(inner if small else 1)
    fields = Wide(outer), Wide(inner), divisor(channels), inner32, int(small), lanes
    return KernelCall(Source.beside(__file__, "bias.cu", dtype, VECTOR=vector), name, grid, fields)


def bias_gradient(
    dtype: str, out_dtype: str, shape: Shape, channels_last: bool, fusion: Fusion = PLAIN
) -> Program:
    """Sums its first input over all axes but the channels, with the same bits on every run."""
    outer, channels, inner = axes = around_channels(shape, channels_last)
    if (number := DTYPES[dtype]).complex:
        if inner == 1:
            return bias_gradient(number.real, number.real, (outer, 2 * channels), True, fusion)
        parts = max(1, min(ceil_div(outer * inner, 4 * THREADS), ENOUGH_BLOCKS))
        call = _call("sum_pairs", number.real, 1, (2 * channels, parts), axes, 1)
        return summed(Kernel(call, out=WORKSPACE), dtype, channels, parts, fusion)
    vector = widest_vector(DTYPES[dtype].itemsize, ALIGNMENT, channels if inner == 1 else inner)
    if inner == 1:
        lanes = min(channels // vector, 32)
        name, across = "sum_rows", ceil_div(channels // vector, lanes)
        steps = ceil_div(outer, THREADS // lanes)
    else:
        name, across, lanes = "sum_planes", channels, 1
        steps = ceil_div(outer * inner, THREADS * vector)
    filling = max(ceil_div(ENOUGH_BLOCKS, across), steps // 4096)
    parts = max(1, min(ceil_div(steps, 4), filling, 65535))
    call = _call(name, dtype, vector, (across, parts), axes, lanes)
    return summed(Kernel(call, out=WORKSPACE), out_dtype, channels, parts, fusion)
