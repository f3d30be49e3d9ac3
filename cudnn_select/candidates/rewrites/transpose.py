"""Running a problem in the other memory order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from ...problem import ROLES, Problem, Role
from ...program.kernels import KernelCall
from ..candidate import Chain
from .cells import Cells
from .recipe import Mover, Recipe, restate


@dataclass(frozen=True)
class _Reversed:
    """The caller holds the folded form, and the inner problem takes the plain one."""

    cells: Cells

    def inward(self) -> KernelCall:
        return self.cells.outward()

    def outward(self) -> KernelCall:
        return self.cells.inward()


def _mover(problem: Problem, role: Role) -> Mover | None:
    cells = Cells.pixels(problem.replace(channels_last=False), role)
    if cells.changes_nothing:
        return None
    flat = (prod(cells.size),)
    cells = replace(cells, size=flat, count=flat, cell=(1,), step=(1,), lead=(0,))
    return _Reversed(cells) if problem.channels_last else cells


@dataclass(frozen=True)
class Transpose:
    name = "transpose"

    def apply(self, problem: Problem) -> Recipe:
        inner = problem.replace(channels_last=not problem.channels_last)
        return restate(problem, inner, {role: _mover(problem, role) for role in ROLES})


def propose(problem: Problem) -> Iterator[Chain]:
    # Tensor cores want channels last, and the engines without them channels first.
    if not problem.channels_last or not problem.number.narrow or problem.groups > 1:
        yield (Transpose(),)


def parse(name: str) -> Transpose | None:
    return Transpose() if name == "transpose" else None
