"""Decides whether a program's output can be trusted."""

from __future__ import annotations

import math

import numpy as np

from ...dtypes import tolerance
from ...policy import Policy
from ...problem import OPERANDS
from ...program.epilogue import Epilogue
from ...program.executable import Executable
from ...program.kernels import Wide
from ...program.steps import Flaw
from ...runtime import streams
from .reference import Readings, Sample, Values, dependents, relative_error
from .scratch import CANCELLING_TOTAL, GUARD, POISON, Data, Scratch, over_range

#: Raise it when the check grows stronger, so that earlier verdicts no longer count.
VERSION = 1

_MARK = 1024  # an old value that no new one comes near
_PLAINLY_WRONG = 0.1  # a relative error that no rounding explains
_LONG_SUM = 32  # terms
_FLOAT32_NOISE = 2**-20  # of the magnitudes that go into a sum

_Terms = list[tuple[float, Values]]


class Checker:
    """Runs programs on scratch tensors whose right result is known, whatever the caller has."""

    def __init__(self, scratch: Scratch, policy: Policy) -> None:
        self._scratch, self._policy, self._problem = scratch, policy, scratch.problem
        self._epilogue, self._sample = Epilogue.trial(self._problem), Sample(self._problem)
        self._allowed = tolerance(self._problem.dtype, policy.allow_tf32)
        self._sums: dict[Data, Values] = {}

    def flaw(self, executable: Executable) -> Flaw | None:
        """What is wrong with an executable that has the trial epilogue, if anything is."""
        readings = Readings()
        implausible = self._run_and_count_implausible(executable, readings)
        changed = self._count_changed_guards(executable, readings)
        trials = {data: self._try(executable, data, readings) for data in self._kinds_of_data()}
        readings.fetch()
        self._sums |= {data: terms[0][1] for data, (_, terms) in trials.items()}
        if changed:
            return Flaw(f"it wrote {changed[0]:.0f} bytes outside its output and workspace")
        if implausible:
            cause = "ignore beta" if self._epilogue.beta else "wild"
            return Flaw(f"{implausible[0]:.0f} of its outputs are unwritten or {cause}")
        errors = {data: self._error(data, *trial) for data, trial in trials.items()}
        wrong = errors["random"] > _PLAINLY_WRONG
        if not wrong and self._policy.strict_nan and (reason := self._spreading(executable)):
            return Flaw(reason)
        for data, error in errors.items():
            if error >= self._allowed:
                what = "results" if data == "random" else f"{data} sums"
                return Flaw(f"its {what} are {error:.1e} from float64", wrong, min(error, 1))
        return None

    def _kinds_of_data(self) -> tuple[Data, ...]:
        """Cancelling magnifies any rounding, so it is asked only of sums wider than their terms."""
        kinds: tuple[Data, ...] = "random", "same-sign", "cancelling"
        return kinds[: 1 if self._problem.terms < _LONG_SUM else 2 + self._problem.number.narrow]

    def _run_and_count_implausible(self, executable: Executable, readings: Readings) -> Values:
        scratch, p, size = self._scratch, self._problem, executable.program.workspace
        scratch.workspace(size).poison(size)
        scratch.out.poison()
        if p.accumulates:
            scratch.fill(scratch.out, 0, 0, _MARK)
        scratch.work(executable)()
        centre = _MARK * self._epilogue.beta
        return readings.outliers(scratch.out.address, p.dtype, p.elements(p.written), centre, 1)

    def _count_changed_guards(self, executable: Executable, readings: Readings) -> Values:
        out, size = self._scratch.out, executable.program.workspace
        workspace = self._scratch.workspace(size).address
        guards = out.address - GUARD, out.address + out.size, workspace - GUARD, workspace + size
        call = over_range("count_changed", self._problem.dtype, GUARD, 0, *map(Wide, guards))
        return readings.of(call, 1, 0)

    def _try(self, executable: Executable, data: Data, readings: Readings) -> tuple[Values, _Terms]:
        """Outputs, and what they should be the sum of. The first run may have left them."""
        scratch, sample, (alpha, beta, bias) = self._scratch, self._sample, self._epilogue
        work, out = scratch.work(executable, data), scratch.out.address
        if (sums := self._sums.get(data)) is None:
            sums = sample.expected(readings, scratch.a.address, scratch.b.address)
        terms = [(alpha, sums)]
        if bias is not None:
            terms.append((bias, sample.biases(readings, scratch.bias.address)))
        if beta:
            scratch.fill(scratch.out, 3, 1)
            terms.append((beta, sample.outputs(readings, out)))
        if beta or data != "random":
            work()
        return sample.outputs(readings, out), terms

    def _error(self, data: Data, actual: Values, terms: _Terms) -> float:
        parts = np.array([factor * values for factor, values in terms])
        if data != "cancelling":
            return relative_error(actual, parts.sum(0))
        # These sums are exact in float32, so each output can be held to its own size.
        sizes = np.abs(parts).sum(0) + CANCELLING_TOTAL * _FLOAT32_NOISE / self._allowed
        worst = float((np.abs(actual - parts.sum(0)) / sizes).max())
        return worst if math.isfinite(worst) else 1

    def _spreading(self, executable: Executable) -> str | None:
        """An engine's notes do not say whether it multiplies by zeros of its own, so we try it."""
        scratch, p, readings, counts = self._scratch, self._problem, Readings(), []
        shape = p.shape(OPERANDS[p.pass_][0])
        for share in (0, 0.5, 1):  # the first corner, the centre and the last corner
            offset, allowed = dependents(p, tuple(int(share * (size - 1)) for size in shape))
            scratch.load("random")
            streams.set_bytes(scratch.a.address + offset * p.itemsize, POISON, p.itemsize)
            try:
                counts.append((self._run_and_count_implausible(executable, readings), allowed))
            finally:
                scratch.holds = None
        readings.fetch()
        for (count,), allowed in counts:
            if count > allowed:
                return f"one NaN spoiled {count:.0f} outputs, not {allowed}, and strict_nan is True"
        return None
