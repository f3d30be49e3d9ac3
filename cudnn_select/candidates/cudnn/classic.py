"""cuDNN's classic algorithms, run by the classic calls."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from ...errors import ArgumentError, UnsupportedError, require
from ...lowlevel import (
    AlgorithmResult,
    Convolution,
    ConvolutionDescriptor,
    FilterDescriptor,
    Handle,
    MathType,
    TensorDescriptor,
    TensorFormat,
)
from ...lowlevel.classic import ALGORITHMS
from ...lowlevel.native import data_type, sum_type
from ...policy import Policy
from ...problem import ROLES, Problem
from ...program.steps import TRANSFORMS, Classic, Program
from ..builder import Builder
from ..kind import Candidate
from ..rewrites.pad import Pad
from . import barred
from .engine import NOT_REPEATABLE, CudnnSolver, as_cudnn_sees, convolution_mode

_NAMES = sorted({name for kind in ALGORITHMS.values() for name in kind.__members__})


def _math_types(problem: Problem, policy: Policy) -> tuple[MathType, ...]:
    """The math types that the policy allows, the usual one first."""
    if problem.number.has_tf32 and not policy.allow_tf32:
        return (MathType.FMA_MATH,)
    if problem.number.double:
        return MathType.DEFAULT_MATH, MathType.FMA_MATH
    return MathType.TENSOR_OP_MATH, MathType.DEFAULT_MATH, MathType.FMA_MATH


def as_classic_sees(problem: Problem) -> Problem:
    """The classic interface pads both sides alike, so other padding is written into a copy."""
    return problem if problem.evenly_padded else Pad().apply(problem).inner


def describe(problem: Problem, builder: Builder, math_type: MathType | None = None) -> Convolution:
    if not isinstance(builder.target, Handle):
        raise UnsupportedError("the classic interface needs a GPU")
    p = as_cudnn_sees(problem)
    require(max(map(p.elements, ROLES)) < 2**31, "the classic interface stops at 2**31 elements")
    order = TensorFormat.NHWC if p.channels_last else TensorFormat.NCHW
    conv = ConvolutionDescriptor(
        [before for before, _ in p.padding],
        p.stride,
        p.dilation,
        mode=convolution_mode(p),
        compute_type=sum_type(data_type(p.dtype)),
        groups=p.groups,
        math_type=_math_types(p, builder.policy)[0] if math_type is None else math_type,
    )
    x, y = (TensorDescriptor(p.shape(role), p.dtype, order) for role in ("x", "y"))
    return Convolution(builder.target, x, FilterDescriptor(p.shape("w"), p.dtype, order), conv, y)


@dataclass(frozen=True)
class ClassicAlgorithm(CudnnSolver):
    algorithm: str
    math_type: MathType | None = None  # None: the usual one under the policy

    @property
    def name(self) -> str:
        suffix = "" if self.math_type is None else f":{self.math_type}"
        return f"classic:{self.algorithm}{suffix}"

    def lower(self, p: Problem, builder: Builder) -> Program:
        members, policy = ALGORITHMS[p.pass_].__members__, builder.policy
        require(self.algorithm in members, f"it is not an algorithm of the {p.pass_} pass")
        algorithm = members[self.algorithm]
        allowed = self.math_type is None or self.math_type in _math_types(p, policy)
        require(allowed, f"{self.math_type} would lower the precision")
        if notes := tuple(note for note in TRANSFORMS if self.algorithm.startswith(note)):
            policy.require_transforms()
        convolution = describe(p, builder, self.math_type)
        size = convolution.workspace_size(p.pass_, algorithm)
        if policy.deterministic:
            rows = [r for r in convolution.get_algorithms(p.pass_) if r.algorithm == algorithm]
            require(any(row.deterministic for row in rows if row.ok), NOT_REPEATABLE)
        step = Classic(p.pass_, convolution, algorithm, size, fusion=p.fusion)
        return Program((step,), size, notes, barred.of_algorithm(p, self.algorithm))

    def stand_in(self, p: Problem, builder: Builder) -> Candidate | None:
        padded = None if p.evenly_padded else Candidate((Pad(),), self)
        return super().stand_in(p, builder) or padded

    @classmethod
    def parse(cls, name: str) -> Self | None:
        kind, _, rest = name.partition(":")
        if kind != "classic":
            return None
        algorithm, _, math_type = rest.partition(":")
        if algorithm not in _NAMES:
            raise ArgumentError(
                f"{name!r} is unknown; after 'classic:' put get, find or one of {_NAMES}"
            )
        if math_type and math_type not in MathType.__members__:
            raise ArgumentError(
                f"{name!r} has an unknown math type; use {list(MathType.__members__)}"
            )
        return cls(algorithm, MathType[math_type] if math_type else None)


def from_results(
    rows: Iterable[AlgorithmResult], problem: Problem, policy: Policy
) -> dict[ClassicAlgorithm, AlgorithmResult]:
    """The rows of Get or Find that can run, in order. A row's math type cannot undo the policy."""
    others = _math_types(problem, policy)[1:]
    found: dict[ClassicAlgorithm, AlgorithmResult] = {}
    for row in rows:
        if row.ok:
            math_type = row.math_type if row.math_type in others else None
            found.setdefault(ClassicAlgorithm(row.algorithm.name, math_type), row)
    return found


def ranked_algorithms(problem: Problem, builder: Builder) -> list[ClassicAlgorithm]:
    rows = describe(as_classic_sees(problem.bare), builder).get_algorithms(problem.pass_)
    return list(from_results(rows, problem, builder.policy))
