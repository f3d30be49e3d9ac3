"""The filter gradient with few channels on either side; outer.cu describes how it works."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from ....errors import require
from ....problem import Problem, Shape, ceil_div
from ....program.kernels import KernelCall, widest_vector
from ....program.steps import SPREADS_NAN, WORKSPACE, Kernel, Program
from ....program.sums import summed
from ...builder import Builder
from ...kind import Chain
from .sides import NOTES, Sides, Thin, fitting, require_room, resident
from .window import Window, best_tile

_IN_FLIGHT = 32  # words of the broad tensor, for a thread
_ROOMY = 220  # registers


def _sides(p: Problem) -> Sides:
    return Sides(p, "y" if p.k < p.c and max(p.stride) == 1 else "x")


def _may_stage(sides: Sides) -> bool:
    """Whether the broad tensor can be copied to shared memory, eight channels at a time."""
    p = sides.p
    return sides.last and p.itemsize == 2 and sides.broad % 8 == 0 and p.alignment >= 16


@dataclass(frozen=True)
class Outer(Thin):
    """As `Expand`. The kernel's taps are shared out among `splits` of the warps."""

    tile: Shape
    channels: int
    splits: int
    warps: int
    blocks: int

    kind, example = "outer", "outer1x8x32c64s1w4b3"
    template = "outer{tile}c{channels}s{splits}w{warps}b{blocks}"

    @property
    def is_sound(self) -> bool:
        return len(self.tile) == 3

    def _stages(self, sides: Sides) -> bool:
        return _may_stage(sides) and prod(self.tile) * self.channels >= 256 * self.warps

    def _arrays(self, window: Window, batches: int) -> tuple[int, int]:
        """Their registers, and the columns of sums among them."""
        sides, words = window.sides, ceil_div(window.words, 8 * self.splits)
        columns = words * (1 if (sides.thin, window.padded) == (1, 2) else sides.per_word)
        batches *= not self._stages(sides)
        loaded = (batches + 1) * self.channels // 2 // sides.per_word
        return self.channels // 4 * columns + loaded + words + window.fetching[0], columns

    def batches(self, window: Window) -> int:
        """Of 16 pixels, that a warp loads at once."""
        most = _IN_FLIGHT * 2 * window.sides.per_word // self.channels
        most = min(most, 4, prod(self.tile) * self.splits // self.warps // 16)
        while most > 1 and self._arrays(window, most)[0] > _ROOMY:
            most //= 2
        return most

    def needs(self, window: Window) -> tuple[int, int]:
        """Registers for a thread's arrays, and bytes of shared memory."""
        registers, columns = self._arrays(window, self.batches(window))
        stages = 4 * prod(self.tile) * self.channels * self._stages(window.sides)
        return registers, max(stages + window.nbytes, 512 * self.warps * columns)

    def kernel(self, p: Problem, builder: Builder) -> KernelCall:
        sides = _sides(p)
        require(p.written == "w", "it is only for the filter gradient")
        require(not (reason := sides.refusal(builder)), reason or "")
        whole = self.channels in (16, 32, 64) and self.warps % self.splits == 0
        window = Window(sides, self.tile, self.warps)
        require(whole and self.batches(window) > 0, "its tile is odd")
        registers, shared = self.needs(window)
        require_room(registers, self.warps, self.blocks)
        vector = widest_vector(p.itemsize, p.alignment, sides.broad, self.channels // 8)
        macros = window.macros | {"CHANNELS": self.channels, "RESIDENT": self.blocks}
        macros |= {"SIDES": self.splits, "BATCHES": self.batches(window)}
        macros |= {"STAGED": int(self._stages(sides)), "SWAPPED": int(sides.swapped)}
        macros["VECTOR"] = vector if sides.last and not macros["STAGED"] else 1
        parts = ceil_div(sides.broad, self.channels)
        most = max(1, self.blocks * builder.hardware.processors // parts)
        grid = min(most, p.n * prod(window.counts)), parts
        return sides.call("outer", macros, window.counts, grid, shared, builder)

    def lower(self, p: Problem, builder: Builder) -> Program:
        first = Kernel(self.kernel(p, builder), out=WORKSPACE)
        dtype, count = p.dtype_of("w"), p.elements("w")
        notes = *NOTES, SPREADS_NAN  # a tile that overhangs multiplies inputs by zeros
        return summed(first, dtype, count, first.call.grid[0], p.fusion, notes)

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Outer]:
        sides = _sides(p)
        if p.written == "w" and p.c * p.k > 1 and sides.worth_trying(rewrites, builder):
            channels = 16 if sides.broad <= 16 else 32 if sides.broad <= 32 else 64
            half = min(channels, 32)

            def least_split(width: int, pixels: int, warps: int = 4, count: int = 1) -> list[Outer]:
                counts = (splits for splits in (1, 2, 4, 8) if splits <= warps)
                shapes = (shaped(sides, width, splits, pixels, warps, builder) for splits in counts)
                return list(itertools.islice(fitting(shapes, p, builder), count))

            first, second = (channels, half) if sides.last else (half, channels)
            small = least_split(first, 128)
            if _may_stage(sides):  # large blocks leave fewer partial sums
                large = least_split(first, 256, 8, 2)
                fills = p.n * prod(sides.broad_size) >= 512 * builder.hardware.processors
                yield from (large + small if fills else small + large) or least_split(second, 128)
                return
            crowded = [replace(each, blocks=each.blocks + 1) for each in small]
            others = *least_split(first, 256), *least_split(second, 128)
            yield from fitting([*small, *crowded, *others], p, builder)


def shaped(
    sides: Sides, channels: int, splits: int, pixels: int, warps: int, builder: Builder
) -> Outer:
    """With `pixels` in a tile."""
    shape = Outer(best_tile(sides, pixels), channels, splits, warps, 1)
    needs = shape.needs(Window(sides, shape.tile, warps))
    return replace(shape, blocks=resident(warps, *needs, builder))
