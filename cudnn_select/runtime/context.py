"""The native state that one thread keeps for one device."""

from __future__ import annotations

import os
import threading
from functools import cached_property
from typing import Any

from ..errors import InstallationError
from ..lowlevel import Handle, version
from ..lowlevel.cublas import BlasHandle
from ..lowlevel.driver import relaxed_capture
from ..lowlevel.installation import dropped_gpu
from . import once
from .cuda import cupy
from .hardware import hardware_of
from .memory import Block, allocate

# Most plans want a few hundred bytes. Keeping that block spares each call a trip to the pool.
_KEPT_WORKSPACE = 2**20


class Context:
    """Handles, and the stream that work goes to. Launches take it as their first argument."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.hardware = hardware_of(device)
        if reason := dropped_gpu(self.hardware.name, self.hardware.capability, version()):
            raise InstallationError(reason)
        self.handle = Handle()
        self.handle_pointer = self.handle.pointer
        self.stream = 0
        self._kept: tuple[Any, int, Block] = (None, 0, None)

    @cached_property
    def blas(self) -> BlasHandle:
        with once.setting_up(), relaxed_capture():
            return BlasHandle()

    def use_stream(self, stream: int) -> None:
        if stream != self.stream:
            self.handle.stream = stream
            self.stream = stream

    def workspace(self, size: int, stream: Any) -> Block:
        """Workspace for one call on `stream`, which is CuPy's current stream.

        The pool reuses a block only on the stream that it was taken on, so all layers share
        workspace and no two streams do.
        """
        owner, kept_size, block = self._kept
        if owner is stream and size <= kept_size:
            return block
        block = allocate(size, "workspace")
        if size <= _KEPT_WORKSPACE:
            self._kept = stream, size, block
        return block

    def drop_workspace(self) -> None:
        self._kept = None, 0, None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.contexts: dict[int, Context] = {}


_thread = _PerThread()
os.register_at_fork(after_in_child=lambda: _thread.contexts.clear())


def current_context() -> Context:
    """This thread's context on the current device, set to CuPy's current stream."""
    cuda = cupy().cuda
    device = cuda.runtime.getDevice()
    if device not in _thread.contexts:
        cuda.runtime.setDevice(device)  # binds CUDA to a new thread, which driver calls need
        with once.setting_up(), relaxed_capture():
            _thread.contexts[device] = Context(device)
    context = _thread.contexts[device]
    context.use_stream(cuda.get_current_stream().ptr)
    return context
