"""A clock that stops for work done only once: loading libraries and compiling kernels."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator


class _Spent(threading.local):
    seconds = 0.0


_spent = _Spent()


def clock() -> float:
    """Seconds, not counting those that this thread spent inside `setting_up`."""
    return time.perf_counter() - _spent.seconds


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    start = clock()
    try:
        yield
    finally:
        _spent.seconds += clock() - start
