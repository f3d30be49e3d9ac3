"""Tensors of our own for a problem, so that a search never reads or writes the caller's."""

from __future__ import annotations

from pathlib import Path

from ..candidates.base import Launch
from ..problem import OPERANDS, Problem, ceil_div
from ..runtime import memory, streams
from ..runtime.context import current_context
from ..runtime.kernels import THREADS, KernelCall, Source, Wide
from .timer import Call

CHECKS = Path(__file__).with_name("checks.cu")
GUARD = 2**16  # bytes on each side of a buffer
POISON = 0xFF  # a NaN in every dtype

_HOARD = 2**28


def over_range(name: str, dtype: str, count: int, seed: int = 0) -> KernelCall:
    grid = max(1, min(ceil_div(count, 4 * THREADS), 4096)), 1
    return KernelCall(Source(CHECKS, dtype), name, grid, (Wide(count), seed))


def fill(address: int, dtype: str, count: int, seed: int, scale: float, centre: float = 0) -> None:
    """Uniform random values within `scale` of `centre`; the same for the same seed."""
    launch = over_range("fill", dtype, count, seed).bind(alpha=scale, beta=centre)
    launch(streams.current(), 0, 0, address, 0)


def input_scale(problem: Problem) -> float:
    """The range of inputs that gives outputs of about 1, far from overflow and from zero."""
    return float((9 / problem.terms) ** 0.25)


class Guarded:
    """Device memory between two guards."""

    def __init__(self, size: int, purpose: str) -> None:
        self.size = size
        self._block = memory.allocate(size + 2 * GUARD, purpose)
        self.address: int = self._block.ptr + GUARD

    def poison(self, size: int | None = None) -> None:
        """Fill the first `size` bytes, and a guard on each side of them, with NaN."""
        size = self.size if size is None else size
        streams.set_bytes(self.address - GUARD, POISON, size + 2 * GUARD)


class Scratch:
    """Random inputs, an output, and workspace that grows as candidates need it."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.context = problem, current_context()
        roles = OPERANDS[problem.pass_]
        self.a, self.b, self.out = (Guarded(problem.nbytes(r), "scratch tensors") for r in roles)
        self.bias = Guarded(problem.shape(problem.written)[1] * problem.itemsize, "scratch tensors")
        self._workspace: Guarded | None = None
        self._largest = 0
        for buffer in (self.a, self.b, self.out, self.bias):
            buffer.poison()
        for seed, buffer in enumerate((self.a, self.b)):
            self.fill(buffer, seed, input_scale(problem))
        self.fill(self.bias, 2, 1)
        self.fill(self.out, 3, 1)

    def fill(self, buffer: Guarded, seed: int, scale: float, centre: float = 0) -> None:
        p = self.problem
        fill(buffer.address, p.dtype, buffer.size // p.itemsize, seed, scale, centre)

    def workspace(self, size: int) -> Guarded:
        if self._workspace is None or self._workspace.size < size:
            self._workspace = None  # so that the two are never held at once
            self._workspace = Guarded(size, "workspace")
            self._largest = max(self._largest, size)
        return self._workspace

    def caller(self, launch: Launch) -> Call:
        """What runs `launch` on these tensors. It holds until the workspace next grows."""
        bias = self.bias.address if self.problem.bias else 0
        tensors = self.a.address, self.b.address, self.out.address
        run, context, workspace = launch.run, self.context, self.workspace(launch.workspace).address
        return lambda: run(context, *tensors, bias, workspace)

    def close(self) -> None:
        """Wait for what is queued, and do not leave a huge workspace in the caller's pool."""
        streams.synchronize()
        self._workspace = None
        del self.a, self.b, self.out
        if self._largest > _HOARD:
            memory.release_spare()
