"""Our depthwise kernels that tile in registers; tiled.cuh describes how they work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, NamedTuple

from ...errors import require
from ...problem import Problem, Role, ceil_div, round_up
from ...program.kernels import KernelCall, divisor, widest_vector
from ...program.sums import ENOUGH_BLOCKS
from ..builder import Builder
from ..kind import Chain
from . import depthwise
from .depthwise import SHARED_BYTES

_THREADS = 128
_MOST_UNROLLED = 1600  # products; more take seconds to compile
_MOST_SUMS = 128  # that a thread holds in registers


class _Axis(NamedTuple):
    size: int
    out_size: int
    taps: int
    stride: int
    pad: int
    tap_step: int


def _axes(p: Problem) -> tuple[_Axis, _Axis]:
    """The unrolled axis and the looped one."""
    steps = (p.kernel[-1], 1)[-p.rank :]
    befores = [before for before, _ in p.padding]
    found = list(map(_Axis, p.size, p.out_size, p.kernel, p.stride, befores, steps))
    height, width = [_Axis(1, 1, 1, 1, 0, 0), *found][-2:]
    return (width, height) if _channels_last(p) else (height, width)


def _channels_last(p: Problem) -> bool:
    return p.channels_last and p.k > 1


def _widest(p: Problem) -> int:
    """The most channels that one thread can take."""
    return widest_vector(p.itemsize, p.alignment, p.c) if _channels_last(p) and p.k == p.c else 1


def _lanes(vectors: int, most: int) -> int:
    """Threads across the channels: few idle ones, and whole sectors."""

    def idle(lanes: int) -> float:
        covered = round_up(vectors, lanes) / vectors * _THREADS / (_THREADS // lanes * lanes)
        return covered * (1 if lanes == vectors or lanes % 8 == 0 else 1.1) * (1 + 1 / lanes)

    return min(range(1, min(vectors, most) + 1), key=idle)


@dataclass(frozen=True)
class Tiled(depthwise.Tile):
    """A thread takes `looped` by `unrolled` outputs of `vector` channels.

    In the filter gradient `looped` counts rows of taps instead.
    """

    looped: int
    unrolled: int
    vector: int

    kind, template, example = "depthwise", "depthwise{looped}x{unrolled}v{vector}", "depthwise2x8v4"
    limits: ClassVar = {"looped": range(1, 100), "unrolled": range(1, 100), "vector": (1, 2, 4, 8)}

    def kernel(self, p: Problem) -> tuple[KernelCall, int]:
        require(
            depthwise.applies(p),
            "it needs one input channel a group, 1-D or 2-D, stride 1 or 2, no dilation, "
            "a kernel of up to 32 a side, and 16 or 32 bits",
        )
        require(_widest(p) % self.vector == 0, f"these channels allow at most v{_widest(p)}")
        u, v = _axes(p)
        last, backward, filter_ = _channels_last(p), p.written == "x", p.written == "w"
        held = self.looped * (u.taps if filter_ else self.unrolled) * self.vector
        require(max(held, self.unrolled) <= _MOST_SUMS, "the tile does not fit in registers")
        whole = not (self.unrolled % u.stride or self.looped % v.stride)
        require(whole or not backward, "its tile must be a multiple of the stride")

        channels, taps = p.c if backward else p.k, prod(p.kernel)
        staged = last and p.k == p.c and not filter_
        # Fewer channels a block leave fewer weights to stage or sum, and more pixels to share.
        most = 64 if taps <= 9 else max(8, 32 // self.vector)
        most = min(most, SHARED_BYTES // (4 * taps * self.vector) - 1) if staged else most
        require(most > 0, "the weights do not fit in shared memory")
        lanes = _lanes(channels // self.vector, most) if last else 1
        strips = ceil_div(channels // self.vector, lanes) if last or filter_ else 1
        down = _THREADS // lanes
        placement, (tiles_u, tiles_v), wrapped = self._placement(p, u, v)
        tiles = p.n * tiles_u * tiles_v * (1 if last or filter_ else channels)
        rounds = ceil_div(tiles, down)
        if filter_:
            tap_groups = ceil_div(v.taps, self.looped)
            turns = max(min(4, rounds), rounds * strips * tap_groups // ENOUGH_BLOCKS)
            shared = 4 * _THREADS * self.vector * u.taps
            require(shared <= SHARED_BYTES, "the sums do not fit in shared memory")
        else:
            tap_groups, turns = 1, max(1, min(4, rounds * strips // 2048)) if staged else 1
            shared = 4 * taps * (lanes | 1) * self.vector if staged else 0
        parts = ceil_div(rounds, turns)

        sign = -1 if p.mirrored else 1
        steps = (taps - 1) * p.mirrored, sign * u.tap_step, sign * v.tap_step
        counts = [divisor(n) for n in (tiles_u, tiles_v, channels, p.k // p.c, lanes, strips)]
        fields = placement, steps, counts, down, tiles, down * turns
        source, name = depthwise.entry(
            p,
            "tiled",
            TAPS_U=u.taps,
            TAPS_V=v.taps,
            STRIDE_U=u.stride,
            STRIDE_V=v.stride,
            TILE_U=self.unrolled,
            TILE_V=self.looped,
            VECTOR=self.vector,
            CHANNELS_LAST=int(last),
            WRAPPED=int(wrapped),
            STAGED=int(staged),
        )
        return KernelCall(
            source, name, (strips * parts, tap_groups), fields, shared, _THREADS
        ), parts

    def _placement(self, p: Problem, u: _Axis, v: _Axis) -> tuple[Any, tuple[int, int], bool]:
        """The kernel's two images and origins, the tiles on each axis, and whether it wraps."""
        backward, last = p.written == "x", _channels_last(p)
        tile = self.unrolled, 1 if p.written == "w" else self.looped
        reads, writes = zip(
            *(depthwise.origin(p, x.pad, x.taps, x.stride) for x in (u, v)), strict=True
        )
        extent = [u.size - writes[0], v.size - writes[1]] if backward else [u.out_size, v.out_size]
        wrapped = not last and u.size == u.out_size == u.taps == u.stride == 1
        pitches: dict[Role, int] = {}
        if wrapped:
            row = round_up(min(_THREADS * tile[1], ceil_div(extent[1], tile[0])), tile[1])
            extent = [ceil_div(extent[1], row), row]
            pitches["x"], pitches["y"] = (
                (row, row // v.stride) if backward else (row * v.stride, row)
            )

        def image(role: Role) -> tuple[int, ...]:
            sizes = (u.size, v.size) if role == "x" else (u.out_size, v.out_size)
            channels, pixels = p.shape(role)[1], prod(sizes)
            steps = (channels, sizes[0] * channels, 1) if last else (sizes[1], 1, pixels)
            return *sizes, pitches.get(role, steps[0]), *steps[1:], channels * pixels

        images = (image("y"), image("x")) if backward else (image("x"), image("y"))
        tiles = ceil_div(extent[0], tile[0]), ceil_div(extent[1], tile[1])
        return (images, reads, writes), tiles, wrapped

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Tiled]:
        # They take every form of a problem as it stands, and cost a compilation each.
        if depthwise.applies(p) and p.k <= 8 * p.c and not rewrites:
            yield from (tile for tile in dict.fromkeys(_tiles(p)) if tile.fits(p))


