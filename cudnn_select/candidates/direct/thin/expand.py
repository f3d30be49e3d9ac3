"""Few channels in, many out; expand.cu describes how it works."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from ....errors import require
from ....problem import Problem, Shape, ceil_div, round_up
from ....program.kernels import KernelCall, widest_vector
from ...builder import Builder
from ...kind import Chain
from .sides import Sides, Thin, fitting, require_room, resident
from .window import Window, best_tile


def _sides(p: Problem) -> Sides:
    return Sides(p, "x" if p.written == "y" else "y")


@dataclass(frozen=True)
class Expand(Thin):
    """A block takes `channels` of a tile of pixels, and a processor holds `blocks` of them."""

    tile: Shape
    channels: int
    warps: int
    blocks: int

    kind, example = "expand", "expand1x8x32c64w8b2"
    template = "expand{tile}c{channels}w{warps}b{blocks}"

    @property
    def is_sound(self) -> bool:
        return len(self.tile) == 3

    def needs(self, window: Window) -> tuple[int, int]:
        """Registers for a thread's arrays, and bytes of shared memory."""
        rows, steps = prod(self.tile) // self.warps // 8, ceil_div(window.words, 8)
        registers = rows * (self.channels // 4 + 2) + window.fetching[0]
        return registers, 32 * steps * (self.channels + 2) + 4 * self.channels + window.nbytes

    def kernel(self, p: Problem, builder: Builder) -> KernelCall:
        sides = _sides(p)
        require(p.written != "w", "it is not for the filter gradient")
        require(not (reason := sides.refusal(builder)), reason or "")
        window = Window(sides, self.tile, self.warps)
        registers, shared = self.needs(window)
        require_room(registers, self.warps, self.blocks)
        require(prod(self.tile) >= 32 * self.warps and self.channels % 8 == 0, "its tile is odd")
        vector = widest_vector(p.itemsize, p.alignment, sides.broad, self.channels // 4)
        macros = window.macros | {"CHANNELS": self.channels, "RESIDENT": self.blocks}
        macros["VECTOR"] = vector if sides.last else 1
        parts = ceil_div(sides.broad, self.channels)
        most = max(1, self.blocks * builder.hardware.processors // parts)
        grid = min(most, p.n * prod(window.counts)), parts
        return sides.call("expand", macros, window.counts, grid, shared, builder)

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Expand]:
        sides = _sides(p)
        widens = p.c * p.k > 1 and sides.thin <= 2 * sides.broad
        if p.written != "w" and widens and sides.worth_trying(rewrites, builder):
            channels = round_up(sides.broad, 8) if sides.broad <= 96 else 64
            half = 32 if channels == 64 else channels
            sizes = (
                (channels, 64, 4),
                (half, 64, 4),
                (half, 64, 8),
                (channels, 32, 8),
                (half, 32, 4),
            )
            shapes = (shaped(sides, *each, builder) for each in sizes)
            yield from itertools.islice(fitting(shapes, p, builder), 4)


def shaped(sides: Sides, channels: int, pixels: int, warps: int, builder: Builder) -> Expand:
    """With `pixels` for each warp."""
    shape = Expand(best_tile(sides, pixels * warps), channels, warps, 1)
    needs = shape.needs(Window(sides, shape.tile, warps))
    return replace(shape, blocks=resident(warps, *needs, builder))
