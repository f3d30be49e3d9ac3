"""Tensors of our own for a problem, so that a search or a check never touches the caller's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal

from ...dtypes import DTYPES, INTEGERS, itemsize_of
from ...fusion import Accumulate, Activation, Operand
from ...fusion.stored import KINDS
from ...problem import OPERANDS, Problem, ceil_div
from ...program.executable import Executable, launch_kernel
from ...program.kernels import THREADS, KernelCall, Source, Wide
from ...runtime import memory, streams
from ...runtime.context import current_context

GUARD = 2**16  # bytes on each side of a buffer
POISON = 0xFF  # a NaN in every dtype

#: What the inputs hold. Random signs hide how a sum is rounded on its way; the next two show it.
#: Those that are "overflowing" give sums which float16 holds only once alpha has scaled them.
#: With the last two the first input is so, and the second the opposite.
Data = Literal["random", "negated", "same-sign", "cancelling", "overflowing", "tiny", "huge"]
_FAR_FROM_ONE = {"tiny": 1e-20, "huge": 1e20}
#: About what a same-sign sum comes to, and the magnitudes of a cancelling one's terms.
SAME_SIGN_TOTAL, CANCELLING_TOTAL = 2**8, 2**12
_OVERFLOWING_TOTAL = 80_000

_HOARD = 2**28
#: Integers lie below the one, and an operand with a single value has the other.
LARGEST_INTEGER, SCALAR = 16, 0.875


def parts_of(dtype: str) -> tuple[str, int]:
    """The dtype that kernels see its memory as, and how many of those make an element."""
    return (dtype, 1) if dtype in INTEGERS else (DTYPES[dtype].real, DTYPES[dtype].parts)


def over_range(
    name: str,
    dtype: str,
    count: int,
    *more: int,
    seed: int = 0,
    scale: float = 0,
    centre: float = 0,
) -> KernelCall:
    """A complex element counts as its two parts."""
    dtype, parts = parts_of(dtype)
    own, kind = ("float64", KINDS.index(dtype)) if dtype in INTEGERS else (dtype, 0)
    grid = (max(1, min(ceil_div(count * parts, 4 * THREADS), 4096)),)
    fields = Wide(count * parts), kind, seed, float(scale), float(centre), tuple(map(Wide, more))
    return KernelCall(Source.beside(__file__, "checks.cu", own), name, grid, fields)


def fill(address: int, dtype: str, count: int, seed: int, scale: float, centre: float = 0) -> None:
    """Uniform random values within `scale` of `centre`; the same for the same seed."""
    launch_kernel(
        over_range("fill", dtype, count, seed=seed, scale=scale, centre=centre), out=address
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
            return Guarded(count * itemsize_of(dtype), "scratch tensors", dtype)

        self.a, self.b, self.out = (
            tensor(math.prod(p.shape_in_memory(role)), p.dtype_of(role)) for role in roles
        )
        self.operands: dict[Operand, Guarded] = {
            each: tensor(math.prod(p.shape_of(each)), each.dtype or p.dtype)
            for op in p.fusion
            for each in op.operands
        }
        self.holds: Data | None = None
        self._workspace: Guarded | None = None
        for buffer in (self.a, self.b, *self.operands.values()):
            buffer.poison()
        self.fill_operands()

    def fill_operands(self) -> None:
        for seed, (operand, buffer) in enumerate(self.operands.items(), 6):
            if operand.per == "tensor":
                self.fill(buffer, seed, 0, SCALAR)
            else:
                self.fill_addend(buffer, seed)
        if Accumulate in self.problem.fusion:
            self.fill_addend(self.out, 2)

    def addresses(self, in_place: bool = False) -> dict[str, int]:
        """Of the operands. With `in_place`, the residual is `out` itself."""
        found = {operand.name: buffer.address for operand, buffer in self.operands.items()}
        return found | {"residual": self.out.address} if in_place else found

    def fill(self, buffer: Guarded, seed: int, scale: float, centre: float = 0) -> None:
        count = buffer.size // itemsize_of(buffer.dtype)
        fill(buffer.address, buffer.dtype, count, seed, scale, centre)

    def fill_addend(self, buffer: Guarded, seed: int) -> None:
        """Before an activation it is positive, so that a sum or its negation gets through."""
        self.fill(buffer, seed, *((0.5, 0.5) if Activation in self.problem.fusion else (1, 0)))

    def load(self, data: Data) -> None:
        if data == self.holds:
            return
        history = (buffer for each, buffer in self.operands.items() if each.per == "history")
        for seed, buffer in enumerate((self.a, self.b, *history)):
            if buffer.dtype in INTEGERS:
                self.fill(buffer, seed, LARGEST_INTEGER / 2, LARGEST_INTEGER / 2)
            elif self.out.dtype in INTEGERS:  # a negative sum would wrap around
                self.fill(buffer, seed, input_scale(self.problem), input_scale(self.problem))
            elif data in ("random", "negated"):
                sign = -1 if data == "negated" and buffer is self.b else 1
                self.fill(buffer, seed, sign * input_scale(self.problem))
            elif far := _FAR_FROM_ONE.get(data):
                factor = 1 / far if buffer is self.b else far
                self.fill(buffer, seed, factor * input_scale(self.problem))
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
        count, more = buffer.size // p.itemsize, (most, stride, extent, terms if signed else 0)
        call = over_range("fill_exactly", p.dtype, count, *more, seed=seed, scale=unit)
        launch_kernel(call, out=buffer.address)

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
        """What runs `executable` on these tensors, until the workspace next grows."""
        self.load(data)
        workspace = self.workspace(executable.program.workspace)
        buffers = {"a": self.a, "b": self.b, "out": self.out, "workspace": workspace}
        found = self.addresses(in_place) | {name: each.address for name, each in buffers.items()}
        at = tuple(found.get(name, 0) for name in executable.program.operands)
        return functools.partial(executable.launch, streams.current(), at)

    def close(self) -> None:
        streams.synchronize()
        del self.a, self.b, self.out, self.operands
        self._drop_workspace()
