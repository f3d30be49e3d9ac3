"""A program: the flat list of steps that runs one pass, over named buffers."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ..fusion import PLAIN, Fusion
from ..lowlevel import Convolution, Plan
from ..lowlevel.cublas import Product
from ..lowlevel.cufft import Transform
from ..problem import ALIGNMENT, Pass, round_up
from .kernels import KernelCall, Source, digest_of

#: The note of a program that multiplies inputs by zeros of its own, which spreads a NaN.
SPREADS_NAN = "SPREADS_NAN"
#: The notes of programs that go through a transform.
TRANSFORMS = frozenset({"FFT", "WINOGRAD"})
#: The note of a program that sums doubted outputs again.
REPAIRED = "REPAIRED"
#: The note of a transform that has float16 between its steps, and repairs its own results.
NARROWED = "NARROWED"


class Ref(NamedTuple):
    buffer: str  # one of the program's operands
    offset: int = 0  # bytes

    def plus(self, offset: int) -> Ref:
        return Ref(self.buffer, self.offset + offset)


#: The first addresses of every pass. That of a missing bias is 0.
FIRST_OPERANDS = "a", "b", "out", "bias", "workspace"
A, B, OUT, BIAS, WORKSPACE = map(Ref, FIRST_OPERANDS)
RESIDUAL = Ref("residual")


@dataclass(frozen=True, kw_only=True)
class Step:
    """Reads `a` and `b`, and writes `out` through its fusion."""

    a: Ref = A
    b: Ref = B
    out: Ref = OUT
    bias: Ref = BIAS
    residual: Ref = RESIDUAL
    workspace: Ref = WORKSPACE
    sums: Ref = OUT  # what an earlier step made of `a` and `b`, for a step that mends it
    fusion: Fusion = PLAIN

    def place(self, name: str) -> Ref:
        """Of a tensor or an operand. All that are laid out as `out` move with the residual."""
        if any(each.name == name and each.per == "element" for each in self.fusion.operands):
            return Ref(name, self.residual.offset)
        return {"a": self.a, "b": self.b, "out": self.out}.get(name, Ref(name))

    @property
    def identity(self) -> object:
        """What it launches, as values with a stable repr."""
        return type(self).__name__


@dataclass(frozen=True)
class Kernel(Step):
    call: KernelCall
    activate: bool = True
    mend: bool = True

    @property
    def source(self) -> Source:
        source = self.call.source
        return source._replace(macros=source.macros + tuple(self.fusion.macros.items()))

    @property
    def identity(self) -> object:
        return digest_of(self.source), *self.call[1:]


@dataclass(frozen=True)
class Mend(Kernel):
    """The repair step. It reads the weights themselves, even where others read their spectrum."""


@dataclass(frozen=True)
class Cudnn(Step):
    """A plan of the graph interface, which has the fusion built in."""

    pass_: Pass
    engine: str
    plan: Plan
    bias_bytes: int = 0

    @property
    def identity(self) -> object:
        return self.engine

    @property
    def spare(self) -> int:
        """Where in the workspace a bias is copied to if it is less aligned than the plan needs."""
        return round_up(self.plan.workspace_size, ALIGNMENT)


@dataclass(frozen=True)
class Classic(Step):
    pass_: Pass
    convolution: Convolution
    algorithm: int
    room: int  # bytes of workspace


@dataclass(frozen=True)
class Blas(Step):
    product: Product
    dtype: str
    out_dtype: str
    tf32: bool
    room: int


@dataclass(frozen=True)
class Fft(Step):
    """From `a` to `out`."""

    transform: Transform


class Fixed(NamedTuple):
    """`first` makes `size` bytes from the weights, once, and `program` reads those instead."""

    first: Program
    size: int
    program: Program


class Flaw(NamedTuple):
    """Why a program's results cannot be trusted."""

    reason: str
    wrong: bool = True  # else they are only less precise than we promise
    error: float = 1.0
    repairable: bool = False  # a repair step after it would mend them


@dataclass(frozen=True)
class Program:
    """Its steps hold cuDNN's plans, so it serves one thread at a time."""

    steps: tuple[Step, ...]
    workspace: int = 0  # bytes
    notes: tuple[str, ...] = ()
    suspect: Flaw | None = None  # what its engine is known to do on such problems
    fixed: Callable[[], Fixed] | None = None  # if weights that never change make it quicker
    operands: tuple[str, ...] = FIRST_OPERANDS  # a launch's addresses follow this order

    def taking(self, fusion: Fusion) -> Program:
        """As the whole of a pass with these ops."""
        return replace(self, operands=(*FIRST_OPERANDS, *(each.name for each in fusion.operands)))

    def placed(
        self, a: Ref, b: Ref, out: Ref, workspace: Ref = WORKSPACE, bias: Ref = BIAS
    ) -> tuple[Step, ...]:
        """The steps, with its buffers lying elsewhere."""
        places = {"a": a, "b": b, "out": out, "workspace": workspace, "bias": bias}
        places["residual"] = RESIDUAL.plus(out.offset if out.buffer == "out" else 0)

        def moved(step: Step) -> Step:
            refs = {name: ref for name, ref in vars(step).items() if isinstance(ref, Ref)}
            changes: Any = {
                name: places[ref.buffer].plus(ref.offset)
                for name, ref in refs.items()
                if ref.buffer in places
            }
            return replace(step, **changes)

        return tuple(map(moved, self.steps))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for programs that launch the same code on the same places, whatever the scalars."""
        stated = [(step.identity, step.a, step.b, step.out, step.sums) for step in self.steps]
        return hashlib.sha256(repr((stated, self.workspace)).encode()).hexdigest()

    @property
    def sources(self) -> set[Source]:
        return {step.source for step in self.steps if isinstance(step, Kernel)}
