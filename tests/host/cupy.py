"""The part of CuPy that the package uses, on host memory. Work runs at once, unless captured."""

import contextlib
import ctypes
import itertools
import threading
import weakref
from types import SimpleNamespace

import numpy as np

from cudnn_select.lowlevel import DeviceProfile
from cudnn_select.runtime.arrays import numpy_dtype

GUARD = 1024

launched = []  # the names of kernels and plans, and "graph" for a graph's launch
overruns = []
state = SimpleNamespace()
_non_blocking = set()
_thread = threading.local()
_numbers = itertools.count(3)
_one_at_a_time = threading.RLock()


def reset():
    launched.clear()
    overruns.clear()
    vars(state).update(captures={}, graphs={}, used=0, limit=2**34, timed=None)


def submit(stream, work, name=None, seconds=0):
    if state.timed is not None:
        state.timed.append((name, seconds))
    elif stream in state.captures:
        state.captures[stream].work.append(work)
    else:
        launched.extend([name] if name else [])
        with _one_at_a_time:
            work()


@contextlib.contextmanager
def only_timed():
    state.timed = []
    try:
        yield state.timed
    finally:
        state.timed = None


class Memory:
    """Bytes that start as NaN, between guards that are NaN too."""

    def __init__(self, size):
        if state.used + size > state.limit:
            raise MemoryError
        self.size, self.raw = size, np.full(size + 2 * GUARD + 256, 0xFF, np.uint8)
        self.start = GUARD + -self.raw.ctypes.data % 256
        self.ptr, self.device_id = self.raw.ctypes.data + self.start, 0
        state.used += size
        weakref.finalize(self, _free, self.raw, self.start, size)


def _free(raw, start, size):
    state.used -= size
    if (raw[:start] != 0xFF).any() or (raw[start + size :] != 0xFF).any():
        overruns.append(size)


def view(at, shape, dtype, steps=None, owner=None):
    dtype = numpy_dtype(str(dtype))
    strides = steps and tuple(step * dtype.itemsize for step in steps)
    described = {"data": (at, False), "shape": tuple(shape), "strides": strides, "version": 3}
    described["typestr"] = f"|V{dtype.itemsize}"
    return np.asarray(SimpleNamespace(__array_interface__=described, owner=owner)).view(dtype)


