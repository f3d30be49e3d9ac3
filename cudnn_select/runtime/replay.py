"""CUDA graphs of launches whose addresses recur, as those from a memory pool do."""

from __future__ import annotations

import math
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ..lowlevel.driver import relaxed_capture
from ..lowlevel.native import Native
from ..policy import OFF
from . import capture, threads
from .context import Context
from .cuda import cupy

VARIABLE = "CUDNN_SELECT_REPLAY"
#: In the whole process.
MOST_GRAPHS = 512

_SIGHTINGS = 8  # capturing costs about as much as this many launches
_REMEMBERED = 256  # sets of addresses

#: Each is a `KernelNode` that will be changed, and whatever should be kept beside it.
Nodes = list[tuple[Any, ...]] | None

_recorded: deque[tuple[weakref.ref[Replays], object]] = deque()


class _Graph(Native):
    """Given `nodes`, it takes over their captured `graph`, since changing them needs that."""

    __slots__ = ("address", "launch", "nodes")

    def __init__(self, graph: int, nodes: Nodes) -> None:
        runtime = cupy().cuda.runtime
        self.address, self.launch = runtime.graphInstantiate(graph), runtime.graphLaunch
        self.nodes = [(node, node.updater(self.address), *rest) for node, *rest in nodes or ()]
        super().__init__((self.address, graph if nodes else 0), _destroy)


def _destroy(pair: tuple[int, int]) -> None:
    with relaxed_capture():  # or it would spoil a capture that is under way
        cupy().cuda.runtime.graphExecDestroy(pair[0])
        if pair[1]:
            cupy().cuda.runtime.graphDestroy(pair[1])


def may_capture() -> bool:
    return os.environ.get(VARIABLE, "on").strip().lower() not in OFF and threads.is_alone()


class Replays:
    """The graphs of one executable, by their addresses."""

    def __init__(self, sightings: int | None = None) -> None:
        self.graphs: dict[object, _Graph] = {}
        self._seen: dict[object, int] = {}
        self._dropped: deque[object] = deque(maxlen=16)
        self._due: float = sightings or _SIGHTINGS

    def is_due(self, at: object) -> bool:
        seen = self._seen
        count = seen[at] = seen.get(at, 0) + 1
        if len(seen) > _REMEMBERED:
            seen.clear()
        return count >= self._due

    def record(self, at: Any, launch: Callable[[int, Any], Nodes], context: Context) -> None:
        """Capture `launch` on a stream of our own. Whatever goes wrong leaves the plain loop."""
        self._seen.pop(at, None)
        if at in self._dropped:  # so that too many recurring addresses do not keep us capturing
            self._dropped.clear()
            self._due *= 2
        if not may_capture():
            self._due = min(2 * self._due, 32 * _SIGHTINGS)
            return
        runtime, graph = cupy().cuda.runtime, 0
        try:
            with relaxed_capture(), capture.LOCK:
                stream = context.private_stream.ptr
                runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
                try:
                    nodes = launch(stream, at)
                finally:
                    graph = runtime.streamEndCapture(stream)
                self.graphs[at], graph = _Graph(graph, nodes), 0 if nodes else graph
        except (RuntimeError, MemoryError):
            self._due = math.inf
            return
        finally:
            if graph:
                runtime.graphDestroy(graph)
        _recorded.append((weakref.ref(self), at))
        if len(_recorded) > MOST_GRAPHS:
            oldest, its = _recorded.popleft()
            if owner := oldest():
                owner.graphs.pop(its, None)
                owner._dropped.append(its)
