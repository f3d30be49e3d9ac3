"""The order in which a search tries candidates: wide first, then deep where it pays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from ...candidates.builder import Builder
from ...candidates.cudnn import variations
from ...candidates.cudnn.ranking import as_cudnn_ranks, in_cudnn_order
from ...candidates.families import Family, families, split_to_fit
from ...candidates.kind import Candidate, Chain, Trait, chain_name
from ...problem import Problem
from ...program.kernels import text_of
from ...text import format_time
from ..checking.scratch import over_range
from ..choice import Trial
from .bench import haste, kernel_texts
from .score import Search
from .sweep import Sweep

_FIRST_LOOK = 3  # engines timed in each family before any family is searched further
_CUDNNS_FIRST = 10  # as many as PyTorch times
_QUICK = 1e-3  # seconds a call
_FOLDS = 4, 8  # of each kind, for the default search and for the exhaustive one
_CONTENDING = 1.5  # how far behind a family may be and still be searched to the end
_LIKELY = 3  # times the best estimate
_DEEP_FAMILIES = 3, 6
_SMALL_LIMIT = 8 * 2**20  # Caffe's
_QUICK_TO_COMPILE = 256  # taps; cuDNN unrolls them all


def worth_compiling(found: Sequence[Family]) -> Iterator[Candidate]:
    """Those whose kernels a search is likely to need. A family's engines have the same ones."""
    best = min(family.estimate for family in found)
    for family in found:
        if family is found[0] or family.estimate < _LIKELY * best:
            p, builder = family.problem, family.builder
            yield from family.own
            first = itertools.islice(in_cudnn_order(p, builder, family.chain), 1)
            yield from (each for each in first if not each.compiles(p, builder))


def kernels_to_come(p: Problem, builder: Builder) -> set[str]:
    """What a search of it will compile, and its check."""
    candidates = worth_compiling(families(p, builder, _FOLDS[0]))
    checks = over_range("fill", p.dtype, 1).source
    return kernel_texts(candidates, p, builder) | {text_of(checks)}


