"""Running a problem in the other memory order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from ...problem import ROLES, Problem, Role
from ...program.kernels import KernelCall
from ..kind import Chain, Rewrite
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


def _mover(p: Problem, role: Role) -> Mover | None:
    cells = Cells.pixels(p.replace(channels_last=False), role)
    if cells.changes_nothing:
        return None
    flat = (prod(cells.size),)
    cells = replace(cells, size=flat, count=flat, cell=(1,), step=(1,), lead=(0,))
    return _Reversed(cells) if p.channels_last else cells


@dataclass(frozen=True)
class Transpose(Rewrite):
    kind = template = "transpose"

    def apply(self, p: Problem) -> Recipe:
        inner = p.replace(channels_last=not p.channels_last)
        return restate(p, inner, {role: _mover(p, role) for role in ROLES})

    @classmethod
    def propose(cls, p: Problem) -> Iterator[Chain]:
        # Tensor cores want channels last, and the engines without them channels first.
        if not p.channels_last or not p.number.narrow or p.groups > 1:
            yield (Transpose(),)
