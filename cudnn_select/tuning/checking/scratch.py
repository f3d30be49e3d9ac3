"""Tensors of our own for a problem, so that a search or a check never touches the caller's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal

from ...dtypes import DTYPES
from ...problem import OPERANDS, Problem, ceil_div
from ...program.epilogue import Epilogue
from ...program.executable import Executable, launch_kernel
from ...program.kernels import THREADS, KernelCall, Source, Wide
from ...runtime import memory, streams
from ...runtime.context import current_context

GUARD = 2**16  # bytes on each side of a buffer
POISON = 0xFF  # a NaN in every dtype

#: What the inputs hold. Random signs hide how a sum is rounded on its way; the next two show it.
#: Those that are "overflowing" give sums which float16 holds only once alpha has scaled them.
Data = Literal["random", "negated", "same-sign", "cancelling", "overflowing"]
#: About what a same-sign sum comes to, and the magnitudes of a cancelling one's terms.
SAME_SIGN_TOTAL, CANCELLING_TOTAL = 2**8, 2**12
_OVERFLOWING_TOTAL = 80_000

_HOARD = 2**28


def over_range(name: str, dtype: str, count: int, seed: int = 0, *more: int) -> KernelCall:
    """A complex element counts as its two parts."""
    dtype, count = DTYPES[dtype].real, count * DTYPES[dtype].parts
    grid = (max(1, min(ceil_div(count, 4 * THREADS), 4096)),)
    return KernelCall(
        Source.beside(__file__, "checks.cu", dtype), name, grid, (Wide(count), seed, more)
    )


def fill(address: int, dtype: str, count: int, seed: int, scale: float, centre: float = 0) -> None:
    """Uniform random values within `scale` of `centre`; the same for the same seed."""
    launch_kernel(
        over_range("fill", dtype, count, seed), out=address, epilogue=Epilogue(scale, centre)
    )


def input_scale(problem: Problem) -> float:
    """The range of inputs that gives outputs of about 1, far from overflow and from zero."""
    return float((9 / problem.terms) ** 0.25)


class Guarded:
    """Device memory between two guards."""

    def __init__(self, size: int, purpose: str, dtype: str = "float32") -> None:
        self.size, self.dtype = size, dtype
        self._block = memory.allocate(size + 2 * GUARD, purpose)
        self.address: int = self._block.ptr + GUARD

    def poison(self, size: int | None = None) -> None:
        """Fill the first `size` bytes, and a guard on each side of them, with NaN."""
        size = self.size if size is None else size
        streams.set_bytes(self.address - GUARD, POISON, size + 2 * GUARD)


class Scratch:
    """Inputs, an output, and workspace that grows as candidates need it."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.context = problem, current_context()
        p, roles = problem, OPERANDS[problem.pass_]

        def tensor(count: int, dtype: str) -> Guarded:
            return Guarded(count * DTYPES[dtype].itemsize, "scratch tensors", dtype)

        self.a, self.b, self.out = (tensor(p.elements(role), p.dtype_of(role)) for role in roles)
        self.bias = tensor(p.shape(p.written)[1], p.bias_dtype)
        self.residual = tensor(p.elements(p.written), p.dtype) if p.residual else self.out
        self.holds: Data | None = None
        self._workspace: Guarded | None = None
        for buffer in (self.a, self.b, self.bias):
            buffer.poison()
        self.fill_addends()

    def fill_addends(self) -> None:
        p = self.problem
        added = [self.bias] * p.bias + [self.out] * p.accumulates + [self.residual] * p.residual
        for seed, buffer in enumerate(added, 2):
            self.fill_addend(buffer, seed)

    def fill(self, buffer: Guarded, seed: int, scale: float, centre: float = 0) -> None:
        count = buffer.size // DTYPES[buffer.dtype].itemsize
        fill(buffer.address, buffer.dtype, count, seed, scale, centre)

    def fill_addend(self, buffer: Guarded, seed: int) -> None:
        """Before an activation it is positive, so that a sum or its negation gets through."""
        self.fill(buffer, seed, *((0.5, 0.5) if self.problem.activation else (1, 0)))

    def load(self, data: Data) -> None:
        if data == self.holds:
            return
        for seed, buffer in enumerate((self.a, self.b)):
            if data in ("random", "negated"):
                sign = -1 if data == "negated" and seed else 1
                self.fill(buffer, seed, sign * input_scale(self.problem))
            elif data == "same-sign":
                centre = math.sqrt(SAME_SIGN_TOTAL / self.problem.terms)
                self.fill(buffer, seed, centre / 4, centre)
            elif data == "overflowing":
                self.fill(buffer, seed, 0, math.sqrt(_OVERFLOWING_TOTAL / self.problem.terms))
            else:
                self._fill_exactly(buffer, seed, signed=buffer is self.b)
        self.holds = data

    def _fill_exactly(self, buffer: Guarded, seed: int, signed: bool) -> None:
        """Small whole numbers of a unit, whose sums float32 holds exactly and 16 bits do not."""
        p, role = self.problem, OPERANDS[self.problem.pass_][1]
        most = max(1, min(128, math.isqrt(2**23 // p.terms)))
        unit = 2.0 ** round(math.log2(4 * CANCELLING_TOTAL / p.terms / most**2) / 2)
        # The second input's axis that no sum runs over, and the terms of one group.
        kept = int(p.written != "y")
        stride, extent = p.strides(role)[kept], p.shape(role)[kept]
        terms = p.elements(role) // extent // (p.groups if p.written == "x" else 1)
        signs = Wide(stride), Wide(extent), Wide(terms * signed)
        call = over_range("fill_exactly", p.dtype, buffer.size // p.itemsize, seed, most, *signs)
        launch_kernel(call, out=buffer.address, epilogue=Epilogue(unit))

    def workspace(self, size: int) -> Guarded:
        if self._workspace is None or self._workspace.size < size:
            self._drop_workspace()  # so that the two are never held at once
            self._workspace = Guarded(size, "workspace")
        return self._workspace

    def _drop_workspace(self) -> None:
        """A huge one is not left in the caller's pool."""
        huge, self._workspace = self._workspace and self._workspace.size > _HOARD, None
        if huge:
            memory.release_spare()

    def work(
        self, executable: Executable, data: Data = "random", *, in_place: bool = False
    ) -> Callable[[], None]:
        """What runs `executable` on these tensors, until the workspace next grows.

        With `in_place`, the residual is `out` itself.
        """
        self.load(data)
        workspace = self.workspace(executable.program.workspace)
        a, b, out, bias = (each.address for each in (self.a, self.b, self.out, self.bias))
        at = a, b, out, bias, workspace.address, out if in_place else self.residual.address, 0, 0
        return functools.partial(executable.launch, streams.current(), at)

    def close(self) -> None:
        streams.synchronize()
        del self.a, self.b, self.out, self.residual
        self._drop_workspace()
