"""Running the batch a few samples at a time, for less workspace or smaller indices."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import ClassVar

from ...errors import require
from ...fusion import Fusion
from ...problem import Problem, Role, ceil_div
from ...program.kernels import is_small
from ...program.sums import sum_partials
from ..kind import Rewrite
from .recipe import Copy, Place, Recipe, Solve, into_temporary, unrounded

MOST_PARTS = 1024


@dataclass(frozen=True)
class Split(Rewrite):
    samples: int

    template, example = "split{samples}", "split16"
    limits: ClassVar = {"samples": range(1, 10**10)}

    def apply(self, p: Problem) -> Recipe:
        require(self.samples < p.n, f"the batch of {p.n} is no larger than one part")
        require(ceil_div(p.n, self.samples) <= MOST_PARTS, f"it makes over {MOST_PARTS} parts")
        x_bytes, y_bytes = p.nbytes("x") // p.n, p.nbytes("y") // p.n
        part = p.replace(alignment=gcd(p.alignment, x_bytes * self.samples, y_bytes * self.samples))
        summed, count, sums = p.written == "w", p.elements("w"), p.number.sums
        if summed:
            part = into_temporary(unrounded(part))
        steps: list[Solve | Copy] = []
        for start in range(0, p.n, self.samples):
            tensors: dict[Role, Place] = {
                "x": Place("x", start * x_bytes),
                "w": Place("w" if not summed else "part" if start else "sum"),
                "y": Place("y", start * y_bytes),
            }
            steps.append(Solve(part.replace(n=min(self.samples, p.n - start)), tensors))
            if summed and start:
                add = functools.partial(sum_partials, sums, count, 1)
                steps.append(Copy(add, Place("part"), Place("sum"), Fusion.of(beta=1.0)))
        if not summed:
            return Recipe(tuple(steps), {})
        finish = functools.partial(sum_partials, p.dtype_of("w"), count, 1)
        steps.append(Copy(finish, Place("sum"), Place("w"), p.fusion.after(part.fusion)))
        return Recipe(tuple(steps), dict.fromkeys(("part", "sum"), part.nbytes("w")))


def splits(p: Problem) -> Iterator[Split]:
    """Ever smaller parts of the batch."""
    samples = p.n
    while samples > 1 and ceil_div(p.n, ceil_div(samples, 2)) <= MOST_PARTS:
        samples = ceil_div(samples, 2)
        yield Split(samples)


def split_if_huge(p: Problem) -> tuple[Split, ...]:
    """The largest parts that 32 bits can index, if the whole is past that and such parts exist."""
    if is_small(p):
        return ()
    return next(((s,) for s in splits(p) if is_small(p.replace(n=s.samples))), ())
