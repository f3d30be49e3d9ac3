"""The kernels that apply an epilogue where a library cannot."""

from __future__ import annotations

from math import prod

from ..dtypes import DTYPES
from ..problem import Problem, Shape, ceil_div
from .kernels import INDEX_LIMIT, THREADS, KernelCall, Source, Wide, divisor, widest_vector


def _source(dtype: str = "float32", vector: int = 1) -> Source:
    return Source.beside(__file__, "finish.cu", dtype, VECTOR=vector)


def around_channels(shape: Shape, channels_last: bool) -> tuple[int, int, int]:
    n, channels, *space = shape
    return (n * prod(space), channels, 1) if channels_last else (n, channels, prod(space))


def channel_fields(p: Problem) -> tuple[object, ...]:
    """The `Channels` of channels.cuh, for the problem's result."""
    count = p.elements(p.written)
    _, channels, inner = around_channels(p.shape(p.written), p.channels_last)
    small = count < INDEX_LIMIT
    return Wide(count), Wide(inner), divisor(channels), divisor(inner if small else 1), int(small)


def finish(p: Problem) -> KernelCall:
    """Passes a tensor like the problem's result through its step's epilogue."""
    dtype, count = p.dtype_of(p.written), p.elements(p.written)
    vector = widest_vector(DTYPES[dtype].itemsize, p.alignment, count)
    grid = (ceil_div(count, vector * THREADS),)
    return KernelCall(_source(dtype, vector), "finish", grid, channel_fields(p))


def repeat(count: int, period: int, itemsize: int) -> KernelCall:
    words = itemsize // 2
    grid = (ceil_div(count * words, THREADS),)
    return KernelCall(_source(), "repeat", grid, (count, period, words))
