"""The result of a search, with how hard it looked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from .choice import Bytes, Seconds, Trial

#: Costs within this share of each other count as a tie.
NEAR_TIE = 0.01
#: How far the host time of one candidate moves from run to run.
HOST_NOISE = 0.35
#: How far a device time may be off that was only screened.
SCREENING_NOISE = 0.12


@dataclass(frozen=True)
class Effort:
    """How much a search did, or how much is asked of one."""

    seconds: Seconds
    workspace_limit: Bytes | None = None
    exhaustive: bool = False
    finished: bool = False  # it ran out of candidates before it ran out of time
    frugal: bool = False  # it passes over what would raise a model's peak memory

    @property
    def room(self) -> float:
        return math.inf if self.workspace_limit is None else self.workspace_limit

    def covers(self, asked: Effort) -> bool:
        """Whether a search this thorough answers the request."""
        long_enough = self.finished or self.seconds >= asked.seconds
        roomy = self.room >= asked.room and self.frugal <= asked.frugal
        return long_enough and roomy and self.exhaustive >= asked.exhaustive

    @property
    def merit(self) -> tuple[bool, float, bool, float]:
        """Orders the searches that cover a request. A tighter limit looked harder below it."""
        return self.exhaustive, -self.room, self.finished, self.seconds


@dataclass(frozen=True)
class Ranking:
    """Trials, best first. A workspace limit only filters it."""

    trials: tuple[Trial, ...]
    effort: Effort
    known: frozenset[str] = frozenset()  # the kinds of candidate that the search had
    brief: bool = False  # it only confirmed a neighbour's leaders, so it has little to fall back on
    disturbed: bool = False  # so it serves this process alone

    @property
    def merit(self) -> tuple[object, ...]:
        return not self.brief, self.effort.merit, len(self.known), not self.disturbed

    def covers(self, asked: Effort) -> bool:
        return self.effort.covers(asked) and not (
            self.brief and (self.trials[0].workspace or 0) > asked.room
        )


def near_best(trials: Iterable[Trial], margin: float, host_noise: float) -> list[Trial]:
    """The trials whose cost is within `margin` of the least, quickest on the device first.

    Host times are the noisier, so one that decides a cost gets the benefit of the doubt.
    """
    trials = list(trials)
    bound = (1 + margin) * min(trial.cost for trial in trials)
    near = (t for t in trials if max(t.time or 0, t.host_cost / (1 + host_noise)) <= bound)
    return sorted(near, key=lambda trial: trial.time or 0)


def best_first(trials: Iterable[Trial]) -> list[Trial]:
    """Timed trials by cost, but among near-ties the one with least workspace first."""
    left, ordered = list(trials), []
    while left:
        near = near_best(left, NEAR_TIE, HOST_NOISE)
        tied = [t for t in near if (t.time or 0) <= (near[0].time or 0) * (1 + NEAR_TIE)]
        ordered.append(min(tied, key=lambda trial: trial.workspace or 0))
        left = [trial for trial in left if trial is not ordered[-1]]
    return ordered
