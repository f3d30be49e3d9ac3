"""Whether each output depends on its own window, and on nothing else. No note says so."""

from __future__ import annotations

import math
from collections.abc import Iterator
from math import prod

import numpy as np

from ...fusion import Values
from ...policy import Policy
from ...problem import OPERANDS, Problem
from ...program.executable import Executable
from ...program.steps import REPAIRED, Flaw
from ...runtime import streams
from .reference import Readings, Sample
from .scratch import Scratch, input_scale

_MOST_AT_ONCE, _MOST_ROUNDS, _ENOUGH = 16, 8, 32  # outputs, runs, and outputs in all


def _rounds(p: Problem, sampled: int) -> Iterator[range]:
    """Places in the sample, so few at a time that their windows leave most of the input out."""
    window = p.terms
    if p.written == "y":
        window = p.c // p.groups * prod(map(min, p.kernel, p.size))
    at_once = max(1, min(_MOST_AT_ONCE, p.elements(OPERANDS[p.pass_][0]) // (4 * window)))
    starts = range(0, sampled, at_once)
    count = min(len(starts), _MOST_ROUNDS, math.ceil(_ENOUGH / at_once))
    # A small problem's sample is every output in order, so the rounds spread over all of it.
    for i in range(count):
        start = starts[i * (len(starts) - 1) // max(1, count - 1)] if i else 0
        yield range(start, min(sampled, start + at_once))


class Windows:
    """Runs an executable's linear part on NaN, Inf, or noise around some windows."""

    def __init__(self, scratch: Scratch, sample: Sample, executable: Executable) -> None:
        self._scratch, self._sample, self._readings = scratch, sample, Readings()
        self._problem, self._work = scratch.problem, scratch.work(executable)
        self._rounds = list(_rounds(self._problem, max(1, sample.with_terms)))
        self._is_repaired = REPAIRED in executable.program.notes

    def flaw(self, policy: Policy, fused: bool) -> Flaw | None:
        """With an activation that is `fused`, -Inf has no need to come through."""
        scratch = self._scratch
        for operand, buffer in scratch.operands.items():
            if operand.per != "tensor":
                scratch.fill(buffer, 0, 0, operand.neutral)
        try:
            noisy = [] if policy.takes_transforms else [self._amid_noise(self._rounds[0])]
            # A repair mends whatever spreads, so one look at that is enough.
            fenced = list(map(self._amid_nans, self._rounds[: 1 if self._is_repaired else None]))
            kept = [self._from(math.nan)]
            for value in (math.inf,) if fused else (math.inf, -math.inf):
                # Where Inf is everywhere, a repair would sum every output, and so hide its loss.
                places = self._rounds[:2] if self._is_repaired else [None]
                kept += [self._from(value, which) for which in places]
        finally:
            scratch.holds = None
            scratch.fill_operands()
        self._readings.fetch()
        if any(np.isfinite(actual[~np.isfinite(due)]).any() for actual, due in kept):
            return Flaw("it loses a NaN or an Inf, and strict_nan is True")
        if any(actual[due == 0].any() for actual, due in noisy):
            return Flaw("zeros do not give zero, as in a transform, and allow_transforms is False")
        spreads = any(each.any() for each in fenced)
        # Whether a complex Inf becomes NaN depends on the order of its four products.
        exact = kept[:1] if self._problem.number.complex else kept
        spreads |= any((np.isnan(actual) != np.isnan(due)).any() for actual, due in exact)
        reason = "it spreads a NaN beyond its window, and strict_nan is True"
        return Flaw(reason, repairable=True) if spreads else None

    def _run(self, which: range | None = None) -> Values:
        out = self._scratch.out
        streams.set_bytes(out.address, 0, out.size)
        self._work()
        return self._sample.outputs(self._readings, out.address, which)

    def _run_with_clear(self, which: range) -> Values:
        self._sample.clear_windows(self._scratch.a.address, self._scratch.b.address, which)
        return self._run(which)

    def _amid_nans(self, which: range) -> Values:
        self._scratch.a.poison()
        self._scratch.b.poison()
        return self._run_with_clear(which)

    def _amid_noise(self, which: range) -> tuple[Values, Values]:
        """Only the first input is zero in the windows, since zero weights would hide any noise."""
        scratch, scale = self._scratch, input_scale(self._problem)
        scratch.fill(scratch.a, 0, 16 * scale)
        self._sample.clear_windows(scratch.a.address, scratch.b.address, which)
        scratch.fill(scratch.b, 1, scale)
        due = self._sample.expected(self._readings, scratch.a.address, scratch.b.address)
        return self._run(which), due[which.start : which.stop]  # a border's fill counts

    def _from(self, value: float, which: range | None = None) -> tuple[Values, Values]:
        """The sampled outputs and their direct sums, with `value` in some windows or in all."""
        scratch = self._scratch
        scratch.fill(scratch.a, 0, 0, value if which is None else 0)
        if which is not None:
            self._sample.plant(scratch.a.address, value, which)
        scratch.fill(scratch.b, 1, 0, 1)
        due = self._sample.expected(self._readings, scratch.a.address, scratch.b.address)
        return self._run(), due
