"""Whether another Python thread might synchronize the device, which fails during any capture."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from . import capture

# Modules whose own threads never do.
_BYSTANDERS = (
    "multiprocessing.queues",
    "torch._inductor.compile_worker.",
    "torch.utils.data._utils.pin_memory",
    "tqdm._monitor",
)
#: Each lists more such threads: a pool's workers, whose frames do not say whose they are.
POOLS: list[Callable[[], Iterable[threading.Thread]]] = []
#: Each tells from a thread's innermost frame that it waits for the work that this thread is doing.
WAITS_FOR_US: list[Callable[[FrameType], bool]] = []


def _is_bystander(frame: FrameType) -> bool:
    modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
    started_in = next((name for name in reversed(modules) if name != "threading"), "")
    return str(started_in).startswith(_BYSTANDERS)


def is_alone() -> bool:
    frames, ours = sys._current_frames(), {threading.get_ident(), *capture.own_threads()}
    ours.update(worker.ident for workers in POOLS for worker in workers())
    for each in ours:  # this frame must not hold itself, and so its callers' arrays
        frames.pop(each, None)  # type: ignore[arg-type]
    others = [frame for frame in frames.values() if not _is_bystander(frame)]
    return not others or (len(others) == 1 and any(waits(others[0]) for waits in WAITS_FOR_US))
