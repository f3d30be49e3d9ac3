"""Decides whether a candidate's output can be trusted."""

from __future__ import annotations

from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ..candidates.base import Launch, trial_scalars
from ..candidates.rewrites.cells import in_3d
from ..policy import Policy
from ..problem import OPERANDS, ROLES, Problem, Role, Shape, ceil_div, dense_strides
from ..runtime import memory, streams
from ..runtime.kernels import THREADS, KernelCall, Source, Wide
from .scratch import CHECKS, GUARD, POISON, Scratch, input_scale, over_range

Values = np.ndarray[Any, Any]

#: The relative L2 error against float64 that a right result stays under.
TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "tf32": 3e-3, "float16": 5e-3, "bfloat16": 3e-2}
_PLAUSIBLE = 64  # outputs are about 1
_MARK = 1024  # an old value that no new one comes near
_MOST_SAMPLES = 1024


def tolerance(dtype: str, allow_tf32: bool) -> float:
    return TOLERANCE["tf32" if dtype == "float32" and allow_tf32 else dtype]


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
    count = max(32, min(_MOST_SAMPLES, 50_000_000 // _products(problem)))
    generator = np.random.default_rng(0)
    kind = generator.random((count, 5))
    kind[0], kind[1] = 0, 1
    anywhere = generator.integers(0, shape, (count, 5))
    return np.unique(np.where(kind < 0.15, 0, np.where(kind > 0.8, shape - 1, anywhere)), axis=0)


def reference_kernel(p: Problem, samples: int) -> KernelCall:
    pads = in_3d(tuple(before for before, _ in p.padding), 0)
    groups = [
        *(_strides(p, role) for role in ROLES),
        *(*map(in_3d, (p.size, p.out_size, p.kernel, p.stride)), pads, in_3d(p.dilation)),
        (p.n, p.c // p.groups, p.k // p.groups, ROLES.index(p.written), p.mirrored, _products(p)),
    ]
    fields = tuple(Wide(value) for group in groups for value in group)
    grid = samples, min(256, ceil_div(_products(p), 32 * THREADS))
    return KernelCall(Source(CHECKS, p.dtype), "reference", grid, fields)


class Sample:
    """Some outputs of a problem, computed in float64 without cuDNN from the inputs' addresses."""

    def __init__(self, problem: Problem, a: int, b: int) -> None:
        self._dtype, indices = problem.dtype, sample_indices(problem)
        self._count = count = len(indices)
        self._block = memory.allocate(8 * 8 * count, "a sample of outputs")
        at = [self._block.ptr + 8 * count * column for column in range(4)]
        self._results, self._offsets, self._channels, where = at
        offsets = indices @ np.array(_strides(problem, problem.written))
        table = np.concatenate([np.zeros(count, np.int64), offsets, indices[:, 1], indices.ravel()])
        streams.upload(self._block.ptr, table)
        reference_kernel(problem, count).bind()(streams.current(), a, b, self._results, where)
        self.expected = streams.download(self._results, count)

    def _pick(self, address: int, offsets: int) -> Values:
        launch = over_range("pick", self._dtype, self._count).bind()
        launch(streams.current(), address, offsets, self._results, 0)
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
        return float("inf")
    overall = np.linalg.norm(difference) / max(float(np.linalg.norm(expected)), 1)
    return float(max(overall, difference.max() / 2 / max(np.abs(expected).max(), 1)))


def dependents(p: Problem) -> tuple[int, int]:
    """The offset of one central element of the first input, and how many outputs depend on it."""
    role = OPERANDS[p.pass_][0]
    centre = [size // 2 for size in p.shape(role)[2:]]
    count = (p.k if role == "x" else p.c) // p.groups
    for d, at in enumerate(centre):
        reaches = [tap * p.dilation[d] - p.padding[d][0] for tap in range(p.kernel[d])]
        if role == "x":
            outputs = (divmod(at - reach, p.stride[d]) for reach in reaches)
            count *= sum(not rest and 0 <= out < p.out_size[d] for out, rest in outputs)
        else:
            count *= sum(0 <= at * p.stride[d] + reach < p.size[d] for reach in reaches)
    return sum(i * step for i, step in zip(centre, p.strides(role)[2:], strict=True)), count


def _count(name: str, dtype: str, addresses: list[int], count: int, **scalars: float) -> int:
    counter = memory.allocate(8, "a counter")
    streams.set_bytes(counter.ptr, 0, 8)
    launch = over_range(name, dtype, count).bind(**scalars)
    for address in addresses:
        launch(streams.current(), address, 0, counter.ptr, 0)
    return int(streams.download(counter.ptr, 1)[0])


def count_outside(address: int, dtype: str, count: int, centre: float, scale: float = 1) -> int:
    """How many outputs are NaN, or too far from `centre` for results of about `scale`."""
    return _count("count_outside", dtype, [address], count, alpha=_PLAUSIBLE * scale, beta=centre)


class Checker:
    """Runs candidates on scratch tensors whose right result is known, whatever the caller has."""

    def __init__(self, scratch: Scratch, policy: Policy) -> None:
        self._scratch, self._policy, self._problem = scratch, policy, scratch.problem

    @cached_property
    def _sample(self) -> Sample:
        return Sample(self._problem, self._scratch.a.address, self._scratch.b.address)

    def _run_and_count_implausible(self, launch: Launch) -> int:
        scratch, p = self._scratch, self._problem
        scratch.workspace(launch.workspace).poison(launch.workspace)
        scratch.out.poison()
        if p.accumulates:
            scratch.fill(scratch.out, 0, 0, _MARK)
        scratch.caller(launch)()
        centre = _MARK * trial_scalars(p)[1]
        return count_outside(scratch.out.address, p.dtype, p.elements(p.written), centre)

    def fault(self, launch: Launch) -> str | None:
        """What is wrong with a launch prepared for the trial scalars, if anything is."""
        scratch, p = self._scratch, self._problem
        (alpha, beta), out = trial_scalars(p), scratch.out.address
        expected = self._sample.expected
        if p.bias:
            expected = expected + self._sample.biases(scratch.bias.address)
        expected = alpha * expected

        implausible = self._run_and_count_implausible(launch)
        workspace = scratch.workspace(launch.workspace).address
        guards = [
            out - GUARD,
            out + scratch.out.size,
            workspace - GUARD,
            workspace + launch.workspace,
        ]
        if changed := _count("count_changed", p.dtype, guards, GUARD):
            return f"it wrote {changed} bytes outside its output and workspace"
        if implausible:
            cause = "are unwritten or ignore beta" if beta else "are unwritten or wild"
            return f"{implausible} of its outputs {cause}"
        if beta:
            scratch.fill(scratch.out, 3, 1)
            expected = expected + beta * self._sample.outputs(out)
            scratch.caller(launch)()
        error = relative_error(self._sample.outputs(out), expected)
        if not error < tolerance(p.dtype, self._policy.allow_tf32):
            return f"its results are {error:.1e} from float64"
        return self._spreading(launch) if self._policy.strict_nan else None

    def _spreading(self, launch: Launch) -> str | None:
        # An engine's notes do not say whether it multiplies by zeros of its own, so we try it.
        scratch, p = self._scratch, self._problem
        offset, allowed = dependents(p)
        streams.set_bytes(scratch.a.address + offset * p.itemsize, POISON, p.itemsize)
        try:
            spoiled = self._run_and_count_implausible(launch)
        finally:
            scratch.fill(scratch.a, 0, input_scale(p))
        if spoiled > allowed:
            return f"one NaN spoiled {spoiled} outputs, not {allowed}, and strict_nan is True"
        return None
