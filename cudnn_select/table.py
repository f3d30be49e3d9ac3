"""A mapping that forgets what has not been used lately."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Table(dict[K, V]):
    """At most `capacity` items, for any number of threads. Use `get` and `put`.

    Items that are in use lie in the dict itself, so finding one costs no more than in any other.
    Now and then they are all set aside, and the oldest of those that nobody has asked for goes.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.RLock()
        self._aside: OrderedDict[K, V] = OrderedDict()

    get: Callable[..., V | None] = dict.__getitem__  # type: ignore[assignment]

    def __missing__(self, key: K) -> V | None:
        with self._lock:
            if key in self._aside:
                self[key] = self._aside.pop(key)
            return super().get(key)

    def put(self, key: K, value: V) -> V:
        with self._lock:
            if len(self) > self._capacity // 2:
                self._aside.update(self.items())
                super().clear()
            self._aside.pop(key, None)
            self[key] = value
            if len(self) + len(self._aside) > self._capacity:
                self._aside.popitem(last=False)
        return value

    def clear(self) -> None:
        with self._lock:
            super().clear()
            self._aside.clear()

    def held(self) -> list[V]:
        with self._lock:
            return [*self._aside.values(), *self.values()]