def _tiles(p: Problem) -> Iterator[Tiled]:
    u, v = _axes(p)
    backward = p.written == "x"
    step_u, step_v = (u.stride, v.stride) if backward else (1, 1)
    extent = u.size + u.pad % u.stride if backward else u.out_size

    def fitted(length: int) -> int:
        """`length`, or 7/8 of it where that covers the axis with less waste."""
        options = [n for n in (length, length * 7 // 8) if n % step_u == 0 and n > 3]
        return min(options, key=lambda n: round_up(extent, n)) if extent > 1 else length

    taps, filter_ = u.taps * v.taps, p.written == "w"

    def rows(vector: int, sums: int) -> int:
        """Rows of taps for one thread, in equal groups of about this many sums."""
        return ceil_div(v.taps, ceil_div(v.taps, max(1, sums // (u.taps * vector))))

    if not _channels_last(p):
        for length in (8, 16, 32) if extent >= 28 else (4, 8) if max(p.stride) > 1 else (8, 16):
            if not filter_:
                yield Tiled(step_v, fitted(length), 1)
            elif rows(1, 64) * u.taps * fitted(length) <= _MOST_UNROLLED:
                yield Tiled(rows(1, 64), fitted(length), 1)
        if not filter_ and min(u.taps, v.taps) > 3 and v.stride == 1:
            yield Tiled(2, fitted(16), 1)
        return
    wide, narrow = min(4, _widest(p)), min(2, _widest(p))
    if filter_:
        yield Tiled(rows(wide, 40), fitted(8 if u.taps <= 3 or extent < 14 else 16), wide)
        yield Tiled(rows(narrow, 56), fitted(16 if extent >= 14 else 8), narrow)
        yield Tiled(
            rows(_widest(p), 72 if taps <= 9 else 8), fitted(8 if u.taps > 3 else 4), _widest(p)
        )
    elif v.out_size == v.size == v.stride == 1:
        yield from (Tiled(1, 8, vector) for vector in (wide, _widest(p)))
    else:
        yield Tiled(2, fitted(8), narrow)
        yield Tiled(2, 4, wide) if taps <= 9 else Tiled(2, fitted(16), narrow)
        yield Tiled(2, 4, _widest(p)) if taps <= 9 else Tiled(4, fitted(8), narrow)
