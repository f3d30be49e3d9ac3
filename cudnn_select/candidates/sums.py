"""Launch shapes of the kernels that add a bias or sum partial results."""

from __future__ import annotations

from math import prod
from pathlib import Path

from ..problem import ALIGNMENT, ITEMSIZE, Shape, ceil_div
from ..runtime.kernels import INDEX_LIMIT, THREADS, KernelCall, Source, Wide, divisor, widest_vector

KERNELS = Path(__file__).parent / "kernels"
_ENOUGH_BLOCKS = 1024  # fills any GPU; fixed, so that the order of the sums is too


def sum_size(dtype: str) -> int:
    """Bytes of the type in which sums of `dtype` are held."""
    return max(4, ITEMSIZE[dtype])


def sum_partials(dtype: str, count: int, parts: int) -> KernelCall:
    # Few, long sums get several threads each.
    down = min(32, max(1, parts // 4), ceil_div(_ENOUGH_BLOCKS * THREADS, count))
    lane_bits = THREADS.bit_length() - down.bit_length()
    grid = ceil_div(count, 1 << lane_bits), 1
    source = Source(KERNELS / "sums.cu", dtype)
    return KernelCall(source, "sum_partials", grid, (Wide(count), parts, lane_bits))


def accumulate(dtype: str, count: int, first: bool) -> KernelCall:
    source, grid = Source(KERNELS / "sums.cu", dtype), (ceil_div(count, THREADS), 1)
    return KernelCall(source, "accumulate", grid, (Wide(count), int(not first), 0))


def _around_channels(shape: Shape, channels_last: bool) -> tuple[int, int, int]:
    n, channels, *space = shape
    return (n * prod(space), channels, 1) if channels_last else (n, channels, prod(space))


def _bias_call(
    name: str, dtype: str, vector: int, grid: tuple[int, int], axes: Shape, lanes: int = 1
) -> KernelCall:
    outer, channels, inner = axes
    small = prod(axes) < INDEX_LIMIT
    inner32 = divisor(inner if small else 1)
    fields = Wide(outer), Wide(inner), divisor(channels), inner32, int(small), lanes
    source = Source(KERNELS / "bias.cu", dtype, (("VECTOR", vector),))
    return KernelCall(source, name, grid, fields)


def add_bias(dtype: str, shape: Shape, channels_last: bool, alignment: int) -> KernelCall:
    vector = widest_vector(ITEMSIZE[dtype], alignment, prod(shape))
    grid = ceil_div(prod(shape), vector * THREADS), 1
    return _bias_call("add_bias", dtype, vector, grid, _around_channels(shape, channels_last))


def sum_channels(dtype: str, shape: Shape, channels_last: bool) -> KernelCall:
    """Partial sums of each channel: one row for each block down the grid."""
    outer, channels, inner = axes = _around_channels(shape, channels_last)
    vector = widest_vector(ITEMSIZE[dtype], ALIGNMENT, channels if inner == 1 else inner)
    if inner == 1:
        lanes = min(channels // vector, 32)
        name, across = "sum_rows", ceil_div(channels // vector, lanes)
        steps = ceil_div(outer, THREADS // lanes)
    else:
        name, across, lanes = "sum_planes", channels, 1
        steps = ceil_div(outer * inner, THREADS * vector)
    parts = max(1, min(ceil_div(steps, 4), max(ceil_div(_ENOUGH_BLOCKS, across), steps // 4096)))
    return _bias_call(name, dtype, vector, (across, min(parts, 65535)), axes, lanes)
