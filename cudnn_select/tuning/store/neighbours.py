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
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ...problem import Problem
from .format1 import Key

_INDEX = "layers.index"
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

    def add(self, key: Key) -> None:
        with self._lock:
            self._points.setdefault(layer_of(key), {})[key.digest] = point_of(key.problem)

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
        choices, index = self._parent / "choices", self._parent / _INDEX
        status = choices.stat()
        if (now := (status.st_mtime_ns, status.st_nlink)) == self._seen_at:
            return
        if self._seen_at is None:
            with contextlib.suppress(OSError):
                self._take(index.read_text(errors="replace").split("\n")[:-1])
        self._seen_at, lines = now, []
        for digest in set(os.listdir(choices)) - self._indexed:
            with contextlib.suppress(OSError, ValueError, RecursionError):
                lines.append(_line(choices / digest))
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
            if self._parent:
                (self._parent / _INDEX).unlink(missing_ok=True)
