"""Tuning later: once a problem has recurred enough, and time allows."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ..candidates import estimate, registry
from ..runtime.compiler import compile_aside, compilers, is_compiled
from ..table import Table
from .plan import Plan
from .search.strategy import kernels_to_come
from .selector import Selector
from .timed import timed
from .untimed import instant

T = TypeVar("T")

#: The share of the time since the first adaptive call that tuning may take.
SHARE = 0.08
#: Seconds: the shortest search worth starting, and how long a problem must have run to get one.
SHORTEST_SEARCH = 0.15

_LEAST_CALL = 15e-6  # seconds, on the host
_REVIEWS = 8, 128  # the fewest and the most calls between two looks at a problem


class Pacer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._start: float | None = None
        self._spent = 0.0
        self._running: Table[object, float] = Table(4096)
        self._lock = threading.Lock()

    def note_calls(self, key: object, seconds: float) -> None:
        """Count time, by estimate, that a problem has run for."""
        self._running.put(key, (self._running.get(key) or 0) + seconds)

    def calls_until_review(self, key: object, seconds_a_call: float) -> int:
        missing = SHORTEST_SEARCH - (self._running.get(key) or 0)
        calls = math.ceil(missing / seconds_a_call) if missing > 0 else _REVIEWS[1] // 4
        return max(_REVIEWS[0], min(_REVIEWS[1], calls))

    def grant(self, key: object, budget: float, searched: float = 0) -> float:
        """Seconds that the problem may be searched for now, or 0. Follow it with `settle`.

        A problem that has been `searched` for less than its budget gets a longer search later.
        """
        with self._lock:
            if self._start is None:
                self._start = self._clock()
            allowance = SHARE * (self._clock() - self._start) - self._spent
            seconds = min(budget, allowance, self._running.get(key) or 0)
            if seconds < min(budget, max(SHORTEST_SEARCH, 4 * searched)):
                return 0
            self._spent += seconds
            return seconds

    def settle(self, granted: float, taken: float) -> None:
        with self._lock:
            self._spent += taken - granted


PACER = Pacer()


_compiling: Table[object, list[Future[bytes | str]]] = Table(256)


def kernels_are_ready(selector: Selector) -> bool:
    """Those of its search. They compile in the background, so that no call waits for them."""
    if (started := _compiling.get(selector.key)) is None:
        capability = selector.builder.hardware.capability
        texts = kernels_to_come(selector.problem, selector.builder)
        missing, pool = [each for each in texts if not is_compiled(each, capability)], compilers()
        started = _compiling.put(selector.key, compile_aside(pool, missing, capability))
        pool.shutdown(wait=False)
    return all(each.done() for each in started)


def tune_if_due(
    key: object,
    ran: float,
    budget: float,
    selector: Callable[[], Selector],
    tune: Callable[[float], T],
    searched: float = 0,
) -> T | None:
    """Count seconds that `key` has run for, and give `tune` whatever time that has earned."""
    PACER.note_calls(key, ran)
    if not (seconds := PACER.grant(key, budget, searched)):
        return None
    began = time.monotonic()
    try:
        return tune(round(seconds, 3)) if kernels_are_ready(selector()) else None
    finally:
        PACER.settle(seconds, time.monotonic() - began)


def seconds_a_call(selector: Selector) -> float:
    return max(_LEAST_CALL, estimate.solving(selector.problem, selector.builder))


def adaptive(selector: Selector, calls: int) -> Plan:
    """What is known for now, unless `calls` more have earned a search."""
    key, whole = selector.key, selector.effort(selector.policy.time_budget)
    stored = selector.cache.get(key, selector.effort(0))
    current = stored and not registry.new_kinds(stored.known, key.strict_nan)
    if stored and current and stored.covers(whole):
        return instant(selector)

    def search(seconds: float) -> Plan:
        return timed(selector, selector.effort(seconds))

    each, budget = seconds_a_call(selector), 0 if selector.capturing else whole.seconds
    searched = stored.effort.seconds if stored and current else 0
    plan = tune_if_due(key, calls * each, budget, lambda: selector, search, searched) or instant(
        selector
    )
    return plan if plan.is_stopgap else plan.lasting(PACER.calls_until_review(key, each))
