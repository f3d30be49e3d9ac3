"""Many channels in, few out; contract.cu describes how it works."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from ....errors import require
from ....problem import Problem, ceil_div, in_3d
from ....program.kernels import KernelCall, widest_vector
from ...builder import Builder
from ...kind import Chain
from .sides import Sides, Thin, fitting, require_room, resident

_IN_FLIGHT = 32  # words of the broad tensor, for a thread


def _sides(p: Problem) -> Sides:
    return Sides(p, "x" if p.written == "x" else "y")


def _chunks(sides: Sides) -> int:
    return ceil_div(sides.broad, 16 * sides.per_word)


@dataclass(frozen=True)
class Contract(Thin):
    """A warp takes a strip `pixels` wide, and a processor holds `blocks` blocks of `warps`."""

    pixels: int
    warps: int
    blocks: int

    kind, template, example = "contract", "contract{pixels}w{warps}b{blocks}", "contract32w4b4"

    def at_once(self, sides: Sides) -> int:
        most = max(1, 2 * _IN_FLIGHT // self.pixels)
        return max(n for n in range(1, most + 1) if _chunks(sides) % n == 0)

    def needs(self, sides: Sides) -> tuple[int, int]:
        """Registers for a thread's arrays, and bytes of shared memory."""
        p = sides.p
        ring = max(in_3d(p.span)[1], in_3d(p.stride)[1])
        across = ceil_div(p.kernel[-1] * sides.thin, 8)
        registers = self.pixels // 4 * (ring * across + 2 * self.at_once(sides))
        weights = 512 * prod(p.kernel[:-1]) * _chunks(sides) * across
        return registers, weights + 32 * self.warps * across * (self.pixels + 4)

    def kernel(self, p: Problem, builder: Builder) -> KernelCall:
        sides = _sides(p)
        require(p.written != "w", "it is not for the filter gradient")
        require(not (reason := sides.refusal(builder)), reason or "")
        registers, shared = self.needs(sides)
        require_room(registers, self.warps, self.blocks)
        strides, spans = in_3d(p.stride)[1:], in_3d(p.span)[1:]
        halo, overlap = ((span - 1) // stride for span, stride in zip(spans, strides, strict=True))
        require(self.pixels % 16 == 0 and overlap < self.pixels, "its strip is odd or too narrow")
        axes = zip(sides.thin_size[1:], sides.pad[1:], strides, strict=True)
        height, width = (ceil_div(size + pad % stride, stride) for size, pad, stride in axes)
        depth, strips = sides.thin_size[0], ceil_div(width, self.pixels - overlap)
        most = self.blocks * builder.hardware.processors

        def turns(rows: int) -> int:
            tiles = p.n * depth * ceil_div(height, rows) * strips
            return ceil_div(tiles, most * self.warps) * (rows + halo + 1)

        rows = min(range(1, min(height, 128) + 1), key=turns)
        counts = depth, ceil_div(height, rows), strips
        vector = widest_vector(p.itemsize, p.alignment, sides.broad) if sides.last else 1
        macros = {"PIXELS": self.pixels, "THREADS": 32 * self.warps, "RESIDENT": self.blocks}
        macros |= {"AT_ONCE": self.at_once(sides), "VECTOR": vector}
        grid = (min(most, ceil_div(p.n * prod(counts), self.warps)),)
        return sides.call("contract", macros, counts, grid, shared, builder, rows)

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Contract]:
        sides = _sides(p)
        if p.written != "w" and sides.broad >= 8 and sides.worth_trying(rewrites, builder):
            sizes = (32, 4), (32, 8), (16, 8), (48, 4)
            yield from fitting((shaped(sides, *each, builder) for each in sizes), p, builder)


def shaped(sides: Sides, pixels: int, warps: int, builder: Builder) -> Contract:
    shape = Contract(pixels, warps, 1)
    return replace(shape, blocks=resident(warps, *shape.needs(sides), builder))
