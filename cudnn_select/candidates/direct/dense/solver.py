"""The dense kernels as candidates: which problems they take, and which tiles are worth timing."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar, TypeVar

from ....errors import UnsupportedError, require
from ....fusion import (
    PLAIN,
    Blended,
    Gain,
    Gate,
    OutputPitch,
    Pitch,
    Shortcut,
    Statistics,
    Unrounded,
)
from ....problem import ALIGNMENT, OPERANDS, Problem, Shape
from ....program.kernels import is_small
from ....program.statistics import PART_BYTES, samples_of, with_statistics_after, with_totals
from ....program.steps import OUT, RESIDUAL, SPREADS_NAN, WORKSPACE, A, B, Kernel, Program
from ....program.sums import summed
from ....runtime.hardware import Hardware
from ... import estimate
from ...builder import Builder
from ...kind import Chain, Solver, Trait, Transform
from ...rewrites.split import Split
from ...rewrites.transpose import Transpose
from ...rewrites.weights import Weights, summed_channels_last
from . import correlation, data, shapes
from .correlation import Correlation, View
from .data import DataLaunch
from .gradient import FilterLaunch

Launch = TypeVar("Launch", DataLaunch, FilterLaunch)

_UNDER_LOAD = 0.82  # of the clock; busy tensor cores meet the power limit
_START = 2.5e-6  # seconds until the first stage has arrived
_FEWEST_OPERATIONS = 2e8  # below this a launch takes longer than any kernel
_MOST_PHASES = 8
_USUAL = 0.9  # of its clocks, as a layer's usual shape is ranked
_IN_REACH = 1.25  # of cuDNN's likely time
_ENABLING = Transpose, Split, Transform  # the rewrites that bring a problem within its reach
_NOTES = ("TENSOR_CORE",)


def has_wgmma(hardware: Hardware) -> bool:
    return hardware.capability == 90


def _refusal(p: Problem, builder: Builder) -> str:
    if not has_wgmma(builder.hardware):
        return "it needs a GPU of compute capability 9.0"
    if p.groups > 1 or p.c % 8 or p.k % 8 or not is_small(p):
        return "it needs one group, channels in 8s, and tensors of under 2**31 elements"
    pitches = (p.shape_in_memory(role)[1] * p.itemsize for role in ("x", "y"))
    if p.alignment < ALIGNMENT or any(each % ALIGNMENT for each in pitches):
        return f"its tensors must be aligned to {ALIGNMENT} bytes"
    if p.written == "x" and prod(p.stride) > _MOST_PHASES:
        return f"its backward-data takes strides whose product is at most {_MOST_PHASES}"
    if OutputPitch in p.fusion and not p.channels_last:
        return "a slice needs channels last"
    if p.number.narrow:
        return "" if p.channels_last else "it needs 16-bit tensors with channels last"
    if p.dtype != "float32" or not builder.policy.allow_tf32:
        return "it needs 16-bit tensors, or TF32"
    if p.channels_last:
        return "its filter gradient in TF32 needs channels first" if p.written == "w" else ""
    read = (role for role in OPERANDS[p.pass_][:2] if role != "w")
    if any(correlation.flattened(p).shape(role)[-1] % 4 for role in read):
        return f"with channels first, the rows that it reads must be multiples of {ALIGNMENT} bytes"
    return ""


def _restated(p: Problem) -> Weights | None:
    """Its weights, if not the caller's. TF32 needs their summed channels to lie last."""
    if p.number.narrow or (p.written != "x" and (p.channels_last or max(p.kernel) == 1)):
        return None
    return summed_channels_last(p)


def _correlations(p: Problem) -> list[Correlation]:
    p = correlation.flattened(p)
    copy = _restated(p)
    weights = View.of(copy.inner if copy else p.replace(channels_last=True), "w")
    if p.written != "x":
        return [correlation.forward(p, weights)]
    return correlation.backward(p, weights.swapped() if copy else weights)


def _with_most_taps(work: Correlation, make: Callable[[int], Launch]) -> Launch:
    """A window holds all rows of taps if those overlap and fit, and otherwise one."""
    if work.taps[1] > 1:
        with contextlib.suppress(UnsupportedError):
            if (launch := make(work.taps[1])).window.box[1] < work.taps[1] * launch.window.tile[1]:
                return launch
    return make(1)


