"""Finds the stored searches of one layer at other batches and sizes, without reading them all.

The index on disk only saves reading each search's key again. It is rebuilt from them if need be.
"""

from __future__ import annotations

import contextlib
import heapq
import json
import math
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ...errors import warn_once
from ...problem import Problem
from .format1 import Key

_INDEX = "layers.index"
_PATIENCE = 0.5  # seconds of reading keys, where they cannot be kept
_PADDING_WEIGHT = 0.01  # "same" padding changes with the size, so it only breaks ties
K = TypeVar("K")
#: Where a size lies among the others of its layer.
Point = tuple[float, ...]


def layer_of(key: Key) -> str:
    """A digest that is the same at every batch and size."""
    return replace(key, problem=key.problem.sizeless).digest


def point_of(p: Problem) -> Point:
    pads = (_PADDING_WEIGHT * side for pair in p.padding for side in pair)
    return *(round(math.log2(max(1, size)), 3) for size in (p.n, *p.size)), *pads


def nearest(here: Point, points: Mapping[K, Point], count: int) -> list[K]:
    alike = (label for label, point in points.items() if len(point) == len(here))
    return heapq.nsmallest(count, alike, key=lambda label: math.dist(points[label], here))


def _line(folder: Path) -> str:
    """A folder's digest, then its layer and place unless it holds nothing to lend."""
    first, *_ = sorted(
        (name for name in os.listdir(folder) if name.endswith(".json")),
        key=lambda name: "brief" in name,
    )
    with (folder / first).open(errors="replace") as file:
        _, _, text = file.read(4096).partition('"key": ')  # without parsing the long ranking
    key = Key.from_json(json.JSONDecoder().raw_decode(text)[0])
    place = (
        "" if "brief" in first else f" {layer_of(key)} {' '.join(map(str, point_of(key.problem)))}"
    )
    return folder.name + place


class Neighbours:
    """Any thread may use this."""

    def __init__(self, parent: Path | None) -> None:
        self._parent, self._lock = parent, threading.Lock()
        self._unparsed: dict[str, list[str]] = {}  # lines of the index, by layer
        self._points: dict[str, dict[str, Point]] = {}  # by layer, then by digest
        self._indexed: set[str] = set()
        self._seen_at: tuple[int, int] | None = None
        self._read_up_to, self._patience = 0, _PATIENCE

    def add(self, key: Key) -> None:
        with self._lock:
            self._points.setdefault(layer_of(key), {})[key.digest] = point_of(key.problem)

    def index(self, digest: str) -> None:
        """For a search that has just been written, so that no other process need read its key."""
        with self._lock, contextlib.suppress(OSError):
            self._add_missing({digest})

    def nearest(self, key: Key, count: int) -> list[str]:
        """The digests of the closest few."""
        layer, here = layer_of(key), point_of(key.problem)
        with self._lock:
            with contextlib.suppress(OSError):
                self._catch_up()
            if layer not in self._points and layer not in self._unparsed:
                return []
            points = self._points.setdefault(layer, {})
            for line in self._unparsed.pop(layer, ()):
                with contextlib.suppress(ValueError):
                    points[line[:32]] = tuple(map(float, line[66:].split()))
            return nearest(here, points, count)

    def _catch_up(self) -> None:
        if self._parent is None:
            return
        status = (choices := self._parent / "choices").stat()
        if (now := (status.st_mtime_ns, status.st_nlink)) != self._seen_at:
            self._seen_at = now
            self._add_missing(set(os.listdir(choices)))

    def _read_on(self, index: Path) -> None:
        with contextlib.suppress(OSError), index.open("rb") as file:
            file.seek(self._read_up_to)
            whole_lines, end, _ = file.read().rpartition(b"\n")
            self._read_up_to += len(whole_lines + end)
            self._take(whole_lines.decode(errors="replace").splitlines())

    def _add_missing(self, digests: set[str]) -> None:
        assert self._parent
        self._read_on(index := self._parent / _INDEX)
        can_keep, lines = os.access(index if index.exists() else self._parent, os.W_OK), []
        for digest in digests - self._indexed:
            if not can_keep and self._patience < 0:
                message = f"the cache in {self._parent} is read-only and lacks a whole {_INDEX}"
                warn_once(f"index {index}", f"{message}, so fewer sizes can borrow from it")
                break
            began = time.monotonic()
            with contextlib.suppress(OSError, ValueError, RecursionError):
                lines.append(_line(self._parent / "choices" / digest))
            self._patience -= time.monotonic() - began
        self._take(lines)
        if lines:
            with index.open("ab", buffering=0) as file:
                file.write("".join(f"{line}\n" for line in lines).encode())

    def _take(self, lines: list[str]) -> None:
        for line in lines:
            self._indexed.add(line[:32])
            self._unparsed.setdefault(line[33:65], []).append(line)

    def clear(self) -> None:
        with self._lock:
            self._unparsed, self._points, self._indexed, self._seen_at = {}, {}, set(), None
            self._read_up_to = 0
            if self._parent:
                (self._parent / _INDEX).unlink(missing_ok=True)
