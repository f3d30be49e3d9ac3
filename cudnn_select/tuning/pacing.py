"""When "adaptive" may stop to tune: once a problem has recurred enough, and time allows."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from ..bounded import Bounded

#: The share of the time since the first adaptive call that tuning may take.
SHARE = 0.08
#: Seconds: the shortest search worth starting, and how long a problem must have run to get one.
SHORTEST_SEARCH = 0.15

_REVIEWS = 8, 128  # the fewest and the most calls between two looks at a problem


class Pacer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._start: float | None = None
        self._spent = 0.0
        self._running: Bounded[object, float] = Bounded(4096)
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
