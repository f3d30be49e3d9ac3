"""Times calls that queue GPU work: on the device with the queue held full, and on the host."""

from __future__ import annotations

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

from ...program.executable import launch_kernel
from ...program.kernels import KernelCall, Source, Wide
from ...runtime import memory, once, streams
from ...runtime.context import current_context

K = TypeVar("K", bound=Hashable)
Work = Callable[[], object]

_SPIN = Source.beside(__file__, "spin.cu", "float32")
_LONGEST_SPIN = 0.05
_QUICK_LAUNCH = 150e-6


class Timing(NamedTuple):
    """Seconds for one call."""

    device: float
    host: float

    @property
    def cost(self) -> float:
        """Calls in a row go at the pace of the slower side."""
        return max(self.device, self.host)


class Burst(NamedTuple):
    """Calls that were timed together. `start` is on the clock of `time.perf_counter`."""

    timing: Timing
    start: float
    repeats: int


def _spin(seconds: float) -> None:
    launch_kernel(KernelCall(_SPIN, "spin", (1,), (Wide(seconds * 1e9),), threads=1))


def _once(call: Work, timing: AbstractContextManager[None]) -> Timing:
    start, end = streams.new_event(), streams.new_event()
    start.record()
    began = time.perf_counter()
    with timing:
        call()
    host = time.perf_counter() - began
    end.record()
    # The device may have waited for the host, so that share of its time does not count.
    return Timing(max(1e-6, streams.seconds_between(start, end) - host), host)


def first_call(call: Work) -> Timing:
    """Run once; twice if the host took long, to tell loading a kernel from a slow launch."""
    first = _once(call, once.setting_up())
    if first.host < _QUICK_LAUNCH or first.device > max(first.host, 5e-3):
        return first._replace(host=min(first.host, _QUICK_LAUNCH / 3))
    return _once(call, contextlib.nullcontext())


def burst(call: Work, expected: Timing, seconds: float, most: int) -> Burst:
    """Time about `seconds` of calls, queued behind a spin so that the device never waits."""
    repeats = max(1, min(most, round(seconds / expected.cost)))
    start, end = streams.new_event(), streams.new_event()
    wait = 1.5 * repeats * expected.host + 60e-6
    while True:
        _spin(min(wait, _LONGEST_SPIN))
        start.record()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        host = time.perf_counter() - began
        end.record()
        queued_in_time = not start.done
        device = streams.seconds_between(start, end)
        # A call that waits for the device outlasts any spin.
        if queued_in_time or wait >= min(_LONGEST_SPIN, 16 * repeats * expected.host + 1e-3):
            return Burst(Timing(device / repeats, host / repeats), began + wait, repeats)
        wait = max(2 * wait, 1.5 * host)


def cold_call(call: Work) -> Burst:
    """Time one call after pushing everything out of the L2 cache."""
    size = 4 * current_context().hardware.l2_bytes
    block = memory.allocate(size, "memory to flush the cache with")
    streams.set_bytes(block.ptr, 0, size)
    return burst(call, Timing(1, 200e-6), 0, 1)


def shuffled_rounds(
    keys: Iterable[K], rounds: int, measure: Callable[[K], Burst]
) -> dict[K, list[Burst]]:
    """Measure each key once a round, in a new order, so that drift favours none of them."""
    runs: dict[K, list[Burst]] = {key: [] for key in keys}
    order, shuffler = list(runs), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for key in order:
            runs[key].append(measure(key))
    return runs


def median(runs: Iterable[Burst]) -> Timing:
    return Timing(*map(statistics.median, zip(*(run.timing for run in runs), strict=True)))


def spread(runs: Iterable[Burst]) -> float:
    """How far the device times lie apart, in seconds, without the slowest, which may be a stall."""
    times = sorted(run.timing.device for run in runs)
    return times[-2 if len(times) > 2 else -1] - times[0]


def is_scattered(runs: Collection[Burst]) -> bool:
    """Whether most took far longer than the quickest, which no idle GPU does."""
    return median(runs).device > 1.5 * min(run.timing.device for run in runs) + 3e-6


def compare(
    calls: Mapping[K, Work], rounds: int = 7, *, cold: bool = False, repeats: int = 30
) -> dict[K, list[Burst]]:
    """Warm the calls up, then time them all the same way. Very slow ones get fewer rounds."""
    expected = {key: first_call(call) for key, call in calls.items()}
    expected = {key: burst(calls[key], timing, 2e-4, 4).timing for key, timing in expected.items()}
    if sum(timing.cost for timing in expected.values()) > 0.05:
        rounds = min(rounds, 3)

    def measure(key: K) -> Burst:
        return cold_call(calls[key]) if cold else burst(calls[key], expected[key], 1.5e-3, repeats)

    return shuffled_rounds(calls, rounds, measure)
