"""The CUDA driver's calls about graph capture."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import CudnnError
from .library import ffi

#: The constants that we use, under their C names.
CONSTANTS = {
    "CU_STREAM_CAPTURE_MODE_RELAXED": 2,
    "CU_USER_OBJECT_NO_DESTRUCTOR_SYNC": 1,
    "CU_GRAPH_USER_OBJECT_MOVE": 1,
}


@functools.cache
def _driver() -> Any:
    return ffi.dlopen("libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise _error(function, status)


def _error(function: str, status: int) -> CudnnError:
    name = ffi.new("char **")
    unknown = _driver().cuGetErrorName(status, name)
    return CudnnError(function, f"error {status}" if unknown else ffi.string(name[0]).decode())


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate and load modules while a stream is being captured."""
    mode = ffi.new("int *", CONSTANTS["CU_STREAM_CAPTURE_MODE_RELAXED"])
    call("cuThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)


def capture_of(stream: int) -> tuple[int, Any]:
    """The id of the capture that `stream` is in, and its graph."""
    status, number, graph = ffi.new("int *"), ffi.new("uint64_t *"), ffi.new("CUgraph *")
    # Later forms of this call need a newer driver than cuDNN does.
    handle = ffi.cast("CUstream", stream)
    call("cuStreamGetCaptureInfo_v2", handle, status, number, graph, ffi.NULL, ffi.NULL)
    return int(number[0]), graph[0]


class KernelNode:
    """The kernel that `stream` has just captured. It takes two arguments, the first of `size`."""

    def __init__(self, stream: int, size: int) -> None:
        status, count, nodes = ffi.new("int *"), ffi.new("size_t *"), ffi.new("CUgraphNode **")
        handle = ffi.cast("CUstream", stream)
        call("cuStreamGetCaptureInfo_v2", handle, status, ffi.NULL, ffi.NULL, nodes, count)
        if count[0] != 1:
            raise CudnnError("cuStreamGetCaptureInfo_v2", f"{count[0]} nodes were captured last")
        self._node, self._launch = nodes[0][0], ffi.new("CUDA_KERNEL_NODE_PARAMS_v2 *")
        call("cuGraphKernelNodeGetParams_v2", self._node, self._launch)
        first, second = self._launch.kernelParams[0:2]
        #: A copy of the first argument.
        self.argument = bytearray(ffi.buffer(first, size))
        self._table = ffi.new("void *[]", [ffi.from_buffer(self.argument), second])
        self._launch.kernelParams = self._table

    def updater(self, executable: int) -> Callable[[], None]:
        """What gives `argument` to that graph's later launches. Keep this node and its graph."""
        function = "cuGraphExecKernelNodeSetParams_v2"
        change, handle = getattr(_driver(), function), ffi.cast("CUgraphExec", executable)
        node, launch = self._node, self._launch

        def update() -> None:
            if status := change(handle, node, launch):
                raise _error(function, status)

        return update


class GraphWatch:
    """Tells when a graph, and every executable made from it, is gone. Keep it until then."""

    def __init__(self, graph: Any) -> None:
        # The driver calls back on a thread of its own, perhaps after Python has shut down. So the
        # callback is plain C: sem_post, on memory that Python's shutdown does not free.
        self._libc = ctypes.CDLL(None)
        self._libc.calloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(self._libc.calloc(1, 64))
        self._libc.sem_init(self._semaphore, 0, 0)
        post = ffi.cast("CUhostFn", ctypes.cast(self._libc.sem_post, ctypes.c_void_p).value)
        token, data = ffi.new("CUuserObject *"), ffi.cast("void *", self._semaphore.value)
        flags = CONSTANTS["CU_USER_OBJECT_NO_DESTRUCTOR_SYNC"]
        call("cuUserObjectCreate", token, data, post, 1, flags)
        call("cuGraphRetainUserObject", graph, token[0], 1, CONSTANTS["CU_GRAPH_USER_OBJECT_MOVE"])

    def finished(self) -> bool:
        """True once; the watch must not be asked again after that."""
        if self._libc.sem_trywait(self._semaphore):
            return False
        self._libc.free(self._semaphore)
        return True
