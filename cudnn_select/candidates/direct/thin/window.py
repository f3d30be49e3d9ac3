"""The sizes of a tile's window, as window.cuh has them."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from ....errors import require
from ....problem import Shape, ceil_div, in_3d, round_up
from .sides import Sides, by_axis

_POWERS = tuple(2**power for power in range(11))


@functools.cache
def _best_remainder(run: int, step: int, pixels: int) -> int:
    """Of the pitch by 32: the one with the fewest bank conflicts where a load spans two runs.

    A warp loads neighbouring words of `pixels` pixels, which start `step` words apart.
    """
    count = 32 // pixels
    words = np.arange(max(0, run - count + 1), run)[:, None] + np.arange(count)
    pitches = 2**20 + np.arange(32)[:, None, None]
    at = (words // run * pitches + words % run)[..., None] + step * np.arange(pixels)
    at = np.sort(at.reshape(32, -1, 32))
    distinct = np.diff(at, prepend=-1) != 0
    in_bank = (at[..., None] % 32 == np.arange(32)) & distinct[..., None]
    return int(in_bank.sum(2).max(2).sum(1).argmin())


@dataclass(frozen=True)
class Window:
    sides: Sides
    tile: Shape
    warps: int

    @cached_property
    def extent(self) -> Shape:
        p = self.sides.p
        axes = zip(self.tile, in_3d(p.stride), in_3d(p.span), strict=True)
        return tuple((pixels - 1) * stride + span for pixels, stride, span in axes)

    @cached_property
    def padded(self) -> int:
        """Channels, such that each pixel's run starts on a word."""
        p, thin = self.sides.p, self.sides.thin
        aligned = p.dilation[-1] == 1 and p.stride[-1] % 2 == 0
        return thin if aligned else round_up(thin, self.sides.per_word)

    @cached_property
    def words(self) -> int:
        *rows, across = self.sides.p.kernel
        return prod(rows) * ceil_div(across * self.padded, self.sides.per_word)

    @cached_property
    def pitch(self) -> int:
        """Words of a row."""
        p, per_word = self.sides.p, self.sides.per_word
        step = p.stride[-1] * self.padded // per_word * (1 if self.sides.last else 4)
        run = self.words // prod(p.kernel[:-1])
        odd = _best_remainder(run, step, 4 if p.written == "w" else 8)
        return round_up(ceil_div(self.extent[2] * self.padded, per_word) - odd, 32) + odd

    @property
    def nbytes(self) -> int:
        return 4 * prod(self.extent[:2]) * self.pitch

    @cached_property
    def fetching(self) -> tuple[int, int]:
        """The elements that each thread fetches, and the threads that share a row."""
        rows, length, threads = prod(self.extent[:2]), self.extent[2], 32 * self.warps
        thin = self.sides.thin
        rows, length = (rows, length * thin) if self.sides.last else (rows * thin, length)
        shares = [
            (ceil_div(rows, threads // n), ceil_div(length, n), n)
            for n in _POWERS[3:9]
            if n <= threads
        ]
        down, across, n = min(shares, key=lambda each: (each[0] * (each[1] + 1), -each[2]))
        return down * across, n

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.sides.broad_size, self.tile))

    @property
    def macros(self) -> dict[str, int]:
        require(set(self.tile) <= set(_POWERS) and self.tile[2] >= 8, "its tile has odd sides")
        own = {"PADDED": self.padded, "PITCH": self.pitch, "ROW_THREADS": self.fetching[1]}
        return by_axis("TILE", self.tile) | own | {"THREADS": 32 * self.warps}


@functools.lru_cache(maxsize=64)
def best_tile(sides: Sides, pixels: int) -> Shape:
    """The tile that overhangs least and has the smallest window. Long rows suit memory."""
    shortest = 16 if sides.last else 128 // sides.p.itemsize

    def cost(tile: Shape) -> float:
        window = Window(sides, tile, 4)
        each = pixels * (sides.broad + window.words) + 4 * prod(window.extent) * sides.thin
        return prod(window.counts) * each * (1 + max(0, shortest / tile[2] - 1) / 4)

    tiles = ((d, h, pixels // d // h) for d, h in itertools.product(_POWERS[:4], _POWERS[:7]))
    return min((tile for tile in tiles if tile[2] >= 8), key=cost)
