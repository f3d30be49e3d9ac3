"""What a result should be: a sample of outputs in float64, computed without cuDNN."""

from __future__ import annotations

import functools
import math
from math import prod
from typing import Any

import numpy as np

from ...dtypes import DTYPES
from ...problem import ROLES, Problem, Role, Shape, ceil_div, dense_strides, in_3d
from ...program.epilogue import Epilogue
from ...program.executable import launch_kernel
from ...program.kernels import THREADS, KernelCall, Source, Wide
from ...runtime import memory, streams
from .scratch import over_range

Values = np.ndarray[Any, Any]

_PLAUSIBLE = 64  # outputs are about 1
_SAMPLES = 32, 1024
_PRODUCTS = 16_000_000  # that a sample may cost
_MOST_PAIRS = 2**16  # of outputs and taps along an axis, that are looked through


def _shape(problem: Problem, role: Role) -> Shape:
    shape = problem.shape(role)
    return *shape[:2], *in_3d(shape[2:])


def _strides(problem: Problem, role: Role) -> Shape:
    return dense_strides(_shape(problem, role), problem.channels_last)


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


def _over_terms(name: str, p: Problem, samples: int) -> KernelCall:
    pads = tuple(before for before, _ in p.padding)
    groups = [_strides(p, role) for role in ROLES]
    groups += [in_3d(axes) for axes in (p.size, p.out_size, p.kernel, p.stride)]
    groups += [in_3d(pads, 0), in_3d(p.dilation), (p.n, p.c // p.groups, p.k // p.groups)]
    groups += [(ROLES.index(p.written), p.mirrored, _products(p))]
    groups += [(p.number.complex, p.conjugated, p.cropped)]
    fields = tuple(Wide(value) for group in groups for value in group)
    grid = samples, min(256, ceil_div(_products(p), 16 * THREADS))
    return KernelCall(Source.beside(__file__, "checks.cu", p.number.real), name, grid, fields)


class Readings:
    """Float64 results that kernels leave on the device, so that one wait fetches them all."""

    def __init__(self) -> None:
        self._values, self._used = np.empty(32 * _SAMPLES[1]), 0
        self._block = memory.allocate(self._values.nbytes, "a sample of outputs")
        streams.set_bytes(self._block.ptr, 0, self._values.nbytes)

    def of(
        self, call: KernelCall, count: int, a: int, b: int = 0, bias: int = 0, **rest: Epilogue
    ) -> Values:
        """Launch a kernel. The array that is returned holds its results after `fetch`."""
        start, self._used = self._used, self._used + count
        assert self._used <= len(self._values)
        launch_kernel(call, a, b, self._block.ptr + 8 * start, bias, **rest)
        return self._values[start : self._used]

    def outliers(self, address: int, dtype: str, count: int, centre: float, scale: float) -> Values:
        """How many outputs are NaN, or too far from `centre` for results of about `scale`."""
        bounds = Epilogue(_PLAUSIBLE * scale, centre)
        return self.of(over_range("count_outside", dtype, count), 1, address, epilogue=bounds)

    def fetch(self) -> None:
        streams.download(self._block.ptr, self._values[: self._used])


class Sample:
    """Some of a problem's outputs. Each method takes device addresses."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        indices, self.with_terms = sample_indices(problem)
        self._count = len(indices)
        self._reference = _over_terms("reference", problem, self._count)
        self._pick_bias = over_range("pick", DTYPES[problem.bias_dtype].real, self._count)
        offsets = indices @ np.array(_strides(problem, problem.written))
        parts = problem.number.parts
        places = (
            each * parts + np.arange(self._count) % parts for each in (offsets, indices[:, 1])
        )
        table = np.concatenate([*places, indices.ravel()])
        self._block = memory.allocate(table.nbytes, "a sample of outputs")
        at = (self._block.ptr + offsets.nbytes * column for column in range(3))
        self._offsets, self._channels, self._indices = at
        streams.upload(self._block.ptr, table)

    def expected(self, readings: Readings, a: int, b: int) -> Values:
        return readings.of(self._reference, self._count, a, b, self._indices)

    def outputs(self, readings: Readings, address: int, which: range | None = None) -> Values:
        p, which = self._problem, which or range(self._count)
        pick = over_range("pick", DTYPES[p.dtype_of(p.written)].real, len(which))
        return readings.of(pick, len(which), address, self._offsets + 8 * which.start)

    def clear_windows(self, a: int, b: int, which: range) -> None:
        """Write zeros over all that some of these outputs read."""
        call = _over_terms("clear_window", self._problem, len(which))
        launch_kernel(call, a, b, bias=self._indices + 5 * 8 * which.start)

    def plant(self, a: int, value: float, which: range) -> None:
        """Write `value` into the window of some of these outputs."""
        call = _over_terms("plant", self._problem, len(which))
        launch_kernel(call, a, bias=self._indices + 5 * 8 * which.start, epilogue=Epilogue(value))

    def biases(self, readings: Readings, address: int) -> Values:
        return readings.of(self._pick_bias, self._count, address, self._channels)


def relative_error(actual: Values, expected: Values) -> float:
    """The L2 error, or half the worst single one if that is more; infinite if there is a NaN.

    Outputs are of size 1, so the floors keep a few that happen to cancel from deciding it.
    """
    difference = np.abs(actual - expected)
    if not np.isfinite(difference).all():
        return math.inf
    overall = np.linalg.norm(difference) / max(float(np.linalg.norm(expected)), 1)
    return float(max(overall, difference.max() / 2 / max(np.abs(expected).max(), 1)))
