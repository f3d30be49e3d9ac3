"""One launch of separable.cu: how it sees the array, its tile, and its likely time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from ...problem import Shape, ceil_div, round_up
from ...program.kernels import THREADS
from ...runtime.hardware import Hardware
from .pipeline import Stage

#: A thread's outputs, as in separable.cu.
DOWN, ALONG = 8, 7

_SHARED = 48 * 1024
_TILE_BYTES = 14 * 1024  # of outputs; more would leave room for too few blocks
_OF_PEAK = 0.3  # of the arithmetic rate, in instructions

#: What a term does down the columns, and along the rows.
Pair = tuple[Stage | None, Stage | None]


def taps_of(stage: Stage | None) -> int:
    return stage.taps if stage else 0


class View(NamedTuple):
    """The array as (planes, height, size, inner). Either axis may be one that is not filtered."""

    y: int | None
    x: int | None
    planes: int
    height: int
    size: int
    inner: int

    @classmethod
    def of(cls, shape: Shape, y: int | None, x: int | None) -> View:
        if x is None:
            start = 0 if y is None else y + 1
            return cls(
                y, x, prod(shape[:start][:-1]), prod(shape[:start][-1:]), prod(shape[start:]), 1
            )
        planes = 1 if y is None else prod(shape[:y])
        return cls(y, x, planes, prod(shape[:x]) // planes, shape[x], prod(shape[x + 1 :]))


class Tiling(NamedTuple):
    view: View
    pairs: Sequence[Pair]
    itemsize: int  # of the sums
    rows: int
    positions: int

    @property
    def width(self) -> int:
        return self.positions * self.view.inner

    def columns(self, pair: Pair) -> int:
        return self.width + max(0, taps_of(pair[1]) - 1) * self.view.inner

    @property
    def pitch(self) -> int:
        return max(map(self.columns, self.pairs))

    @property
    def most_taps(self) -> int:
        return max(taps_of(stage) for pair in self.pairs for stage in pair)

    @property
    def shared(self) -> int:
        values = self.rows * (self.width + self.pitch) + 2 * self.most_taps
        return values * self.itemsize + 4 * (self.rows + self.most_taps + DOWN)

    @property
    def counts(self) -> tuple[int, int, int]:
        view = self.view
        return ceil_div(view.size, self.positions), ceil_div(view.height, self.rows), view.planes

    def seconds(self, hardware: Hardware) -> float:
        """Of its instructions. The numbers are counted from the kernel's loops."""
        work = 14 * self.rows * self.width
        for pair in self.pairs:
            down, along = map(taps_of, pair)
            columns = round_up(ceil_div(self.rows, DOWN) * self.columns(pair), 32)
            segments = round_up(self.rows * self.width // ALONG, 32)
            work += 80 * THREADS + columns * (15 * down + 100) + segments * (11 * along + 60)
        blocks = max(prod(self.counts), 4 * hardware.processors)
        return blocks * work * self.itemsize / 4 / (_OF_PEAK * hardware.rate("float32", False))


def tilings(view: View, pairs: Sequence[Pair], itemsize: int) -> Iterator[Tiling]:
    """For each number of rows, the widest that fits."""
    fewest = 1 if view.y is None else DOWN
    for rows in sorted({min(max(fewest, 2**power), view.height) for power in range(10)}):
        most = _TILE_BYTES // (itemsize * rows * view.inner) // ALONG * ALONG
        while most:
            even = round_up(ceil_div(view.size, ceil_div(view.size, most)), ALONG)
            if (tiling := Tiling(view, pairs, itemsize, rows, even)).shared <= _SHARED:
                yield tiling
                break
            most = most // (2 * ALONG) * ALONG
