"""Shows on a terminal that a long search is under way."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...problem import Problem
from ..ranking import Effort

if TYPE_CHECKING:
    from rich.console import Console


@functools.cache
def error_console() -> Console:
    """The one console on standard error, so that progress displays nest."""
    from rich.console import Console

    return Console(stderr=True, highlight=False, markup=False, emoji=False)


@contextlib.contextmanager
def searching(problem: Problem, effort: Effort) -> Iterator[None]:
    if not effort.exhaustive or not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=error_console(), transient=True, refresh_per_second=2) as shown:
        shown.add_task(f"of at most {effort.seconds:g} s: searching the {problem}")
        yield
