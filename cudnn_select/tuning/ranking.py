"""The result of a search, with how hard it looked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from .choice import Trial

#: Costs within this share of each other count as a tie.
NEAR_TIE = 0.01


@dataclass(frozen=True)
class Effort:
    """How much a search did, or how much is asked of one."""

    seconds: float
    workspace_limit: int | None = None
    exhaustive: bool = False
    finished: bool = False  # it ran out of candidates before it ran out of time

    @property
    def _room(self) -> float:
        return math.inf if self.workspace_limit is None else self.workspace_limit

    def covers(self, asked: Effort) -> bool:
        """Whether a search this thorough answers the request."""
        long_enough = self.finished or self.seconds >= asked.seconds
        return long_enough and self.exhaustive >= asked.exhaustive and self._room >= asked._room

    @property
    def merit(self) -> tuple[bool, float, bool, float]:
        """Orders the searches that cover a request. A tighter limit looked harder below it."""
        return self.exhaustive, -self._room, self.finished, self.seconds


@dataclass(frozen=True)
class Ranking:
    """Trials, best first. A workspace limit only filters it."""

    trials: tuple[Trial, ...]
    effort: Effort


def best_first(trials: Iterable[Trial]) -> list[Trial]:
    """Timed trials by cost, but among near-ties the one with least workspace first."""
    left, ordered = sorted(trials, key=lambda trial: trial.cost), []
    while left:
        tied = [trial for trial in left if trial.cost <= left[0].cost * (1 + NEAR_TIE)]
        ordered.append(min(tied, key=lambda trial: trial.workspace or 0))
        left.remove(ordered[-1])
    return ordered
