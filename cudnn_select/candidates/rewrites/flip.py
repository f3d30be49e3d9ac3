"""At stride 1, x and y can trade places: forward becomes backward-data, and the reverse."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import require
from ...geometry import ADJOINT
from ...problem import Problem
from ..kind import Chain, Rewrite
from .cells import Cells
from .recipe import Recipe, restate
from .weights import Weights


@dataclass(frozen=True)
class Flip(Rewrite):
    kind = template = "flip"

    def apply(self, p: Problem) -> Recipe:
        require(max(p.stride) == 1, "flip needs stride 1")
        padding = tuple(
            (span - 1 - before, span - 1 - after)
            for span, (before, after) in zip(p.span, p.padding, strict=True)
        )
        require(min(map(min, padding)) >= 0, "flip needs padding narrower than the kernel")
        inner = p.replace(
            pass_=ADJOINT[p.pass_], c=p.k, k=p.c, size=p.out_size, padding=padding, mirrored=False
        )
        rows = Cells.pixels(inner, "y", channels=inner.k // p.groups)
        columns = Cells.pixels(inner, "x", channels=inner.c // p.groups)
        same_taps = (1,) * p.rank, (0,) * p.rank
        weights = Weights(p, inner, rows, columns, *same_taps, not p.mirrored, swapped=True)
        return restate(p, inner, {"w": weights}, roles={"x": "y", "w": "w", "y": "x"})

    @classmethod
    def propose(cls, p: Problem) -> Iterator[Chain]:
        if max(p.kernel) > 1:  # a 1x1 kernel is the same matrix product either way
            yield (Flip(),)
