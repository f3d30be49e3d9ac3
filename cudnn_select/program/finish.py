"""The kernels that apply ops where the solver cannot."""

from __future__ import annotations

from math import prod

from ..dtypes import DTYPES
from ..errors import require
from ..problem import Padding, Problem, Shape, ceil_div
from .kernels import INDEX_LIMIT, THREADS, KernelCall, Source, Wide, divisor, widest_vector

_EACH = 4


def _source(dtype: str = "float32", vector: int = 1) -> Source:
    return Source.beside(__file__, "finish.cu", dtype, VECTOR=vector)


def around_channels(shape: Shape, channels_last: bool) -> tuple[int, int, int]:
    n, channels, *space = shape
    return (n * prod(space), channels, 1) if channels_last else (n, channels, prod(space))


def channel_fields(shape: Shape, channels_last: bool) -> tuple[object, ...]:
    """The `Channels` of channels.cuh."""
    count, (_, channels, inner) = prod(shape), around_channels(shape, channels_last)
    small = count < INDEX_LIMIT
    return Wide(count), Wide(inner), divisor(channels), divisor(inner if small else 1), int(small)


def finish(p: Problem) -> KernelCall:
    """Passes a tensor like the problem's result through its step's blended ops, gain and pitch."""
    dtype, count = p.dtype_of(p.written), p.elements(p.written)
    own, whole = p.shape(p.written)[1], p.shape_in_memory(p.written)[1]
    runs = (count,) if own == whole else (own, whole)
    vector = widest_vector(DTYPES[dtype].itemsize, p.alignment, *runs)
    grid = (ceil_div(count, vector * THREADS),)
    return KernelCall(
        _source(dtype, vector), "finish", grid, channel_fields(p.shape(p.written), p.channels_last)
    )


def pointwise(
    dtype: str, shape: Shape, channels_last: bool = False, border: Padding = ()
) -> KernelCall:
    """Copies a tensor through its step's other ops. `shape` includes any `border`."""
    require(not border or prod(shape) < INDEX_LIMIT, "a border stops at 2**31 elements")
    axes = [(divisor(1), 1, 0)] * (3 - len(border))
    for extent, pair in zip(shape[2:], border, strict=False):
        axes.append((divisor(extent), extent - sum(pair), pair[0]))
    pixels = prod(axis[1] for axis in axes) if border else prod(shape[2:])
    inner = divisor(shape[1] if channels_last else 1)
    fields = axes, inner, divisor(min(pixels, INDEX_LIMIT)), channel_fields(shape, channels_last)
    number, grid = DTYPES[dtype], (ceil_div(prod(shape), _EACH * THREADS),)
    source = Source.beside(__file__, "pointwise.cu", number.real, COMPLEX=int(number.complex))
    return KernelCall(source, "pointwise", grid, fields)


def repeat(count: int, period: int, itemsize: int) -> KernelCall:
    words = itemsize // 2
    grid = (ceil_div(count * words, THREADS),)
    return KernelCall(_source(), "repeat", grid, (count, period, words))
