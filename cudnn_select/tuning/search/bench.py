"""The GPU side of a search: it prepares, times and checks candidates on scratch tensors."""

from __future__ import annotations

import contextlib
from math import prod

from ...candidates.candidate import Builder, Candidate, innermost
from ...candidates.cudnn.classic import as_classic_sees, describe, from_results
from ...candidates.cudnn.engine import CudnnEngine
from ...candidates.lowering import lower
from ...errors import CudnnError, OutOfMemoryError, UnsupportedError, require
from ...problem import OPERANDS, ROLES, Problem, round_up
from ...program.epilogue import Epilogue
from ...program.executable import Executable
from ...program.steps import Flaw
from ...runtime import memory, once
from ...text import format_size
from ..checking.gate import Gate
from ..checking.scratch import Scratch
from ..choice import Trial
from . import timer
from .timer import Burst, Timing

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
    """Making one raises OutOfMemoryError if there is no room for a search."""

    def __init__(self, gate: Gate, builder: Builder) -> None:
        self.gate, self.builder, self.scratch = gate, builder, gate.scratch
        self.problem = self.scratch.problem
        self._slice = slice_of(self.problem)
        self._predictions: dict[object, float | None] = {}

    def clock(self) -> float:
        return once.clock()

    def prepare(self, candidate: Candidate, problem: Problem | None = None) -> Executable:
        p = problem or self.problem
        return Executable(
            lower(candidate, p, Epilogue.trial(p), self.builder), self.scratch.context
        )

    def hopeless(self, candidate: Candidate, executable: Executable, best: float) -> str | None:
        """Why it cannot beat the `best` time, where that is plain without running it."""
        p, hardware, program = self.problem, self.builder.hardware, executable.program
        shortcuts = {"TENSOR_CORE", "FFT", "WINOGRAD"} & set(program.notes)
        if not shortcuts and not p.number.double:
            work = max(p.flops, innermost(candidate.rewrites, p).flops)
            if work / hardware.rate("float32", False) > 2 * best:
                return "without tensor cores it cannot come near the best"
        if program.workspace > max(_MODEST_WORKSPACE, 4 * best * hardware.bandwidth):
            return f"filling its {format_size(program.workspace)} would take longer than the best"
        return None

    def predict(self, candidate: Candidate, executable: Executable) -> float | None:
        """A rough time from a slice of a large problem. An engine's knobs all get the same."""
        chain, leaf = candidate
        if (
            self._slice is None
            or not isinstance(leaf, CudnnEngine)
            or "COMPILED" in executable.program.notes
        ):
            return None
        key = chain, leaf.config.engine
        if key not in self._predictions:
            self._predictions[key] = None
            with contextlib.suppress(CudnnError, UnsupportedError):
                part = self.prepare(candidate, self._slice)
                seconds = timer.first_call(self.scratch.work(part)).device
                self._predictions[key] = seconds * self.problem.flops / self._slice.flops
        return self._predictions[key]

    def screen(self, executable: Executable, best: float) -> Timing:
        if (size := executable.program.workspace) > _MODEST_WORKSPACE:
            require(size < memory.free_and_total()[1] / 2, "it needs half of the GPU")
        work = self.scratch.work(executable)
        first = timer.first_call(work)
        if first.device > max(5e-3, min(4 * best, 0.02)):
            return first
        expected = first._replace(device=max(first.device, min(best, 1e-3)))
        return timer.burst(work, expected, 3e-4, 6).timing

    def time(self, executable: Executable, expected: Timing) -> Burst:
        return timer.burst(self.scratch.work(executable), expected, 8e-4, 20)

    def flaw(self, candidate: Candidate, executable: Executable) -> Flaw | None:
        return self.gate.flaw(candidate, lambda: executable)


def find_algorithms(problem: Problem, builder: Builder) -> tuple[Trial, ...]:
    """FindEx on scratch tensors, with as much workspace as any algorithm asks for and can have."""
    p, policy = as_classic_sees(problem), builder.policy
    convolution = describe(p, builder)
    sizes = {row.workspace for row in convolution.get_algorithms(p.pass_) if row.ok}
    with contextlib.closing(Scratch(p)) as scratch:
        scratch.load("random")
        addresses = scratch.a.address, scratch.b.address, scratch.out.address
        x, w, y = (addresses[OPERANDS[p.pass_].index(role)] for role in ROLES)
        for size in [*sorted(filter(policy.fits, sizes), reverse=True), 0]:
            try:
                workspace = scratch.workspace(size).address
                break
            except OutOfMemoryError:
                if not size:
                    raise
        rows = convolution.find_algorithms_ex(p.pass_, x, w, y, workspace, size)
    found = from_results(rows, p, policy)
    return tuple(Trial(each.name, row.workspace, row.time) for each, row in found.items())
