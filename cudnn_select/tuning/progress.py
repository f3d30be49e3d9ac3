"""Says on standard error what long work is under way."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator

from ..policy import OFF
from ..problem import Problem

VARIABLE = "CUDNN_SELECT_PROGRESS"
_QUIET_FOR, _LOG_EVERY, _PAUSE = 2.0, 10.0, 60.0  # seconds


class Display:
    """A terminal has one line that is rewritten; a log or a notebook gets a line now and then."""

    def __init__(self) -> None:
        self._passes: set[str] = set()
        self._seconds, self._next_line, self._last_seen = 0.0, _QUIET_FOR, 0.0
        self._is_drawn = False

    def erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def showing(self, line: str) -> Iterator[None]:
        """On a terminal, unless longer work is shown already."""
        if self._is_drawn or _is_silenced() or not sys.stderr.isatty():
            yield
            return
        self._is_drawn, width = True, shutil.get_terminal_size().columns - 1
        print(line[:width], end="\r", file=sys.stderr, flush=True)
        try:
            yield
        finally:
            self.erase()

    @contextlib.contextmanager
    def tuning(self, problem: Problem) -> Iterator[None]:
        """For one of a model's many passes. Nothing is shown until they have taken a while."""
        began = time.monotonic()
        if began - self._last_seen > _PAUSE:
            self._passes, self._seconds, self._next_line = set(), 0, _QUIET_FOR
        self._passes.add(str(problem))
        line = (
            f"cudnn_select: tuning pass {len(self._passes)}, after {self._seconds:.0f} s: {problem}"
        )
        is_due = self._seconds >= self._next_line and not _is_silenced()
        if is_due and not sys.stderr.isatty():
            print(line, file=sys.stderr, flush=True)
            self._next_line = self._seconds + _LOG_EVERY
        try:
            with self.showing(line) if is_due else contextlib.nullcontext():
                yield
        finally:
            self._last_seen = time.monotonic()
            self._seconds += self._last_seen - began


def _is_silenced() -> bool:
    return not sys.stderr or os.environ.get(VARIABLE, "on").strip().lower() in OFF


display = Display()
