"""Messages and progress, which go to standard error, and exit statuses."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..errors import ArgumentError
from ..problem import Pass
from ..tuning.search.progress import error_console
from ..workloads.layer import Layer

T = TypeVar("T")
Job = tuple[Layer, Pass]


class Status(IntEnum):
    DONE = 0
    FAILED = 1  # a layer could not run, or gave a wrong result
    BAD_INPUT = 2
    UNUSABLE = 3  # no GPU, or a broken installation
    INTERRUPTED = 130


def say(message: str) -> None:
    error_console().print(message, soft_wrap=True)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def require_writable(path: Path | None) -> None:
    """Refuse now what would otherwise fail after minutes of work."""
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ArgumentError(f"cannot write {path}: it must be a file in a writable folder")


def work_through(jobs: Sequence[Job], work: Callable[[Layer, Pass], T]) -> tuple[list[T], bool]:
    """The results so far, and whether Ctrl-C cut them short."""
    results: list[T] = []
    label = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label
    console = error_console()
    try:
        # The display redraws only between jobs, so that it takes no time from a measurement.
        with Progress(
            *columns,
            console=console,
            transient=True,
            auto_refresh=False,
            disable=not console.is_terminal,
        ) as progress:
            task = progress.add_task("", total=len(jobs))
            for layer, pass_ in jobs:
                description = f"{layer.name} {pass_}"
                progress.update(task, completed=len(results), description=description, refresh=True)
                results.append(work(layer, pass_))
    except KeyboardInterrupt:
        say(f"interrupted after {len(results)} of {len(jobs)}")
        return results, True
    return results, False
