"""A complex problem as a real one. Its gradients are then conjugated, as PyTorch's are."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from ...errors import require
from ...problem import ROLES, Problem, Role, ceil_div
from ...program.kernels import THREADS, KernelCall, Source, divisor
from ..kind import Rewrite
from .recipe import Mover, Recipe, restate


@dataclass(frozen=True)
class _Parts:
    p: Problem
    role: Role

    def _call(self, name: str) -> KernelCall:
        p, (_, channels, *space) = self.p, self.p.shape(self.role)
        count, source = p.elements(self.role), Source.beside(__file__, "real.cu", p.number.real)
        fields = (
            count,
            divisor(channels),
            divisor(prod(space)),
            p.channels_last,
            -1 if p.conjugated else 1,
        )
        return KernelCall(source, name, (ceil_div(count, THREADS),), fields)

    def inward(self) -> KernelCall:
        return self._call("to_blocks" if self.role == "w" else "interleave")

    def outward(self) -> KernelCall:
        return self._call("from_blocks" if self.role == "w" else "separate")


def _mover(p: Problem, role: Role) -> Mover | None:
    _, channels, *space = p.shape(role)
    lies_so = p.channels_last or channels == 1 or prod(space) == 1
    return None if lies_so and role != "w" else _Parts(p, role)


@dataclass(frozen=True)
class Real(Rewrite):
    template = "real"

    def apply(self, p: Problem) -> Recipe:
        require(p.number.complex, "it is for complex numbers")
        inner = p.replace(
            c=2 * p.c, k=2 * p.k, dtype=p.number.real, channels_last=True, conjugated=False
        )
        return restate(p, inner, {role: _mover(p, role) for role in ROLES})
