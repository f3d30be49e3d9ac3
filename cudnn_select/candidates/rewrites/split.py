"""Running the batch a few samples at a time, for less workspace or smaller indices."""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import gcd

from ...errors import ArgumentError
from ...problem import Problem, Role, ceil_div
from .. import sums
from ..base import require
from ..recipe import Copy, Recipe, Ref, Solve, keeps_alpha

MOST_PARTS = 1024


@dataclass(frozen=True)
class Split:
    samples: int

    @property
    def name(self) -> str:
        return f"split{self.samples}"

    def apply(self, problem: Problem) -> Recipe:
        p = problem
        require(self.samples < p.n, f"the batch of {p.n} is no larger than one part")
        require(ceil_div(p.n, self.samples) <= MOST_PARTS, f"it makes over {MOST_PARTS} parts")
        x_bytes, y_bytes = p.nbytes("x") // p.n, p.nbytes("y") // p.n
        part = p.replace(alignment=gcd(p.alignment, x_bytes * self.samples, y_bytes * self.samples))
        summed, count = p.written == "w", p.elements("w")
        if summed:
            part = part.replace(accumulates=False, scaled=keeps_alpha(p))
        weights, total = Ref("part" if summed else "w"), Ref("sum")
        steps: list[Solve | Copy] = []
        for start in range(0, p.n, self.samples):
            tensors: dict[Role, Ref] = {
                "x": Ref("x", start * x_bytes),
                "w": weights,
                "y": Ref("y", start * y_bytes),
            }
            steps.append(Solve(part.replace(n=min(self.samples, p.n - start)), tensors))
            if summed:
                steps.append(Copy(sums.accumulate(p.dtype, count, start == 0), weights, total))
        if not summed:
            return Recipe(tuple(steps), {})
        finish = sums.sum_partials(p.dtype, count, 1)
        steps.append(Copy(finish, total, Ref("w"), last=True, scales=not part.scaled))
        return Recipe(tuple(steps), {"part": p.nbytes("w"), "sum": count * sums.sum_size(p.dtype)})


def parse(name: str) -> Split | None:
    if not name.startswith("split"):
        return None
    if not re.fullmatch(r"split[1-9]\d{0,9}", name):
        raise ArgumentError(f"{name!r} needs the number of samples in a part, as in split16")
    return Split(int(name.removeprefix("split")))
