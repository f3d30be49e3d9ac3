"""Keeps what a captured CUDA graph uses alive for as long as the graph."""

from __future__ import annotations

import threading

from ..lowlevel.driver import GraphWatch, capture_of
from .cuda import cupy
from .memory import Block, allocate


class Capture:
    """The plans and memory of one captured graph."""

    def __init__(self, watch: GraphWatch) -> None:
        self.watch = watch
        self.kept: list[object] = []
        self._workspaces: dict[tuple[int, int], tuple[int, Block]] = {}

    def workspace(self, size: int, stream: int) -> Block:
        """Memory that only this graph uses. Calls that follow one another in it share it."""
        lane = stream, threading.get_ident()
        held, block = self._workspaces.get(lane, (0, None))
        if held < size:
            block = allocate(size, "workspace")
            self._workspaces[lane] = size, block
            self.kept.append(block)
        return block


_captures: dict[int, Capture] = {}
_lock = threading.Lock()


def is_capturing(stream: int) -> bool:
    # The legacy default stream cannot be captured, and asking about it can spoil a capture.
    return stream > 1 and bool(cupy().cuda.runtime.streamIsCapturing(stream))


def current_capture(stream: int) -> Capture:
    number, graph = capture_of(stream)
    with _lock:
        if number not in _captures:
            _captures[number] = Capture(GraphWatch(graph))
        return _captures[number]


def release_finished() -> None:
    """Let go of what belonged to graphs that have been destroyed."""
    with _lock:
        for number in [number for number, c in _captures.items() if c.watch.finished()]:
            del _captures[number]
