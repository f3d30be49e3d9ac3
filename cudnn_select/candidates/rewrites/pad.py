"""Writing the padding into a copy of x, for engines that are slow at uneven padding or lack it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...problem import Problem
from ..candidate import Chain
from .cells import Cells, mover
from .recipe import Recipe, restate


@dataclass(frozen=True)
class Pad:
    name = "pad"

    def apply(self, problem: Problem) -> Recipe:
        p = problem
        size = tuple(size + sum(pair) for size, pair in zip(p.size, p.padding, strict=True))
        lead = tuple(before for before, _ in p.padding)
        cells = Cells.pixels(p, "x", lead=lead, count=size, planar=True)
        return restate(p, p.replace(size=size, padding=((0, 0),) * p.rank), {"x": mover(cells)})


def propose(problem: Problem) -> Iterator[Chain]:
    if not problem.evenly_padded:
        yield (Pad(),)


def parse(name: str) -> Pad | None:
    return Pad() if name == "pad" else None