class Strategy:
    def __init__(self, search: Search, problem: Problem, builder: Builder) -> None:
        self.search, self.problem, self.builder = search, problem, builder
        self.exhaustive = search.effort.exhaustive
        self.estimate = math.inf  # of the best time, once it has run
        self._hungry: dict[str, Candidate] = {}
        self._already_split: set[str] = set()
        self._to_compile: list[Candidate] = []

    def run(self) -> None:
        search = self.search
        plain, *others = families(self.problem, self.builder, _FOLDS[self.exhaustive])
        self.estimate = min(family.estimate for family in (plain, *others))
        # Our kernels for the problem as it stands beat any rewrite of it.
        order = sorted(
            [plain, *others], key=lambda f: f.estimate * (0 if f is plain and f.own else 1)
        )
        self.compile_ahead(worth_compiling([plain, *others]))
        tried: list[Family] = []
        for family in order:
            if not search.goes_on():
                return
            if family is not plain and family.estimate > search.best * (
                1.5 if self.exhaustive else 1
            ):
                search.skip(family.pattern, f"estimated at {format_time(family.estimate)} or more")
                continue
            tried.append(family)
            later = [each for each in family.own if Trait.CLOSE in each.solver.traits][1:]
            self.attempt_each(each for each in family.own if each not in later)
            self.attempt_each(self._affordable(family), _FIRST_LOOK)
            self.attempt_each(later)
            self._split_hungry()
        search.catch_up()

        contenders = [f for f in tried if self._best_of(f) <= _CONTENDING * search.best]
        contenders = sorted(contenders, key=self._best_of)[: _DEEP_FAMILIES[self.exhaustive]]
        # The unchanged problem's other engines are what a lower workspace limit falls back on.
        for family in [*contenders, plain]:
            self.attempt_each(self._affordable(family))
        search.catch_up()
        self._split_hungry()
        if self.exhaustive:
            for chain in self._leading_chains():
                self.attempt_each(variations.unlisted(chain, self.problem, self.builder))
        for leader in self._leaders(3 if self.exhaustive else 1):
            self._turn_knobs(leader)
        if self.exhaustive:
            chains = self._leading_chains()
            listed = [each for each in self._to_compile if each.rewrites in chains]
            Sweep(search, self.problem, self.builder).run(chains, listed)
        self._split_leader()

    def attempt_cudnns_first(self) -> None:
        """For a search that ends early. Quick ones are timed whatever the budget says."""
        ranked = self.precompiled(as_cudnn_ranks(self.problem, self.builder))
        for candidate in itertools.islice(ranked, _CUDNNS_FIRST):
            if self.search.best < _QUICK or self.search.goes_on():
                self.search.attempt(candidate)

    def attempt_each(self, candidates: Iterable[Candidate], most: float = math.inf) -> list[Trial]:
        """Attempt candidates until `most` have been timed, or have turned out to be too slow."""
        trials = []
        for candidate in candidates:
            if not self.search.goes_on():
                break
            trials.append(trial := self.search.attempt(candidate))
            if trial.workspace is None:
                continue
            if not self.builder.policy.fits(trial.workspace):
                self._hungry.setdefault(chain_name(candidate.rewrites), candidate)
            elif (most := most - 1) <= 0:
                break
        return trials

    def compile_ahead(self, candidates: Iterable[Candidate]) -> None:
        self.search.bench.compile_ahead(candidates)

    def precompiled(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        return (each for each in candidates if not each.compiles(self.problem, self.builder))

    def _affordable(self, family: Family) -> Iterator[Candidate]:
        """cuDNN's ranking. An engine that must compile for a second is tried only if it leads."""
        for candidate in family.engines:
            if not candidate.compiles(self.problem, self.builder) or self._may_compile(family):
                yield candidate
            elif self.exhaustive:
                self._to_compile.append(candidate)
            else:
                self.search.skip(candidate.name, "compiling it is left to algo='exhaustive'")

    def _may_compile(self, family: Family) -> bool:
        if family.chain or family.fused or math.prod(self.problem.kernel) > _QUICK_TO_COMPILE:
            return False
        search = self.search
        if haste.is_on:
            search.bench.passed_over = True
            return False
        built = (
            each
            for name, each in search.candidates.items()
            if search.trials[name].workspace is not None
        )
        leads = all(each in family.own for each in filter(family.holds, built))
        timed = (search.candidates[trial.name].solver for trial in search.timed())
        return leads and not any(Trait.DEPTHWISE in solver.traits for solver in timed)

    def _best_of(self, family: Family) -> float:
        timed, candidates = self.search.timed(), self.search.candidates
        costs = (trial.cost for trial in timed if family.holds(candidates[trial.name]))
        return min(costs, default=math.inf)

    def _leaders(self, count: int) -> list[Candidate]:
        """The best configuration of each of the best few engines."""
        leaders: dict[object, Candidate] = {}
        for trial in sorted(self.search.timed(), key=lambda trial: trial.cost):
            candidate = self.search.candidates[trial.name]
            near = trial.cost <= 1.25 * self.search.best
            if near and variations.knobs_of(candidate, self.problem, self.builder):
                leaders.setdefault((candidate.rewrites, candidate.solver.untuned), candidate)
        return list(leaders.values())[:count]

    def _turn_knobs(self, leader: Candidate) -> None:
        for knob in variations.knobs_of(leader, self.problem, self.builder):
            trials = self.attempt_each(variations.turned(leader, knob, self.problem, self.builder))
            timed = [
                t for t in (self.search.trials[leader.name], *trials) if t.time and not t.dropped
            ]
            leader = self.search.candidates[min(timed, key=lambda trial: trial.cost).name]

    def _leading_chains(self) -> list[Chain]:
        search = self.search
        ordered = sorted(search.timed(), key=lambda trial: trial.cost)
        near = (trial for trial in ordered if trial.cost < 1.3 * search.best)
        return list(dict.fromkeys(search.candidates[trial.name].rewrites for trial in near))

    def _split(self, candidate: Candidate, limit: int) -> None:
        if self.search.goes_on():
            smaller = split_to_fit(candidate, limit, self.problem, self.builder)
            self.attempt_each([smaller] if smaller else [])

    def _split_hungry(self) -> None:
        """The likeliest engine of each family that the limit ruled out, on parts of the batch."""
        if (limit := self.builder.policy.workspace_limit) is not None:
            for name in self._hungry.keys() - self._already_split:
                self._already_split.add(name)
                self._split(self._hungry[name], limit)

    def _split_leader(self) -> None:
        """Leave something fast in the ranking for a lower limit, or for a shortage of memory."""
        leader = min(self.search.timed(), key=lambda trial: trial.cost, default=None)
        for limit in (8 * _SMALL_LIMIT, _SMALL_LIMIT):
            if leader and (leader.workspace or 0) > limit:
                self._split(self.search.candidates[leader.name], limit)
