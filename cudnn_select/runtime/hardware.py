"""What we need to know about a GPU model: its name, and rough rates for estimates."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ..dtypes import DTYPES
from ..lowlevel import DeviceProfile
from .cuda import cupy

# Dense float16 operations per multiprocessor and clock, where it is not the 1024 of most cards.
_TENSOR_OPERATIONS = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
# KiB of shared memory that a block may have, where it is not 99.
_SHARED = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


@dataclass(frozen=True)
class Hardware:
    name: str
    capability: int  # 90 for compute capability 9.0
    processors: int
    clock: float  # Hz
    bus_width: int  # bits
    memory_clock: float  # Hz
    l2_bytes: int

    @classmethod
    def from_profile(cls, profile: DeviceProfile) -> Hardware:
        p = profile.properties
        return cls(
            profile.name,
            p["deviceVer"] // 100 * 10 + p["deviceVer"] // 10 % 10,
            p["multiProcessorCount"],
            p["smClockRateKHz"] * 1e3,
            p.get("memoryBusWidth", 0),
            p["memClockRateKHz"] * 1e3,
            p["l2CacheSize"],
        )

    @property
    def bandwidth(self) -> float:
        """Peak bytes a second. Cards that share the host's memory may report none."""
        return 2 * self.memory_clock * self.bus_width / 8 or 2e11

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED.get(self.capability, 99)

    def rate(self, dtype: str, allow_tf32: bool) -> float:
        """Peak operations a second."""
        tensor = _TENSOR_OPERATIONS.get(self.capability, 1024)
        if DTYPES[dtype].double:
            per_clock = 128 if self.capability in _TENSOR_OPERATIONS else 4
        elif DTYPES[dtype].has_tf32:
            per_clock = tensor // 2 if allow_tf32 and self.capability >= 80 else 256
        else:
            per_clock = tensor
        return per_clock * self.processors * self.clock


@functools.cache
def hardware_of(device: int) -> Hardware:
    runtime = cupy().cuda.runtime

    def read(name: str) -> int:
        return int(runtime.deviceGetAttribute(getattr(runtime, f"cudaDevAttr{name}"), device))

    return Hardware(
        runtime.getDeviceProperties(device)["name"].decode(),
        int(cupy().cuda.Device(device).compute_capability),
        read("MultiProcessorCount"),
        read("ClockRate") * 1e3,
        read("GlobalMemoryBusWidth"),
        read("MemoryClockRate") * 1e3,
        read("L2CacheSize"),
    )
