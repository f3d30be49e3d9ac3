"""Keeps the score of a timed search. It touches the GPU only through the bench that it is given."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from ...candidates.kind import Candidate
from ...candidates.repairing import with_repair
from ...errors import CudnnError, OutOfMemoryError, UnsupportedError
from ...program.executable import Executable
from ...program.steps import Flaw
from ...text import format_size, format_time
from ..choice import Trial
from ..ranking import HOST_NOISE, SCREENING_NOISE, Effort, Ranking, best_first, near_best
from .timer import Burst, Timing, is_scattered, median, shuffled_rounds

_FINALISTS = 6
_ROUNDS = 5
_SLACK = 8  # by which a bound may exceed the time, as a problem does its largest slice
_FINAL_SHARE = 0.1  # of the budget, kept for the final rounds and the checks


class Bench(Protocol):
    passed_over: bool  # a candidate, for lack of time

    def clock(self) -> float: ...

    def prepare(self, candidate: Candidate) -> Executable: ...

    def hopeless(self, candidate: Candidate, executable: Executable, best: float) -> str | None: ...

    def compile_ahead(self, candidates: Iterable[Candidate]) -> None: ...

    def bound(
        self, candidate: Candidate, executable: Executable, enough: float, best: float
    ) -> float: ...

    def screen(self, candidate: Candidate, executable: Executable, best: float) -> Timing: ...

    def time(self, executable: Executable, expected: Timing) -> Burst: ...

    def flaw(self, candidate: Candidate, executable: Executable) -> Flaw | None: ...


@dataclass
class _Dropping:
    """Drops a candidate that raises within the block.

    As a generator this would, on Python 3.12, tie the error and all our callers' frames into a
    cycle, and so keep their arrays alive.
    """

    search: Search
    name: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, OutOfMemoryError | UnsupportedError | CudnnError):
            return False
        if isinstance(error, OutOfMemoryError):
            self.search.lacked_room_for(self.name)
        self.search.skip(self.name, str(error))
        return True


class Search:
    """Feed it candidates with `attempt`, likeliest first, then call `finish`."""

    def __init__(self, bench: Bench, effort: Effort) -> None:
        self.bench, self.effort = bench, effort
        self.trials: dict[str, Trial] = {}
        self.candidates: dict[str, Candidate] = {}
        self.starved = False  # memory ran short, and not for workspace
        self.cut_short = False
        self.scattered = False  # the final rounds disagree
        self._executables: dict[str, Executable] = {}
        self._postponed: dict[str, float] = {}
        self._start = bench.clock()

    @property
    def left(self) -> float:
        """Seconds left for trying new candidates."""
        return (1 - _FINAL_SHARE) * self.effort.seconds - (self.bench.clock() - self._start)

    def timed(self) -> list[Trial]:
        return [t for t in self.trials.values() if t.time is not None and not t.dropped]

    @property
    def best(self) -> float:
        return min((trial.cost for trial in self.timed()), default=math.inf)

    def goes_on(self) -> bool:
        """Whether to try another candidate. With nothing to run yet, the budget cannot stop it."""
        over = self.left <= 0 and bool(self.timed() or self._postponed)
        self.cut_short |= over
        return not over

    def lacked_room_for(self, name: str) -> None:
        """From here on this is a search under a lower limit."""
        if size := self.trials[name].workspace:
            self.effort = replace(self.effort, workspace_limit=int(min(self.effort.room, size - 1)))
        else:
            self.starved = True

    def skip(self, name: str, reason: str) -> None:
        self.trials[name] = replace(self.trials.get(name, Trial(name)), dropped=reason)
        self._executables.pop(name, None)

    def attempt(self, candidate: Candidate) -> Trial:
        name = candidate.name
        if name not in self.trials:
            self.trials[name], self.candidates[name] = Trial(name), candidate
            with _Dropping(self, name):
                self._executables[name] = executable = self.bench.prepare(candidate)
                self.trials[name] = Trial(
                    name, executable.program.workspace, notes=executable.program.notes
                )
                self._admit(candidate, executable)
        return self.trials[name]

    def _admit(self, candidate: Candidate, executable: Executable) -> None:
        name, limit, best = candidate.name, self.effort.workspace_limit, self.best
        if limit is not None and executable.program.workspace > limit:
            self.skip(name, f"it needs more workspace than the limit, {format_size(limit)}")
        elif suspect := executable.program.suspect:
            self.skip(name, suspect.reason)
        elif reason := self.bench.hopeless(candidate, executable, best):
            self.skip(name, reason)
        elif (
            bound := self.bench.bound(candidate, executable, self._patience(), best)
        ) > self._patience():
            self._postponed[name] = bound
            reason = f"it could take up to {format_time(bound)}"
            self.trials[name] = replace(self.trials[name], dropped=reason)
        else:
            self._screen(name)

    def _patience(self) -> float:
        """The longest that a candidate may take and still be run now."""
        budget = max(self.effort.seconds, 0.1)
        return max(budget / 100, 3 * self.best) if self.timed() else budget / 10

    def _screen(self, name: str) -> None:
        timing = self.bench.screen(self.candidates[name], self._executables[name], self.best)
        self._record(name, timing)

    def _record(self, name: str, timing: Timing) -> None:
        device, host = timing
        self.trials[name] = replace(self.trials[name], dropped=None, time=device, host_time=host)

    def catch_up(self) -> None:
        """Run those that were put off and may yet win, as far as the budget allows."""
        for name in sorted(self._postponed, key=self._postponed.__getitem__):
            bound, best = self._postponed[name], self.best
            if bound > _SLACK * best:
                return
            # One that is sure to win may overrun.
            if self.timed() and bound > self.left + self.effort.seconds * (bound < best):
                self.cut_short = True
                return
            del self._postponed[name]
            with _Dropping(self, name):
                self._screen(name)

    def _final(self) -> list[str]:
        """Time the leaders properly, and return them."""
        leaders = near_best(self.timed(), SCREENING_NOISE, 3 * HOST_NOISE)[:_FINALISTS]
        affordable = _FINAL_SHARE * self.effort.seconds + max(0, self.left)
        rounds = min(_ROUNDS, int(affordable / sum(max(t.cost, 1e-3) for t in leaders)))
        expected = {t.name: Timing(t.time or 0, t.host_time or 0) for t in leaders}
        if rounds >= 3:
            runs = shuffled_rounds(
                expected,
                rounds,
                lambda name: self.bench.time(self._executables[name], expected[name]),
            )
            self.scattered = any(map(is_scattered, runs.values()))
            for name in expected:
                self._record(name, median(runs[name]))
        return list(expected)

    def _passes(self, name: str) -> bool:
        if not self.trials[name].checked:
            with _Dropping(self, name):
                if flaw := self.bench.flaw(self.candidates[name], self._executables[name]):
                    self.skip(name, flaw.reason)
                    if flaw.repairable and (repaired := with_repair(self.candidates[name])):
                        self.attempt(repaired)
                else:
                    self.trials[name] = replace(self.trials[name], checked=True)
        return self.trials[name].checked

    def _ordered(self, finalists: list[str]) -> list[Trial]:
        timed = self.timed()
        first = best_first(trial for trial in timed if trial.name in finalists)
        return first + best_first(trial for trial in timed if trial.name not in finalists)

    def finish(self) -> Ranking:
        """The ranking, headed by a checked winner unless every candidate was dropped."""
        finalists: list[str] = []
        while not any(
            self._passes(t.name) for t in self._ordered(finalists) if t.name in finalists
        ):
            self.catch_up()
            if not self.timed():
                break
            finalists = self._final()
        # A lower limit, or a shortage that leaves no room for checks, will want these.
        least, deadline = math.inf, self.bench.clock() + _FINAL_SHARE * self.effort.seconds / 2
        for trial in self._ordered(finalists):
            lighter = (trial.workspace or 0) < least
            affordable = trial.checked or self.bench.clock() + 4 * trial.cost < deadline
            if lighter and affordable and self._passes(trial.name):
                least = trial.workspace or 0
        dropped = [trial for trial in self.trials.values() if trial.dropped]
        effort = replace(self.effort, finished=not (self.cut_short or self.bench.passed_over))
        return Ranking((*self._ordered(finalists), *dropped), effort)
