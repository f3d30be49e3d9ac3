"""One act of choosing: the ways from a problem to a choice and its launch."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ..candidates import classic, registry, variations
from ..candidates.base import Builder, Candidate, Launch
from ..candidates.recipe import innermost, unwrap, wrap
from ..candidates.rewrites import pad, transpose
from ..errors import CudnnError, OutOfMemoryError, UnsupportedError
from ..problem import Problem
from ..runtime import memory
from ..text import format_size
from .bench import GpuBench, find_algorithms
from .cache import Cache
from .choice import Choice, Source, Trial
from .entry import Key
from .ranking import Effort, Ranking
from .search import Search
from .strategy import Strategy

#: One search at a time: they would disturb each other's timings, and a problem is tuned once.
SEARCHING = threading.RLock()


class _Launches(threading.local):
    """Layers on one thread share their launches, for as long as a prepared call holds them."""

    def __init__(self) -> None:
        self.by_key: weakref.WeakValueDictionary[object, Launch] = weakref.WeakValueDictionary()


_launches = _Launches()


@dataclass(frozen=True)
class Selection:
    choice: Choice
    launch: Launch
    review_after: int | None = None  # calls after which to choose again


@dataclass
class Chooser:
    problem: Problem
    builder: Builder
    cache: Cache
    alpha: float = 1
    beta: float = 0
    may_run: bool = True  # False during graph capture, and without a GPU

    @property
    def key(self) -> Key:
        return Key.of(self.problem, self.builder.policy, self.builder.hardware)

    def prepare(self, candidate: Candidate) -> Launch:
        """Raises UnsupportedError or CudnnError unless it can run within the policy."""
        p, policy = self.problem, self.builder.policy
        key = self.builder.target, p, candidate, self.alpha, self.beta, policy.numerics(p.dtype)
        launch = _launches.by_key.get(key)
        if launch is None:
            launch = _launches.by_key[key] = candidate.prepare(
                p, self.builder, self.alpha, self.beta
            )
        if not policy.fits(launch.workspace):
            raise UnsupportedError(
                f"it needs {format_size(launch.workspace)} of workspace, more than the limit of "
                f"{format_size(policy.workspace_limit or 0)}"
            )
        return launch

    def verify(self, candidate: Candidate) -> None:
        """Raises UnsupportedError if it fails the checks."""
        with GpuBench(self.problem, self.builder) as bench:
            if fault := bench.fault(bench.prepare(candidate)):
                raise UnsupportedError(fault)

    def first_that_runs(
        self, candidates: Iterable[Candidate], source: Source, *, checked: bool = False
    ) -> Selection:
        # Only a trial shows whether an engine spreads NaN.
        checked = (checked or self.builder.policy.strict_nan) and self.may_run
        dropped = []
        for candidate in candidates:
            try:
                launch = self.prepare(candidate)
                if checked:
                    self.verify(candidate)
            except OutOfMemoryError:
                raise
            except (UnsupportedError, CudnnError) as error:
                dropped.append(Trial(candidate.name, dropped=str(error)))
                continue
            trial = Trial(candidate.name, launch.workspace, checked=checked, notes=launch.notes)
            choice = Choice(candidate.name, launch.workspace, None, source, (trial, *dropped))
            return Selection(choice, launch)
        raise self._nothing_runs(dropped)

    def _nothing_runs(self, dropped: Iterable[Trial]) -> UnsupportedError:
        reasons = {trial.dropped: trial.name for trial in list(dropped)[::-1]}
        lines = [f"\n  {name}: {reason}" for reason, name in list(reasons.items())[::-1][:5]]
        why = "".join(lines) or " cuDNN has no engine for it"
        return UnsupportedError(f"cannot run the {self.problem}:{why}")

    def _in_cudnn_order(self) -> Iterator[Candidate]:
        """cuDNN's ranking; if nothing in it runs, that of equal problems that ask less of it."""
        p = self.problem
        chains: list[registry.Chain] = [registry.untimed_chain(p), (), *pad.propose(p)]
        chains += [(split,) for split in variations.splits(p)]
        for chain in dict.fromkeys(chains):
            with contextlib.suppress(CudnnError, UnsupportedError):
                yield from registry.in_cudnn_order(p, self.builder, chain)

    def heuristic(self, *, checked: bool = False) -> Selection:
        return self.first_that_runs(self._in_cudnn_order(), "heuristic", checked=checked)

    def _in_classic_order(self) -> Iterator[Candidate]:
        """Get's ranking; then that for the other memory order, since some dtypes have only one."""
        for chain in ((), (transpose.Transpose(),)):
            ranked = classic.ranked_algorithms(innermost(chain, self.problem), self.builder)
            yield from (wrap(chain, leaf) for leaf in ranked)

    def classic_get(self) -> Selection:
        return self.first_that_runs(self._in_classic_order(), "heuristic")

    def classic_find(self) -> Selection:
        with SEARCHING:
            rows = find_algorithms(self.problem, self.builder)
        if not rows:
            return self.classic_get()
        found = self.first_that_runs(rows, "timed")
        dropped = {trial.name: trial.dropped for trial in found.choice.ranking}
        ranking = {
            c.name: Trial(c.name, row.workspace, row.time, dropped=dropped.get(c.name))
            for c, row in rows.items()
        }
        time = ranking[found.choice.name].time
        return replace(found, choice=replace(found.choice, time=time, ranking=(*ranking.values(),)))

    def pinned(self, candidate: Candidate) -> Selection:
        try:
            return self.first_that_runs([candidate], "pinned")
        except UnsupportedError as error:
            others = "".join(f"\n  {name}" for name in self._alternatives(candidate))
            raise UnsupportedError(f"{error}\nThese can run it:{others or ' none'}") from None

    def _alternatives(self, pin: Candidate) -> list[str]:
        """A few candidates that can run, those most like the pin first."""
        p, builder, (chain, leaf) = self.problem, self.builder, unwrap(pin)
        groups: list[Iterable[Candidate]] = []
        if isinstance(leaf, classic.Classic):
            with contextlib.suppress(CudnnError, UnsupportedError):
                groups.append(classic.ranked_algorithms(p, builder))
        for rewrites in dict.fromkeys([chain, registry.needed_chain(p)]):
            with contextlib.suppress(UnsupportedError):
                groups.append(registry.family_of(rewrites, p, builder).ranked)

        def runs(candidate: Candidate) -> bool:
            with contextlib.suppress(CudnnError, UnsupportedError):
                return bool(self.prepare(candidate))
            return False

        return [c.name for group in groups for c in itertools.islice(filter(runs, group), 8)]

    def from_ranking(self, ranking: Ranking, source: Source) -> Selection | None:
        """The first of a ranking that fits, checked now if it never was."""
        trials, selection = list(ranking.trials), None
        for place, trial in enumerate(ranking.trials):
            fits = self.builder.policy.fits(trial.workspace or 0)
            if trial.dropped or not fits or not (trial.checked or self.may_run):
                continue
            candidate = registry.parse(trial.name)
            with contextlib.suppress(UnsupportedError, CudnnError, OutOfMemoryError):
                launch = self.prepare(candidate)
                if not trial.checked:
                    self.verify(candidate)
                    trials[place] = replace(trial, checked=True)
                choice = Choice(trial.name, launch.workspace, trial.time, source, tuple(trials))
                selection = Selection(choice, launch)
                break
        if source == "stored" and tuple(trials) != ranking.trials:
            self.cache.put(self.key, Ranking(tuple(trials), ranking.effort))
        return selection

    def search(self, effort: Effort) -> tuple[Ranking, bool]:
        """A new ranking, and whether the search had all the memory that it wanted."""
        # Of the many plans that a search compiles, only those that are used again are kept.
        builder = replace(self.builder, plans=None)
        with GpuBench(self.problem, builder) as bench:
            bench.require_room()
            search = Search(bench, effort)
            Strategy(search, self.problem, builder).run()
            return search.finish(), not (search.short_of_memory or memory.is_scarce())
