"""The native state that a thread holds. When the thread ends, the next new one takes it over.

Freeing it instead would cost each new thread a cuDNN handle, and would spoil any capture that
another thread has under way.
"""

from __future__ import annotations

import os
import threading
import weakref
from functools import cached_property
from typing import Any

from ..errors import InstallationError
from ..lowlevel import Handle, version
from ..lowlevel.cublas import BlasHandle
from ..lowlevel.driver import relaxed_capture
from ..lowlevel.installation import dropped_gpu
from ..table import Table
from . import once
from .cuda import cupy
from .hardware import hardware_of
from .memory import Block, allocate, allocate_to_keep

# Most plans want a few hundred bytes. Keeping that block spares each call a trip to the pool.
_KEPT_WORKSPACE = 2**20
#: That one thread keeps. A plan of cuDNN's holds about 200 KiB of host memory.
MOST_SHORTCUTS = 1024


class Context:
    """The handles for one device, and the stream that they are set to."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.hardware = hardware_of(device)
        if reason := dropped_gpu(self.hardware.name, self.hardware.capability, version()):
            raise InstallationError(reason)
        self.handle = Handle()
        self.stream = 0
        #: Layers share their executables, for as long as one of them holds it.
        self.executables: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._kept: tuple[Any, int, Block] = (None, 0, None)

    @cached_property
    def blas(self) -> BlasHandle:
        with once.setting_up(), relaxed_capture():
            return BlasHandle()

    @cached_property
    def private_stream(self) -> Any:
        """A stream that waits for no other, and that no caller captures."""
        return cupy().cuda.Stream(non_blocking=True)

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
        if size > _KEPT_WORKSPACE:
            return allocate(size, "workspace")
        self._kept = stream, size, allocate_to_keep(size, "workspace")
        return self._kept[2]

    def drop_workspace(self) -> None:
        self._kept = None, 0, None


class ThreadState:
    """A context for each device, the shortcuts of calls, and the parts of CuPy that they need."""

    def __init__(self) -> None:
        cp = cupy()
        self.contexts: dict[int, Context] = {}
        self.shortcuts: Table[object, Any] = Table(MOST_SHORTCUTS)
        self.tools = (
            cp.ndarray,
            cp.cuda.get_current_stream,
            cp.cuda.alloc,
            cp.cuda.runtime.getDevice,
        )


class _Lease:
    """Lives in a thread's local storage, and so ends with the thread."""

    def __init__(self) -> None:
        try:
            self.state = _idle.pop()
        except IndexError:
            _all.append(state := ThreadState())
            self.state = state
        self.devices: set[int] = set()
        self._give_back = _idle.append
        for context in self.state.contexts.values():
            context.drop_workspace()  # each thread has a default stream of its own

    def __del__(self) -> None:
        self._give_back(self.state)


class _ThisThread(threading.local):
    lease: _Lease | None = None
    state: ThreadState | None = None


_idle: list[ThreadState] = []
_all: list[ThreadState] = []  # or a lease that ends in a cycle would have its handles finalized
this_thread = _ThisThread()


def forget_all() -> None:
    """Start afresh, as a forked child must."""
    vars(this_thread).clear()
    _idle.clear()
    _all.clear()


os.register_at_fork(after_in_child=forget_all)


def current_context() -> Context:
    """This thread's context on the current device, set to CuPy's current stream."""
    cuda = cupy().cuda
    device, lease = cuda.runtime.getDevice(), this_thread.lease or _Lease()
    contexts = lease.state.contexts
    if device not in lease.devices:
        cuda.runtime.setDevice(device)  # binds CUDA to a new thread, which driver calls need
        if device not in contexts:
            with once.setting_up(), relaxed_capture():
                contexts[device] = Context(device)
        lease.devices.add(device)
        this_thread.lease, this_thread.state = lease, lease.state
    context = contexts[device]
    context.use_stream(cuda.get_current_stream().ptr)
    return context
