"""Says on standard error that a model is still being tuned, once that has taken a while."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator

from ...policy import OFF
from ...problem import crossed
from .task import Task

VARIABLE = "CUDNN_SELECT_PROGRESS"

_QUIET_FOR, _LOG_EVERY, _PAUSE = 2.0, 10.0, 60.0  # seconds


class _Progress:
    """A terminal has one line that is rewritten; a log or a notebook gets a line now and then."""

    def __init__(self) -> None:
        self._tasks: set[Task] = set()
        self._seconds, self._next_line, self._last_seen = 0.0, _QUIET_FOR, 0.0

    @contextlib.contextmanager
    def __call__(self, task: Task) -> Iterator[None]:
        began = time.monotonic()
        if began - self._last_seen > _PAUSE:
            self._tasks, self._seconds, self._next_line = set(), 0, _QUIET_FOR
        self._tasks.add(task)
        erase = self._show(task)
        try:
            yield
        finally:
            self._last_seen = time.monotonic()
            self._seconds += self._last_seen - began
            if erase:
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _show(self, task: Task) -> bool:
        silenced = os.environ.get(VARIABLE, "on").strip().lower() in OFF
        if self._seconds < self._next_line or silenced or not sys.stderr:
            return False
        x, w = map(crossed, task.spec[:2])
        line = f"cudnn_select: tuning pass {len(self._tasks)}, after {self._seconds:.0f} s: "
        line += f"{task.pass_} of x {x}, w {w}"
        if terminal := sys.stderr.isatty():
            print(
                line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True
            )
        else:
            print(line, file=sys.stderr, flush=True)
            self._next_line = self._seconds + _LOG_EVERY
        return terminal


tuning = _Progress()
