"""Lets a host framework supply the stream and the memory."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import ArgumentTypeError
from ..lowlevel.native import address, stream_address
from .context import current_context
from .cuda import cupy

_on_hosts_stream = contextvars.ContextVar("on the host's stream", default=False)


def is_hosted() -> bool:
    return _on_hosts_stream.get()


class _Borrowed:
    """A stream that someone else owns, in the form that CuPy accepts."""

    def __init__(self, stream: Any) -> None:
        self._owner, self._address = stream, stream_address(stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address


def _adapted(allocator: Callable[[int], Any]) -> Callable[[int], Any]:
    cuda = cupy().cuda

    def allocate(size: int) -> Any:
        owner = allocator(max(size, 1))
        if isinstance(owner, cuda.MemoryPointer):
            return owner
        if owner is None or isinstance(owner, int):
            raise ArgumentTypeError("allocator must return an object that owns the memory")
        at = owner.ptr if hasattr(owner, "ptr") else address(owner, "the allocator's result")
        return cuda.MemoryPointer(cuda.UnownedMemory(at, size, owner, cuda.runtime.getDevice()), 0)

    return allocate


@contextlib.contextmanager
def hosted(*, stream: Any = None, allocator: Callable[[int], Any] | None = None) -> Iterator[None]:
    """Within the block, this thread's convolutions use the host's stream and memory.

    Parameters
    ----------
    stream : int or stream object, optional
        An address, or a CuPy, PyTorch or cuda.core stream.
    allocator : callable, optional
        Takes a number of bytes and returns a GPU array, or an object with a ``ptr``, that owns
        them. We drop it once our work on it is queued, so the host must not reuse the memory out
        of stream order. It raises MemoryError when there is no room.
    """
    cuda = cupy().cuda
    with contextlib.ExitStack() as stack:
        if stream is not None:
            stack.callback(_on_hosts_stream.reset, _on_hosts_stream.set(True))
            ours = isinstance(stream, cuda.Stream)
            stack.enter_context(stream if ours else cuda.Stream.from_external(_Borrowed(stream)))
        if allocator is not None:
            stack.enter_context(cuda.using_allocator(_adapted(allocator)))
        context = current_context()
        context.drop_workspace()
        stack.callback(context.drop_workspace)
        yield
