"""A candidate is any rewrites and a solver, and each of those describes itself."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, fields
from enum import Flag, auto
from typing import ClassVar, NamedTuple, Self

from ..errors import CudnnError, UnsupportedError
from ..fusion import Op
from ..problem import Problem, Shape, crossed
from ..program.around import Lower
from ..program.steps import Program
from .builder import Builder
from .rewrites.recipe import Recipe, Solve

_OWN_SHARE = 1 / 32  # of the peak rate, which a kernel is taken for granted to reach


class Trait(Flag):
    """What a search or an estimate may need to know of a solver."""

    LIBRARY = auto()  # its float64 may use tensor cores, and no note says so
    COMPLEX = auto()  # it takes complex numbers as they are
    FUSED = auto()  # it is a graph of cuDNN's with an epilogue, and so of a family apart
    DEPTHWISE = auto()  # on several groups, no fold and no compiled engine has beaten it
    CLOSE = auto()  # cuDNN often beats it, so a short search must see both


@dataclass(frozen=True)
class Part:
    """Of a candidate. A subclass is frozen data, and its name says all of it."""

    #: Stored searches record this. To have a kind timed again, give it a new one.
    kind: ClassVar[str] = ""
    #: Its name, with the fields in braces. Each is an int or a `Shape`.
    template: ClassVar[str] = ""
    example: ClassVar[str] = ""
    #: What a field's numbers may be, if not 1 to 9,999.
    limits: ClassVar[Mapping[str, Container[int]]] = {}
    #: The ops that it does itself. Lowering gives the others a kernel before or after it.
    absorbed: ClassVar[tuple[type[Op], ...]] = ()

    @classmethod
    def absorbs(cls, op: Op) -> bool:
        return isinstance(op, cls.absorbed)

    @property
    def name(self) -> str:
        written = {k: crossed(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}
        return self.template.format(**written)

    @property
    def is_sound(self) -> bool:
        """Whether the fields go together."""
        return True

    @classmethod
    def parse(cls, name: str) -> Self | None:
        is_shape = {each.name: each.type in ("Shape", Shape) for each in fields(cls)}
        patterns = {
            k: rf"(?P<{k}>\d{{1,10}}(x\d{{1,10}}){{0,{2 if v else 0}}})"
            for k, v in is_shape.items()
        }
        if not (match := re.fullmatch(cls.template.format(**patterns), name)):
            return None
        stated = {}
        for field, text in match.groupdict().items():
            numbers = tuple(map(int, text.split("x")))
            if not all(each in cls.limits.get(field, range(1, 10**4)) for each in numbers):
                return None
            stated[field] = numbers if is_shape[field] else numbers[0]
        part = cls(**stated)
        return part if part.is_sound else None


class Rewrite(Part):
    """A restatement of problems. One that absorbs an op only states the same memory otherwise."""

    @classmethod
    def given(cls, p: Problem) -> Problem:
        """What it sees of a problem."""
        return p if any(map(cls.absorbs, p.fusion)) else p.core

    @classmethod
    def propose(cls, p: Problem) -> Iterable[Chain]:
        return ()

    def apply(self, p: Problem) -> Recipe:
        """Raises UnsupportedError where the restatement does not hold."""
        raise NotImplementedError


class Transform(Rewrite):
    """It has its own kernels on both sides of its inner problems, and does its ops in those.

    Its recipe only lists the inner problems.
    """

    @classmethod
    def given(cls, p: Problem) -> Problem:
        return p if all(map(cls.absorbs, p.fusion)) else p.core

    @classmethod
    def offer(cls, p: Problem, builder: Builder) -> Iterable[Chain]:
        """As `propose`, but within the policy."""
        return ()

    def around(self, p: Problem, builder: Builder, lower: Lower) -> Program:
        """`lower` gives the program of an inner problem."""
        raise NotImplementedError

    def overhead(self, p: Problem, builder: Builder) -> float:
        """The likely time of its own kernels."""
        raise NotImplementedError


class Solver(Part):
    """Runs a problem as it stands."""

    traits: ClassVar[Trait] = Trait(0)

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterable[Solver]:
        """Those worth timing on a problem that `rewrites` have led to, likeliest first."""
        return ()

    def lower(self, p: Problem, builder: Builder) -> Program:
        """Raises UnsupportedError or CudnnError if it cannot run, or if the policy bars it."""
        raise NotImplementedError

    def enough_to_check(self, p: Problem) -> Problem:
        """A smaller problem that would show the same faults, for scratch tensors to be made of."""
        return p

    def estimate(self, p: Problem, builder: Builder) -> float:
        """Its likely time. Without one, only timing can choose it."""
        return math.inf

    def bound(self, p: Problem, notes: Collection[str], builder: Builder) -> float | None:
        """Seconds that it will not exceed; None if only running smaller problems can tell."""
        tensor = "TENSOR_CORE" in notes or p.number.double
        rate = builder.hardware.rate(p.dtype if tensor else "float32", tensor)
        return p.flops / 2 / _OWN_SHARE / rate

    def compiles(self, p: Problem, builder: Builder) -> bool:
        """Whether preparing it takes about a second."""
        return False

    def stand_in(self, p: Problem, builder: Builder) -> Candidate | None:
        """What runs in its place on a problem that none of its kind takes."""
        return None

    @property
    def untuned(self) -> Solver:
        """Equal for the settings of one engine, whose times say something of each other."""
        return self


Chain = tuple[Rewrite, ...]


def chain_name(chain: Chain) -> str:
    return "/".join(rewrite.name for rewrite in chain)


def innermost(chain: Chain, problem: Problem) -> Problem:
    for rewrite in chain:
        problem = rewrite.apply(rewrite.given(problem)).inner
    return problem


def repeats(chain: Chain, problem: Problem) -> int:
    """How often the innermost problem is solved."""
    if not chain:
        return 1
    recipe = chain[0].apply(chain[0].given(problem))
    return sum(isinstance(step, Solve) for step in recipe.steps) * repeats(chain[1:], recipe.inner)


class Candidate(NamedTuple):
    rewrites: Chain
    solver: Solver

    @property
    def name(self) -> str:
        return "/".join(part.name for part in self.parts)

    @property
    def parts(self) -> tuple[Part, ...]:
        return *self.rewrites, self.solver

    def absorbs(self, op: Op) -> bool:
        """Whether it does the op in kernels that it has anyway."""
        first = self.parts[0]
        return isinstance(first, Solver | Transform) and first.absorbs(op)

    def compiles(self, p: Problem, builder: Builder) -> bool:
        with contextlib.suppress(CudnnError, UnsupportedError):
            return self.solver.compiles(innermost(self.rewrites, p), builder)
        return False
