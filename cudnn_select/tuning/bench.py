"""The GPU side of a search: it prepares, times and checks candidates on scratch tensors."""

from __future__ import annotations

import contextlib
from functools import cached_property
from math import prod
from typing import Self

from ..candidates.base import Builder, Candidate, Launch, require, trial_scalars
from ..candidates.classic import Classic, as_classic_sees, describe, from_results
from ..candidates.engine import CudnnEngine
from ..candidates.recipe import innermost, unwrap
from ..errors import CudnnError, OutOfMemoryError, UnsupportedError
from ..lowlevel import AlgorithmResult
from ..problem import OPERANDS, ROLES, Problem, round_up
from ..runtime import memory, once
from ..text import format_size
from . import timer
from .check import Checker
from .scratch import Scratch
from .timer import Run, Timing

_SLICE = 16
_SLOW_RATE = 2e12  # operations a second, of an engine that suits a problem badly
_SLOW_TERM = 50e-9  # seconds a term, of one that leaves a whole sum to one thread
_WORTH_A_SLICE = 0.02  # seconds
_MODEST_WORKSPACE = 2**28


def slice_of(problem: Problem) -> Problem | None:
    """About a sixteenth of a problem on which a bad engine could take long, else None."""
    p = problem
    pairs = round_up(p.c // p.groups, 8) * round_up(p.k // p.groups, 8) * p.groups
    work = 2 * p.n * prod(p.out_size) * prod(p.kernel) * pairs
    if max(work / _SLOW_RATE, p.terms * _SLOW_TERM) < _WORTH_A_SLICE:
        return None
    n = max(1, p.n // _SLICE)
    rows = min(p.size[0], max(p.span[0], p.size[0] * p.n // (n * _SLICE)))
    part = p.replace(n=n, size=(rows, *p.size[1:]))
    return part if min(part.out_size) > 0 and 4 * part.flops <= p.flops else None


class GpuBench:
    clock = staticmethod(once.clock)

    def __init__(self, problem: Problem, builder: Builder) -> None:
        self.problem, self.builder = problem, builder
        self._slice = slice_of(problem)
        self._predictions: dict[object, float | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "scratch" in self.__dict__:
            self.scratch.close()

    @cached_property
    def scratch(self) -> Scratch:
        return Scratch(self.problem)

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self.scratch, self.builder.policy)

    def require_room(self) -> None:
        """Make the scratch tensors, and raise unless that leaves room to load kernels."""
        if memory.is_scarce():
            memory.release_spare()
        if memory.is_scarce() or (self.scratch and memory.is_scarce()):
            raise OutOfMemoryError("the GPU has no room for a search")

    def prepare(self, candidate: Candidate) -> Launch:
        return candidate.prepare(self.problem, self.builder, *trial_scalars(self.problem))

    def hopeless(self, candidate: Candidate, launch: Launch, best: float) -> str | None:
        """Why a launch cannot beat the `best` time, where that is plain without running it."""
        p, hardware = self.problem, self.builder.hardware
        shortcuts = {"TENSOR_CORE", "FFT", "WINOGRAD"} & set(launch.notes)
        if not shortcuts and p.dtype != "float64":
            work = max(p.flops, innermost(unwrap(candidate)[0], p).flops)
            floor = work / hardware.rate("float32", False)
            if floor > 2 * best:
                return "without tensor cores it cannot come near the best"
        if launch.workspace > max(_MODEST_WORKSPACE, 4 * best * hardware.bandwidth):
            return f"filling its {format_size(launch.workspace)} would take longer than the best"
        return None

    def predict(self, candidate: Candidate, launch: Launch) -> float | None:
        """A rough time from a slice of a large problem. An engine's knobs all get the same."""
        chain, leaf = unwrap(candidate)
        if self._slice is None or not isinstance(leaf, CudnnEngine) or "COMPILED" in launch.notes:
            return None
        key = chain, leaf.config.engine
        if key not in self._predictions:
            self._predictions[key] = None
            with contextlib.suppress(CudnnError, UnsupportedError):
                part = candidate.prepare(self._slice, self.builder, *trial_scalars(self.problem))
                seconds = timer.first_call(self.scratch.caller(part)).device
                self._predictions[key] = seconds * self.problem.flops / self._slice.flops
        return self._predictions[key]

    def screen(self, launch: Launch, best: float) -> Timing:
        if launch.workspace > _MODEST_WORKSPACE:
            require(launch.workspace < memory.free_and_total()[1] / 2, "it needs half of the GPU")
        call = self.scratch.caller(launch)
        first = timer.first_call(call)
        if first.device > max(5e-3, min(4 * best, 0.02)):
            return first
        expected = first._replace(device=max(first.device, min(best, 1e-3)))
        return timer.burst(call, expected, 3e-4, 6).timing

    def time(self, launch: Launch, expected: Timing) -> Run:
        return timer.burst(self.scratch.caller(launch), expected, 8e-4, 20)

    def fault(self, launch: Launch) -> str | None:
        return self._checker.fault(launch)


def find_algorithms(problem: Problem, builder: Builder) -> dict[Classic, AlgorithmResult]:
    """FindEx on scratch tensors, with as much workspace as any algorithm asks for and can have."""
    p, policy = as_classic_sees(problem), builder.policy
    convolution = describe(p, builder)
    sizes = {row.workspace for row in convolution.get_algorithms(p.pass_) if row.ok}
    with GpuBench(p, builder) as bench:
        scratch = bench.scratch
        addresses = scratch.a.address, scratch.b.address, scratch.out.address
        x, w, y = (addresses[OPERANDS[p.pass_].index(role)] for role in ROLES)
        for size in [*sorted(filter(policy.fits, sizes), reverse=True), 0]:
            try:
                workspace = scratch.workspace(size).address
                break
            except OutOfMemoryError:
                if not size:
                    raise
        return from_results(
            convolution.find_algorithms_ex(p.pass_, x, w, y, workspace, size), p, policy
        )
