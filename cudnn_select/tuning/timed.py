"""The way to a timed choice: a stored search, or a new one."""

from __future__ import annotations

import threading
from dataclasses import replace

from ..errors import OutOfMemoryError
from ..runtime import memory
from .audition import RETRY_AFTER, Audition, Ready, warn_of_memory
from .ranking import Effort
from .search.bench import GpuBench
from .search.progress import searching
from .search.score import Search
from .search.strategy import Strategy
from .untimed import heuristic, instant, stored

#: One search at a time: they would disturb each other's timings, and a problem is tuned once.
SEARCHING = threading.RLock()


def timed(audition: Audition, effort: Effort) -> Ready:
    if ready := stored(audition, effort):
        return ready
    if audition.capturing or audition.cache.get(audition.key, effort):
        return instant(audition)
    with SEARCHING:
        return stored(audition, effort) or _search(audition, effort)  # another may have been first


def _search(audition: Audition, effort: Effort) -> Ready:
    # Of the many plans that a search compiles, only those that are used again are kept.
    problem, builder = audition.problem, replace(audition.builder, plans=None)
    try:
        with searching(problem, effort), audition.gate() as gate:
            search = Search(GpuBench(gate, builder), effort)
            Strategy(search, problem, builder).run()
            ranking = search.finish()
        had_memory = not (search.short_of_memory or memory.is_scarce())
        ready = audition.from_ranking(ranking, "timed")
    except OutOfMemoryError:
        had_memory, ready = False, None
    if not had_memory:
        memory.release_spare()
        warn_of_memory(problem, "it is not fully tuned, and is not stored")
        return replace(ready or instant(audition), review_after=RETRY_AFTER)
    if ready:
        audition.cache.put(audition.key, ranking)
    return ready or heuristic(audition)