@dataclass(frozen=True)
class Dense(Solver):
    """A block takes a `tile` of pixels, `columns` channels of y or dx, and `depth` of the rest."""

    tile: Shape  # its width and its height
    columns: int
    depth: int

    kind, template, example = "dense", "dense{tile}n{columns}d{depth}", "dense16x16n64d32"
    limits: ClassVar = {"columns": range(16, 257, 16), "depth": range(8, 257, 8)}
    absorbed = Blended, Unrounded, Pitch, OutputPitch, Gain, Shortcut, Gate, Statistics
    traits = Trait.CLOSE

    @property
    def is_sound(self) -> bool:
        return len(self.tile) == 2 and self.tile[0] % 8 == 0

    def _data(self, work: Correlation, p: Problem, hardware: Hardware) -> DataLaunch:
        stated = work, self.tile, self.columns, self.depth
        return _with_most_taps(work, lambda taps: DataLaunch.of(*stated, taps, p.fusion, hardware))

    def _filter(self, work: Correlation, hardware: Hardware) -> FilterLaunch:
        stated = work, self.tile, self.columns, self.depth
        return _with_most_taps(work, lambda taps: FilterLaunch.of(*stated, taps, hardware))

    def clocks(self, works: list[Correlation], p: Problem, hardware: Hardware) -> float:
        if p.written == "w":
            return self._filter(works[0], hardware).clocks
        return sum(self._data(work, p, hardware).clocks for work in works)

    def estimate(self, p: Problem, builder: Builder) -> float:
        works, hardware = _correlations(p), builder.hardware
        busy = self.clocks(works, p, hardware) / (_UNDER_LOAD * hardware.clock)
        launch = estimate.of_a_pass(0, builder)
        moving = estimate.of_a_pass(p.traffic, builder) - launch
        others = 2 if p.written == "w" else _restated(p) is not None
        return len(works) * (launch + _START) + others * launch + max(busy, moving)

    def lower(self, p: Problem, builder: Builder) -> Program:
        require(not (refusal := _refusal(p, builder)), refusal)
        if p.written == "w":
            return self._lower_filter(p, builder.hardware)
        if Statistics in p.fusion and not data.is_staged(p.dtype, p.fusion):
            return with_statistics_after(lambda rest: self.lower(rest, builder), p)
        launches = [self._data(work, p, builder.hardware) for work in _correlations(p)]
        copy, samples = _restated(p), samples_of(correlation.flattened(p))
        steps = [Kernel(copy.inward(), a=B, out=WORKSPACE)] if copy else []
        # Each launch has a part of the statistics for each of a sample's tiles.
        parts, done = sum(prod(each.window.counts) for each in launches) // samples, 0
        for launch in launches:
            work, own = launch.window.work, prod(launch.window.counts) // samples
            start = work.target.offset * p.itemsize
            steps.append(
                Kernel(
                    launch.call(parts - own if samples > 1 else 0),
                    b=(WORKSPACE if copy else B).plus(work.weights.offset * p.itemsize),
                    out=OUT.plus(start),
                    residual=RESIDUAL.plus(start),
                    sums=WORKSPACE.plus(done * work.target.shape[1] * PART_BYTES),
                    fusion=p.fusion.without(Pitch, OutputPitch, Statistics),
                )
            )
            done += own
        program = Program(tuple(steps), p.nbytes("w") if copy else 0, _NOTES)
        return with_totals(program, p, parts) if Statistics in p.fusion else program

    def _lower_filter(self, p: Problem, hardware: Hardware) -> Program:
        require(p == p.core, "its filter gradient takes only blended ops")
        launch = self._filter(_correlations(p)[0], hardware)
        # Beyond the edge of dy a tile has zeros, and those meet pixels of x.
        notes = (*_NOTES, SPREADS_NAN) if launch.window.overhangs else _NOTES
        first = Kernel(launch.call(), out=WORKSPACE)
        if not (copy := _restated(p)):
            return summed(first, p.dtype_of("w"), p.elements("w"), launch.parts, p.fusion, notes)
        # The parts have channels last, so that each warp writes whole sectors.
        sums = summed(first, p.dtype, p.elements("w"), launch.parts, PLAIN, notes)
        total = WORKSPACE.plus(sums.workspace)
        last = Kernel(copy.outward(), a=total, fusion=p.fusion)
        return Program((*sums.placed(A, B, total), last), total.offset + p.nbytes("w"), notes)

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Dense]:
        """Each takes seconds to compile, so those that are well behind cuDNN are left out."""
        has_its_order = p.channels_last or p.written == "w"
        is_needed = all(isinstance(each, _ENABLING) and has_its_order for each in rewrites)
        if is_needed and p.flops >= _FEWEST_OPERATIONS and not _refusal(p, builder):
            most = _IN_REACH * estimate.by_a_library(p, builder)
            count = 1 if rewrites else 2 if builder.policy.frugal else 3
            likeliest = ranked(p, builder.hardware)[:count]
            yield from (each for each in likeliest if each.estimate(p, builder) < most)


def _clocks(p: Problem, hardware: Hardware) -> dict[Dense, float]:
    """Of the shapes that can run."""
    found: dict[Dense, float] = {}
    with contextlib.suppress(UnsupportedError):
        works = _correlations(p)
        for each in itertools.starmap(Dense, shapes.worth_weighing(works[0], p)):
            with contextlib.suppress(UnsupportedError):
                found[each] = each.clocks(works, p, hardware)
    return found


@functools.lru_cache(1024)
def _usual(layer: Problem, hardware: Hardware) -> Dense | None:
    """The best for a layer at a size that every tile divides, or nearly."""
    outputs = {1: (2**18,), 2: (768, 768), 3: (4, 384, 384)}[layer.rank]
    axes = zip(outputs, layer.stride, layer.span, strict=True)
    size = tuple((count - 1) * stride + span for count, stride, span in axes)
    found = _clocks(layer.replace(n=8, size=size), hardware)
    return min(found, key=found.__getitem__, default=None)


@functools.lru_cache(1024)
def ranked(p: Problem, hardware: Hardware) -> list[Dense]:
    """Likeliest first. The layer's usual shape has a lead, so that few sizes compile another."""
    found = _clocks(p, hardware)
    if found and (usual := _usual(p.sizeless, hardware)):
        with contextlib.suppress(UnsupportedError):
            found[usual] = _USUAL * usual.clocks(_correlations(p), p, hardware)
    return sorted(found, key=found.__getitem__)
