"""Winograd as candidates: a solver around cuBLAS, and a rewrite around any solver."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, Self

from ...errors import UnsupportedError, require
from ...fusion import Blended, Border, Gain, History, Op, OutputPitch, Pitch, Statistics
from ...lowlevel.cublas import Matrix, Product
from ...problem import ALIGNMENT, OPERANDS, ROLES, Problem, Shape
from ...program.around import Lower
from ...program.kernels import INDEX_LIMIT
from ...program.steps import OUT, A, B, Blas, Program, Step
from .. import estimate
from ..builder import Builder
from ..kind import Chain, Part, Solver, Transform
from ..rewrites.recipe import Place, Recipe, Solve
from ..rewrites.split import Split
from ..rewrites.transpose import Transpose
from .slabs import HALF, Slabs
from .steps import Steps

_MIB = 2**20
_BLAS_WORKSPACE = _MIB
_FEWEST_CHANNELS, _FEWEST_OPERATIONS = 64, 4e9  # below these the direct sum is always faster
_OF_PEAK = 0.7  # for cuBLAS
_IN_REACH = 1.1  # of the direct sum's likely time
_MARGIN = 3  # over its estimate


def _require_able(p: Problem, builder: Builder) -> None:
    builder.policy.require_transforms()
    require(builder.hardware.capability >= 80, "it needs a GPU of compute capability 8.0 or more")
    is_tf32 = p.dtype == "float32" and builder.policy.allow_tf32
    require(p.number.narrow or is_tf32, "it needs 16-bit tensors, or TF32")
    require(not (refusal := _refusal(p)), refusal)


def _refusal(p: Problem) -> str:
    if p.written == "w":
        return "it has no filter gradient"
    if p.groups > 1 or max(p.stride + p.dilation) > 1 or p.c % 8 or p.k % 8:
        return "it needs one group, no stride or dilation, and channels in 8s"
    if not p.channels_last:
        return "it needs channels last; put transpose/ first"
    pitches = (p.shape_in_memory(role)[1] * p.itemsize for role in ("x", "y"))
    if p.alignment < ALIGNMENT or any(each % ALIGNMENT for each in pitches):
        return f"its tensors must be aligned to {ALIGNMENT} bytes"
    if max(p.n * prod(p.with_padding_inside().size), p.elements("w")) >= INDEX_LIMIT:
        return "it stops at 2**31 pixels; split the batch first"
    return ""


def is_wide(p: Problem) -> bool:
    """Whether it is of the kind and size that the transform can speed up."""
    is_large = min(p.c, p.k) >= _FEWEST_CHANNELS and p.flops >= _FEWEST_OPERATIONS
    return is_large and 3 in p.kernel and not _refusal(p)


def _slab_mebibytes(p: Problem, policy_room: int | None, frugal: bool) -> int:
    """Each slab costs several launches, and another read of the transformed weights."""
    most = min(2**30, max(2**28, p.traffic)) if frugal else 2**30
    if policy_room is not None:
        most = min(most, policy_room - 5 * p.nbytes("w") - 2 * _BLAS_WORKSPACE)
    return 1 << max(1, most // _MIB).bit_length() - 1


@dataclass(frozen=True)
class _Tiles(Part):
    """A `tile` of 2 or 4 outputs along one or two axes, in slabs of so many `mebibytes`."""

    tile: Shape
    mebibytes: int

    kind, template = "winograd", "winograd{tile}s{mebibytes}"
    limits: ClassVar = {"tile": (1, 2, 4)}
    absorbed = Blended, Gain, Statistics, Pitch, OutputPitch, History
    joins: ClassVar[bool]

    @classmethod
    def absorbs(cls, op: Op) -> bool:
        is_copied = isinstance(op, Border) and op.kind != "constant"
        return is_copied or bool(op.cuda) or super().absorbs(op)

    @property
    def is_sound(self) -> bool:
        return sum(m > 1 for m in self.tile) in (1, 2)

    def slabs(self, p: Problem) -> Slabs:
        return Slabs(p, self.tile, self.mebibytes * _MIB, self.joins)

    def overhead(self, p: Problem, builder: Builder) -> float:
        """The likely time of all but the products."""
        _require_able(p, builder)
        slabs, (read, _, written) = self.slabs(p), OPERANDS[p.pass_]
        count = len(slabs.origins)
        sides = zip((read, written), slabs.sizes, strict=True)
        moving = (
            estimate.of_a_pass(p.nbytes(role) / count + size, builder) for role, size in sides
        )
        weights = estimate.of_a_pass(p.nbytes("w") + slabs.weights_size, builder)
        return count * sum(moving) + weights + 2 * estimate.of_a_pass(0, builder)

    @classmethod
    def fitting(cls, p: Problem, builder: Builder, axes: int, m: int) -> Iterator[Self]:
        """With tiles of `m` along so many axes."""
        size = _slab_mebibytes(p, builder.policy.workspace_limit, builder.policy.frugal)
        able = [axis for axis in reversed(range(p.rank)) if p.kernel[axis] == 3]
        for chosen in itertools.combinations(able, axes):
            yield cls(tuple(m if axis in chosen else 1 for axis in range(p.rank)), size)


@dataclass(frozen=True)
class Winograd(_Tiles, Solver):
    example = "winograd1x4x4s512"
    joins = True

    def lower(self, p: Problem, builder: Builder) -> Program:
        _require_able(p, builder)
        slabs = self.slabs(p)
        (c, *_), (k, *_), depth = (
            slabs.source,
            slabs.target,
            slabs.source[0] * prod(slabs.left_taps),
        )
        (read, written), (from_step, to_step) = map(prod, slabs.rows), slabs.periods
        product = Product(
            written // to_step,
            k,
            depth,
            slabs.planes,
            Matrix(from_step * c, 1, read * c),
            Matrix(1, depth, k * depth),
            Matrix(to_step * k, 1, written * k),
        )
        first = Blas(product, "float16", "float16", False, _BLAS_WORKSPACE)
        steps = (
            replace(first, a=A.plus(row * c * HALF), out=OUT.plus(row * k * HALF))
            for row in range(to_step)
        )
        return Steps(slabs, Program(tuple(steps), _BLAS_WORKSPACE)).program()

    def estimate(self, p: Problem, builder: Builder) -> float:
        overhead, slabs = self.overhead(p, builder), self.slabs(p)
        (from_step, launches), (read, written) = slabs.periods, slabs.sizes
        taps = prod(slabs.left_taps)
        moved = read * taps / from_step + written / launches + slabs.weights_size
        operations = written / launches * taps * slabs.source[0]
        arithmetic = operations / (_OF_PEAK * builder.hardware.rate("float16", False))
        one = max(
            estimate.of_a_pass(moved, builder), arithmetic + 2 * estimate.of_a_pass(0, builder)
        )
        return overhead + len(slabs.origins) * launches * one

    def bound(self, p: Problem, notes: Collection[str], builder: Builder) -> float:
        return _MARGIN * self.estimate(p, builder)

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Winograd]:
        if not (is_wide(p) and all(isinstance(each, Transpose | Split) for each in rewrites)):
            return
        times, axes = dict[Winograd, float](), min(2, p.kernel.count(3))
        for each in (each for m in (4, 2) for each in cls.fitting(p, builder, axes, m)):
            with contextlib.suppress(UnsupportedError):
                times[each] = each.estimate(p, builder)
        most = _IN_REACH * min([estimate.by_a_library(p, builder), *times.values()])
        yield from sorted((each for each in times if times[each] < most), key=times.__getitem__)[:2]


@dataclass(frozen=True)
class WinogradAround(_Tiles, Transform):
    """Along one axis it halves the products, and moves far less than along two."""

    example = "winograd4x1x1s512"
    joins = False

    def apply(self, p: Problem) -> Recipe:
        require(not (refusal := _refusal(p)), refusal)
        slabs = self.slabs(p)
        one = Solve(slabs.inner, {role: Place(role) for role in ROLES})
        return Recipe((one,) * (slabs.planes * len(slabs.origins)), {})

    def around(self, p: Problem, builder: Builder, lower: Lower) -> Program:
        _require_able(p, builder)
        slabs, steps = self.slabs(p), list[Step]()
        one = lower(slabs.inner)
        a, b, out = map(slabs.inner.nbytes, OPERANDS["forward"])
        for plane in range(slabs.planes):
            steps += one.placed(A.plus(plane * a), B.plus(plane * b), OUT.plus(plane * out))
        return Steps(slabs, replace(one, steps=tuple(steps))).program()

    @classmethod
    def offer(cls, p: Problem, builder: Builder) -> Iterator[Chain]:
        last = p.replace(channels_last=True)
        if builder.policy.takes_transforms and is_wide(last):
            options = []
            for each in cls.fitting(last, builder, 1, 4):
                with contextlib.suppress(UnsupportedError):
                    options.append((estimate.rewritten((each,), last, builder)[0], each))
            for _, each in sorted(options, key=lambda pair: pair[0])[:1]:
                yield (each,) if p.channels_last else (Transpose(), each)
