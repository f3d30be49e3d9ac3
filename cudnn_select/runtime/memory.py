"""Device memory, from CuPy's current allocator."""

from __future__ import annotations

import functools
from typing import Any

from ..errors import OutOfMemoryError
from ..text import format_size
from .cuda import cupy

#: A ``cupy.cuda.MemoryPointer``; the memory is given back when it is dropped.
Block = Any

WORKSPACE_ALIGNMENT = 256
_HEADROOM = 2**26


def release_spare() -> None:
    """Give the pool's unused blocks back to the driver."""
    cupy().get_default_memory_pool().free_all_blocks()
    _own_pool().free_all_blocks()


def allocate(size: int, purpose: str) -> Block:
    cuda = cupy().cuda
    for last_try in (False, True):
        try:
            block = cuda.alloc(size)
            break
        except (MemoryError, cuda.runtime.CUDARuntimeError) as error:
            if not isinstance(error, MemoryError) and "MemoryAllocation" not in str(error):
                raise
            if last_try:
                raise OutOfMemoryError(
                    f"the GPU has no room for {format_size(size)} of {purpose}"
                ) from None
            release_spare()
    if block.ptr % WORKSPACE_ALIGNMENT:  # only a host framework's allocator can do this
        block = cuda.alloc(size + WORKSPACE_ALIGNMENT)
        block += -block.ptr % WORKSPACE_ALIGNMENT
    return block


@functools.cache
def _own_pool() -> Any:
    return cupy().cuda.MemoryPool()


def allocate_to_keep(size: int, purpose: str) -> Block:
    """A small block that will be held for long.

    CuPy's pool would cut it from a large free one, which it could then never give back.
    """
    cuda = cupy().cuda
    if not isinstance(getattr(cuda.get_allocator(), "__self__", None), cuda.MemoryPool):
        return allocate(size, purpose)
    with cuda.using_allocator(_own_pool().malloc):
        return allocate(1 << (size - 1).bit_length(), purpose)


def has_room(size: int) -> bool:
    """Only trying shows it, since a pool or a host framework may have a limit of its own."""
    try:
        allocate(size, "workspace")
    except OutOfMemoryError:
        return False
    release_spare()
    return True


def free_and_total() -> tuple[int, int]:
    """The device's memory in bytes, as the driver sees it."""
    free, total = cupy().cuda.runtime.memGetInfo()
    return int(free), int(total)


def is_scarce() -> bool:
    """Whether so little is free that loading a kernel may fail."""
    return free_and_total()[0] < _HEADROOM
