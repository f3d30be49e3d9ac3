"""Whether timings that are taken now could mislead a later process."""

from __future__ import annotations

import os
import time

import numpy as np

from ...errors import warn_once
from ...policy import OFF
from ...program.executable import launch_kernel
from ...program.kernels import KernelCall, Source, Wide
from ...runtime import memory, streams
from ...runtime.cuda import BLOCKING, launches_block

VARIABLE = "CUDNN_SELECT_SHARED_GPU"

_SOURCE = Source.beside(__file__, "spin.cu", "float32")
_WATCH = 3e-3  # seconds: longer than the turn that each process gets
_TOLERATED = 0.25  # of that, as a desktop takes
_STILL_VALID = 0.01  # seconds

_last_clear = 0.0


def lost_seconds() -> float:
    """For how long other processes held the GPU during a short watch."""
    block, lost = memory.allocate(8, "a timer"), np.zeros(1, np.int64)
    call = KernelCall(_SOURCE, "watch", (1,), (Wide(_WATCH * 1e9),), threads=1)
    launch_kernel(call, out=block.ptr)
    streams.download(block.ptr, lost)
    return float(lost[0]) / 1e9


def is_disturbed(*, scattered: bool = False) -> bool:
    """Ask before and after timing. `scattered` says that repeated timings lay far apart."""
    global _last_clear
    if launches_block():
        warn_once("blocking", f"{BLOCKING} distorts timings, so they are not stored")
        return True
    if os.environ.get(VARIABLE, "").strip().lower() not in OFF:
        return False
    if time.monotonic() - _last_clear < _STILL_VALID or lost_seconds() < _TOLERATED * _WATCH:
        _last_clear = time.monotonic()
        return scattered
    warn_once(
        "shared",
        "another process is using the GPU, so timings are not stored; "
        f"set {VARIABLE}=on to store them anyway",
    )
    return True
