"""Our channels-last depthwise kernels; sliding.cuh describes how they work."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

from ...errors import require
from ...problem import ALIGNMENT, Problem, Shape, ceil_div
from ...program.kernels import KernelCall, divisor
from ..builder import Builder
from ..kind import Chain
from . import depthwise
from .depthwise import SHARED_BYTES

_THREADS = 128  # of a block, unless its strip needs more
_MOST_THREADS = 256
_FEW_TAPS = 9
_COMPILATIONS = 4
_MOST_VALUES = 240  # that a thread holds in registers
_UNROLLED_PRODUCTS = 1500  # more would overflow the instruction cache


def applies(p: Problem) -> bool:
    aligned = p.alignment == ALIGNMENT and p.c * p.itemsize % ALIGNMENT == 0
    return depthwise.applies(p) and p.rank == 2 and p.channels_last and p.k == p.c and aligned


def _origins(p: Problem) -> tuple[Shape, ...]:
    """The row and column at which reading starts, and those at which writing does."""
    axes = zip(p.padding, p.kernel, p.stride, strict=True)
    return tuple(zip(*(depthwise.origin(p, pad, r, s) for (pad, _), r, s in axes), strict=True))


def _steps(p: Problem) -> range:
    """One for each row of y. The filter gradient counts only those that read a row of x."""
    stride, pad = p.stride[0], p.padding[0][0]
    if p.written == "w":
        end = min(ceil_div(p.size[0] + pad, stride), p.out_size[0] + (p.kernel[0] - 1) // stride)
        return range(min(pad // stride, end - 1), end)
    return range(p.out_size[0] if p.written == "y" else ceil_div(p.size[0] + pad % stride, stride))


def _width(p: Problem) -> int:
    return p.size[1] - _origins(p)[1][1] if p.written == "x" else p.out_size[1]


def _reach(p: Problem, columns: int) -> int:
    """The pixels of a row that so many outputs read."""
    taps, stride = p.kernel[1], p.stride[1]
    if p.written == "x":
        return (taps - 1) // stride + columns // stride
    return (columns - 1) * stride + taps


def _values(p: Problem, columns: int, vector: int) -> int:
    """What a thread holds: the taps, the rows under way and one row of inputs."""
    rows = p.kernel[0] if p.written == "x" else ceil_div(p.kernel[0], p.stride[0])
    return vector * (prod(p.kernel) + rows * columns + _reach(p, columns))


@dataclass(frozen=True)
class Sliding(depthwise.Tile):
    """A thread takes `columns` pixels of `vector` channels; a block, `rows` steps of a `strip`."""

    rows: int
    columns: int
    vector: int
    strip: int

    kind, example = "sliding", "sliding28x7v2c32"
    template = "sliding{rows}x{columns}v{vector}c{strip}"
    limits: ClassVar = {"rows": range(1, 10**9), "columns": range(1, 100), "vector": (1, 2, 4, 8)}

    def _require_fit(self, p: Problem) -> None:
        require(
            applies(p),
            "it needs a 2-D channels-last problem that the depthwise kernel takes, with a channel "
            f"multiplier of 1 and pixels that are a multiple of {ALIGNMENT} bytes",
        )
        whole = not (p.c % self.strip or self.strip * p.itemsize % ALIGNMENT)
        require(whole, f"its strip must divide the channels, in multiples of {ALIGNMENT} bytes")
        require(self.vector * p.itemsize <= ALIGNMENT, f"a vector is over {ALIGNMENT} bytes")
        require(self.strip <= _MOST_THREADS * self.vector, "its strip is wider than a block")
        fits = _values(p, self.columns, self.vector) <= _MOST_VALUES
        require(fits, "the tile does not fit in registers")
        whole = p.written != "x" or self.columns % p.stride[1] == 0
        require(whole, "its tile must be a multiple of the stride")

    def _stage_bytes(self, p: Problem, across: int) -> int:
        pixels = _reach(p, across * self.columns) * (1 if p.written == "x" else p.stride[0])
        pixels += across * self.columns * (p.written == "w")
        return pixels * self.strip * p.itemsize

    def kernel(self, p: Problem) -> tuple[KernelCall, int]:
        self._require_fit(p)
        filter_, taps, steps = p.written == "w", prod(p.kernel), _steps(p)
        lanes, tiles = self.strip // self.vector, ceil_div(_width(p), self.columns)
        weights = 0 if filter_ else self.strip * taps * p.itemsize
        room = SHARED_BYTES - weights
        fitting = range(1, max(1, _THREADS // lanes) + 1)
        most = max((n for n in fitting if 3 * self._stage_bytes(p, n) <= room), default=0)
        require(most, "its rows and weights do not fit in shared memory")
        bands = ceil_div(tiles, most)
        across = ceil_div(tiles, bands)
        threads, stage = lanes * across, self._stage_bytes(p, across)
        in_flight = threads * (256 if taps <= _FEW_TAPS else 128)  # hides the wait for memory
        stages = max(3, min(6, min(room, in_flight) // stage))
        shared = stages * stage + weights
        macros = {"THREADS": threads, "STAGES": stages, "MIRRORED": int(p.mirrored)}
        macros |= {"TAPS_H": p.kernel[0], "TAPS_W": p.kernel[1], "COLUMNS": self.columns}
        macros |= {"STRIDE_H": p.stride[0], "STRIDE_W": p.stride[1]}
        macros |= {"CHANNELS": p.c, "STRIP": self.strip, "VECTOR": self.vector}
        if filter_:
            unroll = _UNROLLED_PRODUCTS // (taps * self.columns * self.vector)
            pitch = 4 * (threads * self.vector | 1)
            at_once = ceil_div(taps, ceil_div(taps * pitch, SHARED_BYTES // 2))
            macros["UNROLL"] = max(1, min(unroll, ceil_div(p.kernel[0], p.stride[0])))
            macros["AT_ONCE"], shared = at_once, max(shared, at_once * pitch)

        reads, writes = _origins(p)
        source, target = (p.out_size, p.size) if p.written == "x" else (p.size, p.out_size)
        strips, segments = p.c // self.strip, ceil_div(len(steps), self.rows)
        counts = [divisor(count) for count in (strips, bands, segments)]
        rows = steps.start, steps.stop, ceil_div(len(steps), segments)
        fields = source, reads, target, writes, counts, rows
        code, name = depthwise.entry(p, "sliding", **macros)
        parts = p.n * bands * segments
        return KernelCall(code, name, (strips * parts,), fields, shared, threads), parts

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Sliding]:
        """A few shapes of block, which cost a compilation each, at a few heights, which do not."""
        if rewrites or not applies(p):
            return
        steps = len(_steps(p))
        heights = list(
            dict.fromkeys(ceil_div(steps, 2**i) for i in range(8) if steps >> i > 2 or not i)
        )
        strips = [n for n in range(_THREADS * 2, 0, -1) if p.c % n == 0]
        if prod(p.kernel) <= _FEW_TAPS:  # bound by memory, which likes whole pixels
            heights = heights[:4] if p.written == "w" else heights[-4:]
            long = 8 if p.written == "x" and p.stride[1] > 1 else 7
            for columns, vector, widest in ((long, 2, 96), (4, 2, 256), (4, 4, 256)):
                narrow = (strip for strip in strips if strip <= widest)
                for shape in itertools.islice(_fitting(p, [steps], [columns], [vector], narrow), 1):
                    yield from (replace(shape, rows=rows) for rows in heights)
            return
        sectors = [strip for strip in strips if strip * p.itemsize % 32 == 0] or strips
        tiles = _fitting(p, heights, (2, 4, 7, 8, 14), (1, 2), sectors)
        by_shape: dict[Sliding, Sliding] = {}
        for tile in sorted(tiles, key=lambda t: _instructions(t, p, builder.hardware.processors)):
            by_shape.setdefault(replace(tile, rows=0), tile)
        yield from itertools.islice(by_shape.values(), _COMPILATIONS)


def _instructions(tile: Sliding, p: Problem, processors: int) -> float:
    """Roughly what the busiest warp scheduler issues, which is what bounds the larger kernels."""
    call, taps = tile.kernel(p)[0], prod(p.kernel)
    products = taps * tile.columns // (p.stride[1] if p.written == "x" else 1)
    step = tile.vector * (products + _reach(p, tile.columns)) + 5 * tile.columns + 40
    overlap = 0 if tile.rows >= len(_steps(p)) else (p.kernel[0] - 1) // p.stride[0]
    thread = (tile.rows + overlap) * step + 8 * taps * tile.vector
    warps = ceil_div(call.threads, 32)
    sharing = ceil_div(ceil_div(call.grid[0], processors) * warps, 4)
    # A lone warp cannot issue on every clock, and the warps of a block wait for each other.
    return (sharing + 0.3) * thread * (1 + 0.02 * warps)


def _fitting(p: Problem, *choices: Iterable[int]) -> Iterator[Sliding]:
    tiles = itertools.starmap(Sliding, itertools.product(*choices))
    return (tile for tile in tiles if tile.fits(p))
