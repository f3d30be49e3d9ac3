"""Asks for a repair step after a candidate whose notes do not say that it needs one."""

from __future__ import annotations

from dataclasses import dataclass

from ...fusion import Pitch
from ...problem import ROLES, Problem
from ...program.repair import Doubt
from ..kind import Rewrite
from .recipe import Place, Recipe, Solve


@dataclass(frozen=True)
class Repair(Rewrite):
    """It leaves the problem as it is, and lowering adds the step."""

    template = "repair"
    doubt = Doubt.NANS

    @classmethod
    def given(cls, p: Problem) -> Problem:
        return p if Pitch in p.fusion else p.core  # the next rewrite may absorb it

    def apply(self, p: Problem) -> Recipe:
        return Recipe((Solve(p, {role: Place(role) for role in ROLES}),), {})


@dataclass(frozen=True)
class RepairZeros(Repair):
    template = "repair0"
    doubt = Doubt.NANS | Doubt.ZERO
