"""Writing the padding into a copy of x, for engines that are slow at uneven padding or lack it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...problem import Problem
from ..kind import Chain, Rewrite
from .cells import Cells, mover
from .recipe import Recipe, restate


@dataclass(frozen=True)
class Pad(Rewrite):
    kind = template = "pad"

    def apply(self, p: Problem) -> Recipe:
        inner, lead = p.with_padding_inside(), tuple(before for before, _ in p.padding)
        cells = Cells.pixels(p, "x", lead=lead, count=inner.size, planar=True)
        return restate(p, inner, {"x": mover(cells)})

    @classmethod
    def propose(cls, p: Problem) -> Iterator[Chain]:
        if not p.evenly_padded:
            yield (Pad(),)
