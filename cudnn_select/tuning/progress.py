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
        self._is_drawn, self._total = False, 0

    def expect(self, passes: int) -> None:
        """At most so many more are to be tuned."""
        self._start_afresh_after_a_pause()
        self._total = len(self._passes) + passes

    def _start_afresh_after_a_pause(self) -> None:
        if time.monotonic() - self._last_seen > _PAUSE:
            self._passes, self._seconds, self._next_line, self._total = set(), 0, _QUIET_FOR, 0
        self._last_seen = time.monotonic()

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
        self._start_afresh_after_a_pause()
        self._passes.add(str(problem))
        count = len(self._passes)
        place = f"{count} of at most {self._total}" if count <= self._total else count
        line = f"cudnn_select: tuning pass {place}, after {self._seconds:.0f} s: {problem}"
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
