"""Which of cuDNN's run-time compiled kernels an exhaustive search tries, at a second each.

cuDNN has one such engine for each generation of GPU. Later generations refuse at once, and earlier
ones are slow both to compile and to run, so only the latest that accepts the problem is swept.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ...candidates.builder import Builder
from ...candidates.cudnn import variations
from ...candidates.kind import Candidate, Chain
from ...errors import warn_once
from ...problem import Problem
from ..choice import Trial
from .compilers import BROKEN, OUT_OF_TIME, compile_elsewhere
from .score import Search

_FIRST_WAVE = 16  # configurations; the later ones are mostly variants of these
_MOST_CHAINS = 3
_WORTH_THE_REST = 1.12  # how far behind the first wave may be

Compiler = Callable[
    [Sequence[Candidate], Problem, Builder, float], Iterable[tuple[Candidate, str | None]]
]


@dataclass
class Sweep:
    search: Search
    problem: Problem
    builder: Builder
    compiler: Compiler = compile_elsewhere

    def run(self, chains: Sequence[Chain], listed: Sequence[Candidate]) -> None:
        """`chains` lead the search so far; `listed` are the compiled ones in cuDNN's ranking."""
        where = self.problem, self.builder
        self._try([each for each in listed if not variations.has_configurations(each, *where)])
        by_chain = [variations.configurations(chain, *where) for chain in chains[:_MOST_CHAINS]]
        for generation in itertools.zip_longest(*by_chain):
            accepted = False
            for configurations in filter(None, generation):
                built, rest = self._try(configurations[:_FIRST_WAVE]), configurations[_FIRST_WAVE:]
                if built and min(map(_time, built)) <= _WORTH_THE_REST * self.search.best:
                    self._vary_splits(sorted(built + self._try(rest), key=_time)[:2])
                    return
                if built:
                    accepted = True
                    for candidate in rest:
                        self.search.skip(candidate.name, "the first of its kind are too far behind")
            if accepted:
                return

    def _vary_splits(self, leaders: list[Trial]) -> None:
        candidates = (self.search.candidates[trial.name] for trial in leaders)
        self._try([other for each in candidates for other in variations.other_splits(each)])

    def _try(self, candidates: Sequence[Candidate]) -> list[Trial]:
        """The trials of those that compile."""
        search, trials, broken = self.search, [], 0
        if not candidates or not search.goes_on():
            return []
        for candidate, failure in self.compiler(
            candidates, self.problem, self.builder, 0.7 * search.left
        ):
            if failure:
                search.cut_short |= failure in OUT_OF_TIME
                broken += failure.startswith(BROKEN)
                search.skip(candidate.name, failure)
            elif search.goes_on():
                trials.append(search.attempt(candidate))
        if broken == len(candidates):
            warn_once(
                "workers",
                f"the search is not exhaustive, as no engine could be compiled: {failure}",
            )
            search.effort = replace(search.effort, exhaustive=False)
        search.cut_short |= bool(broken)
        return trials


def _time(trial: Trial) -> float:
    return math.inf if trial.dropped or trial.time is None else trial.time
