"""Asks for a repair step after a candidate whose notes do not say that it needs one."""

from __future__ import annotations

from dataclasses import dataclass

from ...problem import ROLES, Problem
from .recipe import Place, Recipe, Solve


@dataclass(frozen=True)
class Repair:
    """It leaves the problem as it is, and lowering adds the step. That may doubt `zeros` too."""

    zeros: bool = False

    @property
    def name(self) -> str:
        return "repair0" if self.zeros else "repair"

    def apply(self, problem: Problem) -> Recipe:
        return Recipe((Solve(problem, {role: Place(role) for role in ROLES}),), {})


def parse(name: str) -> Repair | None:
    return Repair(name == "repair0") if name in ("repair", "repair0") else None
