"""The GPU side of a search: it prepares, times and checks candidates on scratch tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

from ...candidates.builder import Builder
from ...candidates.cudnn.classic import as_classic_sees, describe, from_results
from ...candidates.kind import Candidate, Trait, innermost
from ...candidates.lowering import lower
from ...errors import CudnnError, OutOfMemoryError, UnsupportedError, require
from ...fusion import Unrounded
from ...problem import OPERANDS, ROLES, Problem
from ...program.executable import Executable
from ...program.kernels import Source, text_of
from ...program.steps import NARROWED, TRANSFORMS, Flaw
from ...runtime import memory, once
from ...runtime.compiler import compile_together, is_compiled
from ...text import format_size
from ..checking.gate import Gate
from ..checking.scratch import Scratch
from ..choice import Trial
from ..ranking import Effort
from . import timer
from .bounds import Bounds
from .timer import Burst, Timing

_SMALL_WORKSPACE, _MODEST_WORKSPACE = 2**25, 2**28


class _Haste(threading.local):
    is_on = False


haste = _Haste()


@contextlib.contextmanager
def in_haste() -> Iterator[None]:
    """This thread's searches pass over what they would have to wait for the compiler for."""
    before, haste.is_on = haste.is_on, True
    try:
        yield
    finally:
        haste.is_on = before


def kernel_texts(candidates: Iterable[Candidate], p: Problem, builder: Builder) -> set[str]:
    """What those that can run need compiled."""
    sources = set[Source]()
    for candidate in candidates:
        with contextlib.suppress(CudnnError, UnsupportedError):
            sources |= lower(candidate, p, builder).sources
    return set(map(text_of, sources))


class GpuBench:
    """Making one raises OutOfMemoryError if there is no room for a search."""

    def __init__(self, gate: Gate, builder: Builder, effort: Effort) -> None:
        self.gate, self.builder, self.scratch = gate, builder, gate.scratch
        self.problem, self._is_frugal = self.scratch.problem, effort.frugal
        self.passed_over = False
        self._bounds = Bounds(self.problem, builder, max(effort.seconds, 0.1) / 100)

    def clock(self) -> float:
        return once.clock()

    def prepare(self, candidate: Candidate) -> Executable:
        program = lower(candidate, self.problem, self.builder)
        # The kernels around a plain engine are small, and all layers share them.
        if haste.is_on and (candidate.rewrites or Trait.LIBRARY not in candidate.solver.traits):
            capability = self.builder.hardware.capability
            is_ready = all(is_compiled(text_of(each), capability) for each in program.sources)
            self.passed_over |= not is_ready
            require(is_ready, "there was no time to compile it")
        return Executable(program, self.scratch.context)

    def hopeless(self, candidate: Candidate, executable: Executable, best: float) -> str | None:
        """Why it cannot beat the `best` time, where that is plain without running it."""
        p, hardware, program = self.problem, self.builder.hardware, executable.program
        shortcuts = {"TENSOR_CORE", *TRANSFORMS} & set(program.notes)
        if not (shortcuts or (p.number.double and Trait.LIBRARY in candidate.solver.traits)):
            work = max(p.flops, innermost(candidate.rewrites, p).flops)
            if work / hardware.rate(p.number.sums, False) > 2 * best:
                return "without tensor cores it cannot come near the best"
        if program.workspace > max(_MODEST_WORKSPACE, 4 * best * hardware.bandwidth):
            return f"filling its {format_size(program.workspace)} would take longer than the best"
        is_hungry = program.workspace > max(_SMALL_WORKSPACE, 1.25 * p.traffic)
        if self._is_frugal and is_hungry and NARROWED not in program.notes:  # that has slabs
            return f"its {format_size(program.workspace)} would raise the model's peak memory"
        return None

    def compile_ahead(self, candidates: Iterable[Candidate]) -> None:
        if not haste.is_on:
            texts = kernel_texts(candidates, self.problem, self.builder)
            compile_together(texts, self.builder.hardware.capability)

    def bound(
        self, candidate: Candidate, executable: Executable, enough: float, best: float
    ) -> float:
        return self._bounds.of(candidate, executable.program, enough, best)

    def screen(self, candidate: Candidate, executable: Executable, best: float) -> Timing:
        if (size := executable.program.workspace) > _MODEST_WORKSPACE:
            require(size < memory.free_and_total()[1] / 2, "it needs half of the GPU")
        work = self.scratch.work(executable)
        timing = timer.first_call(work)
        if timing.cost < max(5e-3, min(4 * best, 0.02)):
            expected = timing._replace(device=max(timing.device, min(best, 1e-3)))
            timing = timer.burst(work, expected, 3e-4, 6).timing
        self._bounds.learn(candidate, timing.cost)
        return timing

    def time(self, executable: Executable, expected: Timing) -> Burst:
        return timer.burst(self.scratch.work(executable), expected, 8e-4, 20)

    def flaw(self, candidate: Candidate, executable: Executable) -> Flaw | None:
        return self.gate.flaw(candidate, executable.program, lambda: executable)


def find_algorithms(problem: Problem, builder: Builder) -> tuple[Trial, ...]:
    """FindEx on scratch tensors, with as much workspace as any algorithm asks for and can have."""
    rounded = problem.bare.replace(fusion=problem.bare.fusion.without(Unrounded))
    p, policy = as_classic_sees(rounded), builder.policy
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
