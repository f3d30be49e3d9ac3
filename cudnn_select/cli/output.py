"""Messages and progress, which go to standard error, and exit statuses."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

from ..errors import ArgumentError
from ..problem import Pass
from ..tuning import progress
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
    progress.display.erase()
    print(message, file=sys.stderr)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def require_writable(path: Path | None) -> None:
    """Refuse now what would otherwise fail after minutes of work."""
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ArgumentError(f"cannot write {path}: it must be a file in a writable folder")


def work_through(jobs: Sequence[Job], work: Callable[[Layer, Pass], T]) -> tuple[list[T], bool]:
    """The results so far, and whether Ctrl-C cut them short."""
    results: list[T] = []
    try:
        for place, (layer, pass_) in enumerate(jobs, 1):
            with progress.display.showing(f"{place} of {len(jobs)}: {layer.name} {pass_}"):
                results.append(work(layer, pass_))
    except KeyboardInterrupt:
        say(f"interrupted after {len(results)} of {len(jobs)}")
        return results, True
    return results, False
