"""Work on CuPy's current stream, by address: events, fills and copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from .cuda import cupy


def current() -> int:
    return int(cupy().cuda.get_current_stream().ptr)


def current_object() -> Any:
    return cupy().cuda.get_current_stream()


def synchronize() -> None:
    cupy().cuda.get_current_stream().synchronize()


def new_event() -> Any:
    return cupy().cuda.Event()


def seconds_between(start: Any, end: Any) -> float:
    """Waits for `end`."""
    end.synchronize()
    return float(cupy().cuda.get_elapsed_time(start, end)) / 1000


def set_bytes(address: int, value: int, size: int) -> None:
    cupy().cuda.runtime.memsetAsync(address, value, size, current())


def copy(to: int, source: int, size: int, stream: int) -> None:
    runtime = cupy().cuda.runtime
    runtime.memcpyAsync(to, source, size, runtime.memcpyDeviceToDevice, stream)


def upload(address: int, values: np.ndarray[Any, Any]) -> None:
    runtime, values = cupy().cuda.runtime, np.ascontiguousarray(values)
    kind = runtime.memcpyHostToDevice
    # A copy from pageable memory has read its source by the time that it returns.
    runtime.memcpyAsync(address, values.ctypes.data, values.nbytes, kind, current())


def download(address: int, values: np.ndarray[Any, Any]) -> None:
    """Fill `values`, once the stream has got this far."""
    runtime = cupy().cuda.runtime
    kind = runtime.memcpyDeviceToHost
    runtime.memcpyAsync(values.ctypes.data, address, values.nbytes, kind, current())
    synchronize()
