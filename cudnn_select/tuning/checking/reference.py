"""What a result should be: a sample of outputs in float64, computed without cuDNN."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from math import prod

import numpy as np

from ...fusion import PLAIN, Border, Fusion, History, Values
from ...fusion.borders import BORDERS
from ...fusion.stored import KINDS
from ...problem import OPERANDS, ROLES, Problem, Role, Shape, ceil_div, dense_strides, in_3d
from ...program.executable import Executable, launch_kernel
from ...program.kernels import THREADS, KernelCall, Source, Wide
from ...program.steps import Kernel, Program
from ...runtime import memory, streams
from ...runtime.context import current_context
from .scratch import over_range, parts_of

_PLAUSIBLE = 64  # outputs are about 1
_SAMPLES = 32, 1024
_PRODUCTS = 16_000_000  # that a sample may cost
_MOST_PAIRS = 2**16  # of outputs and taps along an axis, that are looked through


def _shape(problem: Problem, role: Role) -> Shape:
    shape = problem.shape(role)
    return *shape[:2], *in_3d(shape[2:])


def _strides(problem: Problem, role: Role) -> Shape:
    shape = problem.shape_in_memory(role)
    return dense_strides((*shape[:2], *in_3d(shape[2:])), problem.channels_last)


def _products(p: Problem) -> int:
    """How many terms the reference kernel goes through for one output."""
    return p.k // p.groups * prod(p.kernel) if p.written == "x" else p.terms


@functools.cache
def _places() -> Values:
    """Shares of each axis. Edges and corners, where faults hide, are favoured."""
    kind, anywhere = np.random.default_rng(0).random((2, _SAMPLES[1], 5))
    kind[0], kind[1] = 0, 1
    return np.where(kind < 0.15, 0, np.where(kind > 0.8, 1 - 2**-40, anywhere))


def _with_terms(p: Problem, d: int) -> Values | None:
    """The indices along a space axis of the result whose sums are not empty, unless all are."""
    if p.out_size[d] * p.kernel[d] > _MOST_PAIRS:
        return None
    out, tap = np.indices((p.out_size[d], p.kernel[d]))
    source = out * p.stride[d] + tap * p.dilation[d] - p.padding[d][0]
    index = {"x": source, "w": p.kernel[d] - 1 - tap if p.mirrored else tap, "y": out}[p.written]
    found: Values = np.unique(index[(source >= 0) & (source < p.size[d])])
    return found if len(found) < p.shape(p.written)[2 + d] else None


def sample_indices(problem: Problem) -> tuple[Values, int]:
    """Five indices for each of some outputs, and how many at their head read the first input.

    Complex ones give their two parts in turn.
    """
    shape = np.array(_shape(problem, problem.written))
    count = max(_SAMPLES[0], min(_SAMPLES[1], _PRODUCTS // _products(problem)))
    if is_whole := prod(shape.tolist()) * problem.number.parts <= count:
        indices = np.indices(tuple(shape)).reshape(5, -1).T.repeat(problem.number.parts, 0)
    else:
        indices = np.asarray(_places()[:count] * shape, np.int64)
    reads = np.ones(len(indices), bool)
    for d in range(problem.rank):
        if (wanted := _with_terms(problem, d)) is not None:
            axis = 5 - problem.rank + d
            if len(wanted) and not is_whole:  # much padding would leave few that show anything
                shares = _places()[count // 2 : count, axis]
                indices[count // 2 :, axis] = wanted[(shares * len(wanted)).astype(int)]
            reads &= np.isin(indices[:, axis], wanted)
    return np.concatenate([indices[reads], indices[~reads]]), int(reads.sum())


def _over_terms(
    name: str, p: Problem, samples: int, indices: int, planted: float = 0, history: int = 0
) -> KernelCall:
    pads = tuple(before for before, _ in p.padding)
    groups = [_strides(p, role) for role in ROLES]
    groups += [in_3d(axes) for axes in (p.size, p.out_size, p.kernel, p.stride)]
    groups += [in_3d(pads, 0), in_3d(p.dilation), (p.n, p.c // p.groups, p.k // p.groups, p.c)]
    groups += [(ROLES.index(p.written), p.mirrored, _products(p))]
    border = p.fusion.get(Border) or Border("zeros")
    groups += [(p.number.complex, p.conjugated, p.cropped, BORDERS.index(border.kind))]
    dtypes, parts = zip(
        *(parts_of(p.dtype_of(role)) for role in OPERANDS[p.pass_][:2]), strict=True
    )
    groups += [tuple(0 if each == p.number.real else KINDS.index(each) for each in dtypes)]
    groups += [parts, (indices, (p.fusion.get(History) or History(0)).frames, history)]
    numbers = map(float, (border.fill, border.imaginary_fill, planted))
    fields = *(Wide(value) for group in groups for value in group), *numbers
    grid = samples, min(256, ceil_div(_products(p), 16 * THREADS))
    return KernelCall(Source.beside(__file__, "checks.cu", p.number.real), name, grid, fields)


class Readings:
    """Float64 results that kernels leave on the device, so that one wait fetches them all."""

    def __init__(self) -> None:
        self._values, self._used = np.empty(64 * _SAMPLES[1]), 0
        self._block = memory.allocate(self._values.nbytes, "a sample of outputs")
        streams.set_bytes(self._block.ptr, 0, self._values.nbytes)

    def reserve(self, count: int) -> tuple[int, Values]:
        """Where to write, and the array that holds it after `fetch`."""
        start, self._used = self._used, self._used + count
        assert self._used <= len(self._values)
        return self._block.ptr + 8 * start, self._values[start : self._used]

    def of(self, call: KernelCall, count: int, a: int, b: int = 0) -> Values:
        out, values = self.reserve(count)
        launch_kernel(call, a, b, out)
        return values

    def outliers(self, address: int, dtype: str, count: int, centre: float, scale: float) -> Values:
        """How many outputs are NaN, or too far from `centre` for results of about `scale`."""
        call = over_range("count_outside", dtype, count, scale=_PLAUSIBLE * scale, centre=centre)
        return self.of(call, 1, address)

    def fetch(self) -> None:
        streams.download(self._block.ptr, self._values[: self._used])


class Sample:
    """Some of a problem's outputs. Each method takes device addresses."""

    def __init__(self, problem: Problem, history: int = 0) -> None:
        self._problem, self._history = problem, history
        indices, self.with_terms = sample_indices(problem)
        self._count = len(indices)

        offsets = indices @ np.array(_strides(problem, problem.written))
        parts = problem.number.parts
        places = (
            each * parts + np.arange(self._count) % parts for each in (offsets, indices[:, 1])
        )
        table = np.concatenate([*places, indices.ravel(), [0]])
        self._block = memory.allocate(table.nbytes, "a sample of outputs")
        at = (self._block.ptr + offsets.nbytes * column for column in range(3))
        self._offsets, self._channels, self._indices = at
        self._zero = self._block.ptr + table.nbytes - 8
        streams.upload(self._block.ptr, table)

    def expected(
        self, readings: Readings, a: int, b: int, operands: Mapping[str, int] | None = None
    ) -> Values:
        """The sums. Load ops that have code of their own count if their `operands` are given."""
        p, (out, values) = self._problem, readings.reserve(self._count)
        loads = PLAIN if operands is None else Fusion(load=p.fusion.where(lambda op: op.cuda).load)
        call = _over_terms("reference", p, self._count, self._indices, history=self._history)
        program = Program((Kernel(call, fusion=loads),)).taking(loads)
        executable = Executable(program, current_context())
        more = [(operands or {})[each.name] for each in loads.operands]
        executable.launch(streams.current(), (a, b, out, 0, 0, *more))
        return values

    def outputs(self, readings: Readings, address: int, which: range | None = None) -> Values:
        p, which = self._problem, which or range(self._count)
        pick = over_range("pick", parts_of(p.dtype_of(p.written))[0], len(which))
        return readings.of(pick, len(which), address, self._offsets + 8 * which.start)

    def clear_windows(self, a: int, b: int, which: range) -> None:
        """Write zeros over all that some of these outputs read."""
        indices = self._indices + 5 * 8 * which.start
        launch_kernel(_over_terms("clear_window", self._problem, len(which), indices), a, b)

    def plant(self, a: int, value: float, which: range) -> None:
        """Write `value` into the window of some of these outputs."""
        indices = self._indices + 5 * 8 * which.start
        launch_kernel(_over_terms("plant", self._problem, len(which), indices, value), a)

    def operands(self, readings: Readings, addresses: Mapping[str, int]) -> dict[str, Values]:
        """What each store op reads for these outputs."""
        p, found = self._problem, {}
        for name, per, dtype, _ in (each for op in p.fusion.store for each in op.operands):
            if per == "statistic":
                continue
            count = 1 if per == "tensor" else self._count
            pick = over_range("pick", parts_of(dtype or p.dtype)[0], count)
            places = {"tensor": self._zero, "channel": self._channels, "element": self._offsets}
            found[name] = readings.of(pick, count, addresses[name], places[per])
        return found


def relative_error(actual: Values, expected: Values) -> float:
    """The L2 error, or half the worst single one if that is more; infinite if there is a NaN.

    Outputs are of size 1, so the floors keep a few that happen to cancel from deciding it.
    """
    difference = np.abs(actual - expected)
    if not np.isfinite(difference).all():
        return math.inf
    overall = np.linalg.norm(difference) / max(float(np.linalg.norm(expected)), 1)
    return float(max(overall, difference.max() / 2 / max(np.abs(expected).max(), 1)))
