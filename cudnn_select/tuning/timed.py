"""The way to a timed choice: a stored search, or the least new timing that will do."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import replace

from ..candidates import registry
from ..candidates.candidate import innermost
from ..candidates.families import involving
from ..candidates.lowering import stand_in
from ..errors import OutOfMemoryError, UnsupportedError, warn_once
from ..runtime import memory
from ..text import format_size, format_time
from .audition import RETRY_AFTER, Audition, Ready, warn_of_memory
from .checking.scratch import GUARD
from .choice import Trial
from .ranking import Effort, Ranking, best_first
from .search.bench import GpuBench
from .search.progress import searching
from .search.score import Search
from .search.strategy import Strategy
from .store.format1 import Key
from .untimed import heuristic, instant, stored

#: One search at a time: they would disturb each other's timings, and a problem is tuned once.
SEARCHING = threading.RLock()

_NEAR = 8  # the most by which a neighbour's work may differ, for its leaders to be trusted
_LEADERS = 4
_FAR_ABOVE = 8  # times our estimate of the best


def timed(audition: Audition, effort: Effort) -> Ready:
    ranking = audition.cache.get(audition.key, effort)
    if audition.capturing or (ranking and not _new_kinds(ranking, audition.key)):
        return stored(audition, effort) or instant(audition)
    with SEARCHING:
        ranking = audition.cache.get(audition.key, effort)  # another thread may have been first
        try:
            if ranking:
                if _new_kinds(ranking, audition.key):
                    audition.cache.put(audition.key, _topped_up(audition, ranking, effort))
                return stored(audition, effort) or instant(audition)
            return _all_that_fits(audition, effort) or _searched(audition, effort)
        except OutOfMemoryError:
            pass
        memory.release_spare()
        warn_of_memory(audition.problem, "it is not tuned yet")
        return replace(instant(audition), review_after=RETRY_AFTER)


def _new_kinds(ranking: Ranking, key: Key) -> frozenset[str]:
    return registry.new_kinds(ranking.known, key.strict_nan)


@contextlib.contextmanager
def _strategy(audition: Audition, effort: Effort) -> Iterator[Strategy]:
    # Of the many plans that a search compiles, only those that are used again are kept.
    builder = replace(audition.builder, plans=None)
    with searching(audition.problem, effort), audition.gate() as gate:
        yield Strategy(Search(GpuBench(gate, builder, effort), effort), audition.problem, builder)


def _all_that_fits(audition: Audition, effort: Effort) -> Ready | None:
    """A stored search under a lower limit, if there is still no room to look beyond it."""
    searches = audition.cache.searches(audition.key)
    enough = [
        each
        for each in searches
        if each.covers(replace(effort, workspace_limit=each.effort.workspace_limit))
    ]
    roomiest = max(enough, key=lambda each: each.effort.room, default=None)
    if roomiest is None or roomiest.effort.room >= effort.room:
        return None
    if memory.has_room(int(roomiest.effort.room) + 1 + audition.problem.traffic + 10 * GUARD):
        return None
    ready = audition.from_ranking(roomiest, "stored")
    return ready and replace(ready, review_after=RETRY_AFTER)


def _searched(audition: Audition, effort: Effort) -> Ready:
    p, near = audition.problem, None if effort.exhaustive else _near_search(audition, effort)
    with _strategy(audition, effort) as strategy:
        search, ranking = strategy.search, None
        if near:
            ranking = _if_its_leaders_hold(strategy, *near)
        if ranking is None:
            strategy.run()
            ranking = replace(search.finish(), known=registry.kinds())
        if search.cut_short and max(1e-3, _FAR_ABOVE * strategy.estimate) < search.best < math.inf:
            warn_once(
                "budget",
                f"time_budget ended the search of the {p} at {format_time(search.best)} a call, "
                f"where about {format_time(strategy.estimate)} may be had; raise time_budget",
            )
    if search.starved or memory.is_scarce():
        raise OutOfMemoryError("the search ran short of memory")
    if (ready := audition.from_ranking(ranking, "timed")) is None:
        return heuristic(audition)
    audition.cache.put(audition.key, ranking)
    if ranking.effort.room < effort.room:
        memory.release_spare()
        warn_of_memory(p, f"it is tuned within {format_size(ranking.effort.workspace_limit)}")
        return replace(ready, review_after=RETRY_AFTER)
    return ready


def _near_search(audition: Audition, effort: Effort) -> tuple[Ranking, float] | None:
    """A whole search at a size nearby, and how many times its work this problem has."""
    if lender := audition.cache.lender(audition.key, effort):
        ratio = audition.problem.flops / lender.key.problem.flops
        if 1 / _NEAR <= ratio <= _NEAR and not _new_kinds(lender.ranking, lender.key):
            return lender.ranking, ratio
    return None


def _if_its_leaders_hold(strategy: Strategy, near: Ranking, ratio: float) -> Ranking | None:
    search, theirs = strategy.search, [trial for trial in near.for_today() if not trial.dropped]
    leaders = (registry.known(t.name) for t in theirs if t.cost < 1.5 * theirs[0].cost)
    strategy.attempt_each(strategy.precompiled(filter(None, leaders)), _LEADERS)
    # Smaller problems fill the GPU less well.
    expected = 1.2 * theirs[0].cost * ratio ** (1 if ratio > 1 else 0.75) + 2e-6
    ranking = search.finish() if search.best <= expected else None
    if ranking is None or search.best > expected:  # the check may have dropped the best
        return None
    effort = replace(ranking.effort, finished=False)
    return replace(ranking, effort=effort, known=registry.kinds(), brief=True)


def _topped_up(audition: Audition, old: Ranking, asked: Effort) -> Ranking:
    """An earlier release's search, with the candidates that it did not know timed against it."""
    p, builder, kinds = audition.problem, audition.builder, _new_kinds(old, audition.key)
    old = replace(old, known=old.known | kinds)
    trials = [_unless_replaced(trial, audition) for trial in old.for_today()]
    standing = [t for t in trials if not t.dropped and audition.policy.fits(t.workspace or 0)]
    best = standing[0].cost if standing else math.inf
    if not (newcomers := list(involving(kinds, p, builder, best))):
        return old
    with _strategy(audition, replace(asked, exhaustive=False)) as strategy:
        strategy.attempt_each(filter(None, (registry.known(t.name) for t in standing)), 1)
        strategy.compile_ahead(newcomers)
        strategy.attempt_each(newcomers)
        winner, *others = (new := strategy.search.finish()).trials
    if strategy.search.starved or new.effort.room < asked.room:
        raise OutOfMemoryError("the search ran short of memory")
    if winner.dropped:
        return old
    others += [trial for trial in trials if trial.name not in strategy.search.trials]
    ordered = best_first(t for t in others if not t.dropped) + [t for t in others if t.dropped]
    effort = replace(old.effort, workspace_limit=asked.workspace_limit)
    return replace(old, trials=(winner, *ordered), effort=effort)


def _unless_replaced(trial: Trial, audition: Audition) -> Trial:
    """Its time says nothing once another solver runs in its place."""
    if not trial.dropped and (candidate := registry.known(trial.name)):
        with contextlib.suppress(UnsupportedError):
            inner = innermost(candidate.rewrites, audition.problem)
            if inner.wide and stand_in(candidate.solver, inner, audition.builder):
                return replace(trial, dropped="it rounded its partial sums")
    return trial
