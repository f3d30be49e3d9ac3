"""A program: the flat list of steps that runs one pass, over named buffers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from ..lowlevel import Convolution, Plan
from ..lowlevel.cublas import Product
from ..problem import Pass
from .epilogue import PLAIN, Epilogue
from .kernels import KernelCall, Source


class Buffer(IntEnum):
    """Each is its place among the addresses that a program runs on."""

    A = 0
    B = 1
    OUT = 2
    BIAS = 3
    WORKSPACE = 4


class Ref(NamedTuple):
    buffer: Buffer
    offset: int = 0  # bytes

    def plus(self, offset: int) -> Ref:
        return Ref(self.buffer, self.offset + offset)


A, B, OUT, WORKSPACE = Ref(Buffer.A), Ref(Buffer.B), Ref(Buffer.OUT), Ref(Buffer.WORKSPACE)


@dataclass(frozen=True, kw_only=True)
class Step:
    """Reads `a` and `b`, and writes `out` through its epilogue. Only a kernel takes a bias."""

    a: Ref = A
    b: Ref = B
    out: Ref = OUT
    workspace: Ref = WORKSPACE
    epilogue: Epilogue = PLAIN


@dataclass(frozen=True)
class Kernel(Step):
    call: KernelCall


@dataclass(frozen=True)
class Cudnn(Step):
    """A plan of the graph interface, which has the epilogue built in."""

    pass_: Pass
    plan: Plan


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


class Flaw(NamedTuple):
    """Why a program's results cannot be trusted."""

    reason: str
    wrong: bool = True  # else they are only less precise than we promise
    error: float = 1.0


@dataclass(frozen=True)
class Program:
    """Its steps hold cuDNN's plans, so it serves one thread at a time."""

    steps: tuple[Step, ...]
    workspace: int = 0  # bytes
    notes: tuple[str, ...] = ()
    suspect: Flaw | None = None  # what its engine is known to do on such problems

    def placed(self, a: Ref, b: Ref, out: Ref, workspace: Ref = WORKSPACE) -> tuple[Step, ...]:
        """The steps, with its buffers lying elsewhere."""
        places = {Buffer.A: a, Buffer.B: b, Buffer.OUT: out, Buffer.WORKSPACE: workspace}

        def moved(ref: Ref) -> Ref:
            return places[ref.buffer].plus(ref.offset)

        return tuple(
            replace(s, a=moved(s.a), b=moved(s.b), out=moved(s.out), workspace=moved(s.workspace))
            for s in self.steps
        )

    @property
    def sources(self) -> set[Source]:
        return {step.call.source for step in self.steps if isinstance(step, Kernel)}