class ndarray(np.ndarray):
    __module__ = "cupy"

    def __new__(cls, shape, dtype, memory, strides=None):
        steps = strides and [stride // np.dtype(dtype).itemsize for stride in strides]
        return view(memory.ptr, shape, np.dtype(dtype), steps, memory).view(cls)

    @property
    def data(self):
        base = self
        while isinstance(base, np.ndarray):
            base = base.base
        return SimpleNamespace(ptr=self.ctypes.data, device_id=0, mem=getattr(base, "owner", None))

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__

    def get(self):
        return np.array(self)


def asarray(values):
    values = np.asarray(values)
    array = ndarray(values.shape, values.dtype, Memory(values.nbytes))
    array[...] = values
    return array


def __getattr__(name):
    function = getattr(np, name)
    if name.startswith(("zeros", "ones", "empty", "full", "arange", "repeat", "concatenate")):
        return lambda *arguments, **options: asarray(function(*arguments, **options))
    if name in ("moveaxis", "broadcast_to"):
        return lambda array, *rest: function(array, *rest).view(ndarray)
    raise AttributeError(name)


class Graph:
    def __init__(self):
        self.work, self.number = [], next(_numbers)

    def launch(self):
        submit(get_current_stream().ptr, lambda: [each() for each in self.work], "graph")


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        self.ptr = next(_numbers) if ptr is None else ptr
        if non_blocking:
            _non_blocking.add(self.ptr)

    def __enter__(self):
        self.outer, _thread.stream = get_current_stream(), self
        return self

    def __exit__(self, *_):
        _thread.stream = self.outer

    def synchronize(self):
        assert self.ptr not in state.captures, "waited for a stream that is being captured"

    def begin_capture(self, mode=None):
        state.captures[self.ptr] = Graph()

    def end_capture(self):
        return state.captures.pop(self.ptr)


_default_stream = Stream(ptr=0)


def get_current_stream(device=0):
    return getattr(_thread, "stream", _default_stream)


def capture_of(stream):
    return state.captures[stream].number, weakref.ref(state.captures[stream])


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


def _is_capturing(stream):
    if stream == 1 and not _non_blocking.issuperset(state.captures):
        raise cuda.runtime.CUDARuntimeError("cudaErrorStreamCaptureImplicit")
    return stream in state.captures


def _end_capture(stream):
    graph = state.captures.pop(stream)
    state.graphs[graph.number] = graph
    return graph.number


def _instantiate(graph):
    state.graphs[number := next(_numbers)] = state.graphs[graph]
    return number


def _launch_graph(graph, stream):
    assert stream not in state.captures, "launched a graph into a capture"
    submit(stream, lambda: [each() for each in state.graphs[graph].work], "graph")


_functions, _shared_limits = [], {}


def _function(module, name):
    library = ctypes.CDLL(_functions[module].decode())
    _functions.append((name, library[f"run_{name}"], library[f"first_size_{name}"]()))
    return len(_functions) - 1


kernel_seconds = {}  # by name, of those that are not as quick as a copy


def _launch_kernel(function, x, y, z, threads, _, __, shared, stream, table, ___):
    name, run, first_size = _functions[function]
    assert shared <= _shared_limits.get(function, 48 * 1024)
    pointers = (ctypes.c_void_p * 2).from_address(table)
    fields = ctypes.c_void_p(pointers[1])
    sizes = (ctypes.c_int * 5)(x, y, z, threads, shared)

    def work():
        assert not run(work.operands, fields, sizes), "wrote past its shared memory"

    work.operands = ctypes.string_at(pointers[0], first_size)
    _thread.kernel = work
    submit(stream, work, name, kernel_seconds.get(name, 2e-6))


class KernelNode:
    def __init__(self, stream, size):
        self._work, self.argument = _thread.kernel, bytearray(_thread.kernel.operands[:size])

    def updater(self, executable):
        return lambda: setattr(self._work, "operands", bytes(self.argument))


_PROFILE = DeviceProfile.bundled().properties
cuda = SimpleNamespace(
    alloc=Memory,
    get_allocator=lambda: Memory,
    MemoryPool=type("MemoryPool", (), {"free_all_blocks": lambda _: None}),
    Stream=Stream,
    Device=lambda _=0: type("Device", (contextlib.nullcontext,), {"compute_capability": "90"})(),
    get_current_stream=get_current_stream,
    driver=SimpleNamespace(
        CUDADriverError=type("CUDADriverError", (RuntimeError,), {}),
        moduleLoadData=lambda path: _functions.append(path) or len(_functions) - 1,
        moduleGetFunction=_function,
        funcGetAttribute=lambda _, function: _shared_limits.get(function, 48 * 1024),
        funcSetAttribute=lambda function, _, size: _shared_limits.update({function: size}),
        launchKernel=_launch_kernel,
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
        getDevice=lambda: 0,
        setDevice=lambda _: None,
        getDeviceProperties=lambda _: {"name": _PROFILE["deviceName"].encode()},
        deviceGetAttribute=lambda name, _: _PROFILE[name],
        cudaDevAttrMultiProcessorCount="multiProcessorCount",
        cudaDevAttrClockRate="smClockRateKHz",
        cudaDevAttrGlobalMemoryBusWidth="memoryBusWidth",
        cudaDevAttrMemoryClockRate="memClockRateKHz",
        cudaDevAttrL2CacheSize="l2CacheSize",
        memGetInfo=lambda: (2**34, 2**35),
        memsetAsync=lambda at, value, size, stream: submit(
            stream, lambda: ctypes.memset(at, value, size)
        ),
        memcpyAsync=lambda to, source, size, _, stream: submit(
            stream, lambda: ctypes.memmove(to, source, size)
        ),
        memcpyHostToDevice=1,
        memcpyDeviceToDevice=3,
        memcpyDeviceToHost=2,
        streamCaptureModeGlobal=0,
        streamCaptureModeThreadLocal=1,
        streamCaptureModeRelaxed=2,
        streamIsCapturing=_is_capturing,
        streamLegacy=1,
        streamBeginCapture=lambda stream, _: state.captures.update({stream: Graph()}),
        streamEndCapture=_end_capture,
        graphInstantiate=_instantiate,
        graphLaunch=_launch_graph,
        graphDestroy=lambda graph: state.graphs.pop(graph),
        graphExecDestroy=lambda graph: state.graphs.pop(graph, None),
    ),
)
reset()
