"""Keeps what a captured CUDA graph uses alive for as long as the graph."""

from __future__ import annotations

import threading
import time
from typing import Literal

from ..lowlevel.driver import GraphWatch, capture_of, relaxed_capture
from .cuda import cupy
from .memory import Block, allocate

#: Any use of the default stream spoils the capture of a blocking stream.
CaptureKind = Literal["blocking", "non-blocking"]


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
_watcher: threading.Thread | None = None
_WATCH_EVERY = 0.05  # seconds
#: Held while anything is freed here, and during a capture of our own, which freeing would spoil.
LOCK = threading.RLock()


def is_capturing(stream: int) -> bool:
    # The legacy default stream cannot be captured, and asking about it can raise.
    return stream > 1 and bool(cupy().cuda.runtime.streamIsCapturing(stream))


def capture_kind(stream: int) -> CaptureKind | None:
    if not is_capturing(stream):
        return None
    runtime = cupy().cuda.runtime
    try:  # a captured stream cannot be asked for its flags
        runtime.streamIsCapturing(runtime.streamLegacy)
    except runtime.CUDARuntimeError:
        return "blocking"
    return "non-blocking"


def current_capture(stream: int) -> Capture:
    global _watcher
    number, graph = capture_of(stream)
    with LOCK:
        if number not in _captures:
            _captures[number] = Capture(GraphWatch(graph))
        if _watcher is None:
            _watcher = threading.Thread(target=_watch, name="cudnn_select graphs", daemon=True)
            _watcher.start()
        return _captures[number]


def keep_if_capturing(held: object) -> None:
    """For what the current stream is about to read, and no caller owns."""
    if is_capturing(stream := cupy().cuda.get_current_stream().ptr):
        current_capture(stream).kept.append(held)


def own_threads() -> set[int | None]:
    watcher = _watcher
    return {watcher.ident} if watcher else set()


def release_finished() -> None:
    """Let go of what belonged to graphs that have been destroyed."""
    with LOCK:
        if finished := [number for number, each in _captures.items() if each.watch.finished()]:
            with relaxed_capture():
                for number in finished:
                    del _captures[number]


def _watch() -> None:
    """Runs while there are graphs. The driver's callback may not run Python, so this looks."""
    global _watcher
    while True:
        time.sleep(_WATCH_EVERY)
        with LOCK:
            release_finished()
            if not _captures:
                _watcher = None
                return
