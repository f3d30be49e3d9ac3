"""What a result should be: a sample of outputs in float64, computed without cuDNN."""

from __future__ import annotations

import math
from math import prod
from typing import Any

import numpy as np

from ...problem import OPERANDS, ROLES, Problem, Role, Shape, ceil_div, dense_strides, in_3d
from ...program.epilogue import PLAIN, Epilogue
from ...program.executable import launch_kernel
from ...program.kernels import THREADS, KernelCall, Source, Wide
from ...runtime import memory, streams
from .scratch import over_range

Values = np.ndarray[Any, Any]

_PLAUSIBLE = 64  # outputs are about 1
_SAMPLES = 32, 1024
_PRODUCTS = 16_000_000  # that a sample may cost


def _shape(problem: Problem, role: Role) -> Shape:
    shape = problem.shape(role)
    return *shape[:2], *in_3d(shape[2:])


def _strides(problem: Problem, role: Role) -> Shape:
    return dense_strides(_shape(problem, role), problem.channels_last)


def _products(p: Problem) -> int:
    """How many terms the reference kernel goes through for one output."""
    return p.k // p.groups * prod(p.kernel) if p.written == "x" else p.terms


def sample_indices(problem: Problem) -> Values:
    """Five indices for each of some outputs. Edges and corners, where faults hide, are favoured."""
    shape = np.array(_shape(problem, problem.written))
    count = max(_SAMPLES[0], min(_SAMPLES[1], _PRODUCTS // _products(problem)))
    if prod(shape.tolist()) <= count:
        return np.indices(tuple(shape)).reshape(5, -1).T
    generator = np.random.default_rng(0)
    kind = generator.random((count, 5))
    kind[0], kind[1] = 0, 1
    anywhere = (generator.random((count, 5)) * shape).astype(np.int64)
    return np.where(kind < 0.15, 0, np.where(kind > 0.8, shape - 1, anywhere))


def reference_kernel(p: Problem, samples: int) -> KernelCall:
    pads = tuple(before for before, _ in p.padding)
    groups = [_strides(p, role) for role in ROLES]
    groups += [in_3d(axes) for axes in (p.size, p.out_size, p.kernel, p.stride)]
    groups += [in_3d(pads, 0), in_3d(p.dilation), (p.n, p.c // p.groups, p.k // p.groups)]
    groups += [(ROLES.index(p.written), p.mirrored, _products(p))]
    fields = tuple(Wide(value) for group in groups for value in group)
    grid = samples, min(256, ceil_div(_products(p), 16 * THREADS))
    return KernelCall(Source.beside(__file__, "checks.cu", p.dtype), "reference", grid, fields)


class Sample:
    """Some of a problem's outputs. Each method takes device addresses, and waits for the GPU."""

    def __init__(self, problem: Problem) -> None:
        indices = sample_indices(problem)
        self._dtype, self._count = problem.dtype, len(indices)
        self._reference = reference_kernel(problem, self._count)
        offsets = indices @ np.array(_strides(problem, problem.written))
        table = np.concatenate([offsets, offsets, indices[:, 1], indices.ravel()])
        self._block = memory.allocate(table.nbytes, "a sample of outputs")
        at = (self._block.ptr + offsets.nbytes * column for column in range(4))
        self._results, self._offsets, self._channels, self._indices = at
        streams.upload(self._block.ptr, table)

    def expected(self, a: int, b: int) -> Values:
        streams.set_bytes(self._results, 0, 8 * self._count)
        launch_kernel(self._reference, a, b, self._results, self._indices)
        return streams.download(self._results, self._count)

    def _pick(self, address: int, offsets: int) -> Values:
        launch_kernel(over_range("pick", self._dtype, self._count), address, offsets, self._results)
        return streams.download(self._results, self._count)

    def outputs(self, address: int) -> Values:
        return self._pick(address, self._offsets)

    def biases(self, address: int) -> Values:
        return self._pick(address, self._channels)


def relative_error(actual: Values, expected: Values) -> float:
    """The L2 error, or half the worst single one if that is more; infinite if there is a NaN.

    Outputs are of size 1, so the floors keep a few that happen to cancel from deciding it.
    """
    difference = np.abs(actual - expected)
    if not np.isfinite(difference).all():
        return math.inf
    overall = np.linalg.norm(difference) / max(float(np.linalg.norm(expected)), 1)
    return float(max(overall, difference.max() / 2 / max(np.abs(expected).max(), 1)))


def dependents(p: Problem, where: Shape) -> tuple[int, int]:
    """The offset of an element of the first input, and how many outputs depend on it."""
    role = OPERANDS[p.pass_][0]
    count = (p.k if role == "x" else p.c) // p.groups
    for d, at in enumerate(where[2:]):
        reaches = [tap * p.dilation[d] - p.padding[d][0] for tap in range(p.kernel[d])]
        if role == "x":
            outputs = (divmod(at - reach, p.stride[d]) for reach in reaches)
            count *= sum(not rest and 0 <= out < p.out_size[d] for out, rest in outputs)
        else:
            count *= sum(0 <= at * p.stride[d] + reach < p.size[d] for reach in reaches)
    return sum(i * step for i, step in zip(where, p.strides(role), strict=True)), count


def tally(name: str, dtype: str, addresses: list[int], count: int, bounds: Epilogue = PLAIN) -> int:
    """What a counting kernel finds in `count` elements at each address."""
    counter = memory.allocate(8, "a counter")
    streams.set_bytes(counter.ptr, 0, 8)
    for address in addresses:
        launch_kernel(over_range(name, dtype, count), address, out=counter.ptr, epilogue=bounds)
    return int(streams.download(counter.ptr, 1)[0])


def count_outside(address: int, dtype: str, count: int, centre: float, scale: float = 1) -> int:
    """How many outputs are NaN, or too far from `centre` for results of about `scale`."""
    return tally("count_outside", dtype, [address], count, Epilogue(_PLAUSIBLE * scale, centre))
