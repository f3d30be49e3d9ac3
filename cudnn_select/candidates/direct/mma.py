"""Our 16-bit filter gradient on tensor cores; mma.cu describes how it works.

cuDNN's precompiled engines can only write a rounded result, which will not do for the partial
gradients of a split or a fold.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from ...errors import require
from ...fusion import Blended, Unrounded
from ...problem import Problem, ceil_div, in_3d
from ...program.kernels import KernelCall, Source, divisor, is_small
from ...program.steps import WORKSPACE, Kernel, Program
from ...program.sums import sum_size, summed
from .. import estimate
from ..builder import Builder
from ..kind import Chain, Solver

_THREADS = 128
_PIXELS = 32  # of a stage
_CHUNK = 8  # channels that one copy moves
_TILES = {32: (64, 128, 256), 64: (64, 128, 192, 256), 128: (64, 128)}
_LOAD_COST = 48  # of bringing in a row or a column of a tile, in products


def applies(p: Problem) -> bool:
    whole = not (p.c // p.groups % _CHUNK or p.k // p.groups % _CHUNK)  # so every pixel is aligned
    return p.written == "w" and p.number.narrow and p.channels_last and whole and is_small(p)


def _extent(p: Problem) -> tuple[int, int]:
    """One group's result as a matrix."""
    return p.k // p.groups, p.c // p.groups * prod(p.kernel)


@dataclass(frozen=True)
class Mma(Solver):
    """A block takes `rows` by `columns` weights. The pixels are shared out among about `blocks`."""

    rows: int
    columns: int
    blocks: int

    kind, template, example = "mma", "mma{rows}x{columns}b{blocks}", "mma64x128b264"
    absorbed = Blended, Unrounded

    @property
    def is_sound(self) -> bool:
        return self.columns in _TILES.get(self.rows, ())

    def estimate(self, p: Problem, builder: Builder) -> float:
        """Where cuDNN can run the problem too, only timing tells them apart."""
        return estimate.solving(p, builder) if Unrounded in p.fusion else math.inf

    def tiles(self, p: Problem) -> tuple[int, int]:
        rows, columns = _extent(p)
        return ceil_div(rows, self.rows), ceil_div(columns, self.columns)

    def lower(self, p: Problem, builder: Builder) -> Program:
        require(applies(p), f"it needs a 16-bit filter gradient, channels last in {_CHUNK}s")
        require(p.groups < 2**16, "it takes at most 65,535 groups")
        capability = builder.hardware.capability
        require(capability >= (75 if p.number.overflows else 80), "the GPU's tensor cores lack it")
        (down, across), pixels = self.tiles(p), p.n * prod(p.out_size)
        steps = ceil_div(pixels, _PIXELS)
        parts = max(1, min(self.blocks // (down * across * p.groups), steps // 4))
        parts = ceil_div(steps, each := ceil_div(steps, parts))
        pads = in_3d(tuple(before for before, _ in p.padding), 0)
        sizes = map(in_3d, (p.size, p.out_size, p.kernel, p.stride, p.dilation))
        axes = [
            (divisor(out), divisor(taps), size, stride, dilation, pad)
            for size, out, taps, stride, dilation, pad in zip(*sizes, pads, strict=True)
        ]
        channels = divisor(p.c // p.groups), p.c, p.k, _extent(p)
        fields = axes, channels, divisor(across), pixels, each, int(p.mirrored)
        stage = _PIXELS * (self.rows + self.columns + 2 * _CHUNK) * p.itemsize
        stages = 4 if capability >= 80 else 2
        source = Source.beside(
            __file__,
            "mma.cu",
            p.dtype,
            THREADS=_THREADS,
            ROWS=self.rows,
            COLUMNS=self.columns,
            STAGES=stages,
        )
        grid = down * across, parts, p.groups
        call = KernelCall(source, "correlate", grid, fields, stages * stage, _THREADS)
        first = Kernel(call, out=WORKSPACE)
        return summed(first, p.dtype_of("w"), p.elements("w"), parts, p.fusion, ("TENSOR_CORE",))

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Mma]:
        """Where cuDNN has a tile to match, it is the faster."""
        if applies(p) and (Unrounded in p.fusion or min(_extent(p)) < 128):
            yield (tile := fitted(p, builder))
            yield replace(tile, blocks=max(1, tile.blocks * 3 // 2))


def cost(tile: Mma, p: Problem) -> int:
    """Products that one pixel of one group costs."""
    area = tile.rows * tile.columns + _LOAD_COST * (tile.rows + tile.columns)
    return prod(tile.tiles(p)) * area


def fitted(p: Problem, builder: Builder) -> Mma:
    """The tile that wastes least, in enough blocks to fill the GPU if the workspace allows."""
    tiles = (Mma(rows, columns, 1) for rows in _TILES for columns in _TILES[rows])
    tile = min(tiles, key=lambda tile: cost(tile, p))
    area = tile.rows * tile.columns
    blocks = builder.hardware.processors * (2 if area > 8192 or tile.columns > 128 else 4)
    if (limit := builder.policy.workspace_limit) is not None:
        blocks = max(1, min(blocks, limit // 4 // (area * sum_size(p.dtype))))
    return replace(tile, blocks=blocks)
