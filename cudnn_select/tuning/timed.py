"""The way to a timed choice: a stored search, or the least new timing that will do."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import replace

from ..candidates import registry
from ..candidates.families import far_ahead_of, involving
from ..errors import OutOfMemoryError, warn_once
from ..problem import Problem
from ..runtime import memory
from ..text import format_size, format_time
from . import progress
from .checking.scratch import GUARD
from .plan import Plan
from .ranking import Effort, Ranking, best_first
from .search.bench import GpuBench
from .search.disturbance import is_disturbed
from .search.score import Search
from .search.strategy import Strategy
from .selector import Selector, warn_of_memory
from .store.format1 import Key
from .untimed import heuristic, instant, stored

#: One search at a time: they would disturb each other's timings, and a problem is tuned once.
SEARCHING = threading.RLock()

_NEAR = 8  # the most by which a neighbour's work may differ, for its leaders to be trusted
_LEADERS = 4
_FAR_ABOVE = 8  # times our estimate of the best


def timed(selector: Selector, effort: Effort) -> Plan:
    ranking = selector.cache.get(selector.key, effort)
    if selector.capturing or (ranking and not _new_kinds(ranking, selector.key)):
        return stored(selector, effort) or instant(selector)
    with SEARCHING:
        ranking = selector.cache.get(selector.key, effort)  # another thread may have been first
        try:
            if ranking:
                if _new_kinds(ranking, selector.key):
                    selector.cache.put(selector.key, _topped_up(selector, ranking, effort))
                return stored(selector, effort) or instant(selector)
            return _all_that_fits(selector, effort) or _searched(selector, effort)
        except OutOfMemoryError:
            pass
        memory.release_spare()
        warn_of_memory(selector.problem, "it is not tuned yet")
        return instant(selector).for_now()


def _new_kinds(ranking: Ranking, key: Key) -> frozenset[str]:
    return registry.new_kinds(ranking.known, key.strict_nan)


def _shown(p: Problem, effort: Effort) -> contextlib.AbstractContextManager[None]:
    if effort.frugal:
        return progress.display.tuning(p)
    if effort.exhaustive:
        return progress.display.showing(f"searching for at most {effort.seconds:g} s: the {p}")
    return contextlib.nullcontext()


@contextlib.contextmanager
def _strategy(selector: Selector, effort: Effort) -> Iterator[Strategy]:
    # Of the many plans that a search compiles, only those that are used again are kept.
    builder = replace(selector.builder, plans=None)
    with _shown(selector.problem, effort), selector.gate() as gate:
        yield Strategy(Search(GpuBench(gate, builder, effort), effort), selector.problem, builder)


def _all_that_fits(selector: Selector, effort: Effort) -> Plan | None:
    """A stored search under a lower limit, if there is still no room to look beyond it."""
    searches = selector.cache.searches(selector.key)
    enough = [
        each
        for each in searches
        if each.covers(replace(effort, workspace_limit=each.effort.workspace_limit))
    ]
    roomiest = max(enough, key=lambda each: each.effort.room, default=None)
    if roomiest is None or roomiest.effort.room >= effort.room:
        return None
    if memory.has_room(int(roomiest.effort.room) + 1 + selector.problem.traffic + 10 * GUARD):
        return None
    plan = selector.from_ranking(roomiest, "stored")
    return plan and plan.for_now()


def _searched(selector: Selector, effort: Effort) -> Plan:
    p, near = selector.problem, None if effort.exhaustive else _near_search(selector, effort)
    with _strategy(selector, effort) as strategy:
        search, ranking, disturbed = strategy.search, None, is_disturbed()
        if near:
            ranking = _if_its_leaders_hold(strategy, *near)
        if ranking is None:
            strategy.run()
            if search.cut_short and effort.seconds:
                strategy.attempt_cudnns_first()
            ranking = replace(search.finish(), known=registry.kinds())
        ranking = replace(ranking, disturbed=disturbed or is_disturbed(scattered=search.scattered))
        is_far_off = max(1e-3, _FAR_ABOVE * strategy.estimate) < search.best < math.inf
        if search.cut_short and is_far_off:
            warn_once(
                "budget",
                f"time_budget ended the search of the {p} at {format_time(search.best)} a call, "
                f"where about {format_time(strategy.estimate)} may be had; raise time_budget",
            )
    if search.starved or memory.is_scarce():
        raise OutOfMemoryError("the search ran short of memory")
    if (plan := selector.from_ranking(ranking, "timed")) is None:
        return heuristic(selector)
    selector.cache.put(selector.key, ranking)
    if ranking.effort.room < effort.room:
        memory.release_spare()
        warn_of_memory(p, f"it is tuned within {format_size(ranking.effort.workspace_limit)}")
        return plan.for_now()
    return plan


def _near_search(selector: Selector, effort: Effort) -> tuple[Ranking, float] | None:
    """A whole search at a size nearby, and how many times its work this problem has."""
    if lender := selector.cache.lender(selector.key, effort):
        ratio = selector.problem.flops / lender.key.problem.flops
        if 1 / _NEAR <= ratio <= _NEAR and not _new_kinds(lender.ranking, lender.key):
            return lender.ranking, ratio
    return None


def _if_its_leaders_hold(strategy: Strategy, near: Ranking, ratio: float) -> Ranking | None:
    search, theirs = strategy.search, [trial for trial in near.trials if not trial.dropped]
    leaders = (registry.known(t.name) for t in theirs if t.cost < 1.5 * theirs[0].cost)
    strategy.attempt_each(strategy.precompiled(filter(None, leaders)), _LEADERS)
    strategy.attempt_cudnns_first()
    strategy.attempt_each(far_ahead_of(search.best, strategy.problem, strategy.builder), _LEADERS)
    # Smaller problems fill the GPU less well.
    expected = 1.2 * theirs[0].cost * ratio ** (1 if ratio > 1 else 0.75) + 2e-6
    ranking = search.finish() if search.best <= expected else None
    if ranking is None or search.best > expected:  # the check may have dropped the best
        return None
    effort = replace(ranking.effort, finished=False)
    return replace(ranking, effort=effort, known=registry.kinds(), brief=True)


def _topped_up(selector: Selector, old: Ranking, asked: Effort) -> Ranking:
    """An earlier release's search, with the candidates that it did not know timed against it."""
    p, builder, kinds = selector.problem, selector.builder, _new_kinds(old, selector.key)
    old = replace(old, known=old.known | kinds)
    trials = old.trials
    standing = [t for t in trials if not t.dropped and selector.policy.fits(t.workspace or 0)]
    best = standing[0].cost if standing else math.inf
    if not (newcomers := list(involving(kinds, p, builder, best))):
        return old
    with _strategy(selector, replace(asked, exhaustive=False)) as strategy:
        disturbed = old.disturbed or is_disturbed()
        strategy.attempt_each(filter(None, (registry.known(t.name) for t in standing)), 1)
        strategy.compile_ahead(newcomers)
        strategy.attempt_each(newcomers)
        winner, *others = (new := strategy.search.finish()).trials
        disturbed = disturbed or is_disturbed(scattered=strategy.search.scattered)
    if strategy.search.starved or new.effort.room < asked.room:
        raise OutOfMemoryError("the search ran short of memory")
    if winner.dropped:
        return old
    others += [trial for trial in trials if trial.name not in strategy.search.trials]
    ordered = best_first(t for t in others if not t.dropped) + [t for t in others if t.dropped]
    effort = replace(old.effort, workspace_limit=asked.workspace_limit, frugal=asked.frugal)
    return replace(old, trials=(winner, *ordered), effort=effort, disturbed=disturbed)
