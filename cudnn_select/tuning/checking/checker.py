"""Decides whether a program's output can be trusted."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...activations import FUNCTIONS
from ...dtypes import tolerance
from ...policy import Policy
from ...program.epilogue import Epilogue
from ...program.executable import Executable
from ...program.kernels import Wide
from ...program.steps import Cudnn, Flaw, Mend, Step
from .reference import Readings, Sample, Values, relative_error
from .scratch import CANCELLING_TOTAL, GUARD, Data, Scratch, over_range
from .windows import Windows

#: Raise it when the check grows stronger, so that earlier verdicts no longer count.
VERSION = 2

_MARK = 1024  # an old value that no new one comes near
_PLAINLY_WRONG = 0.1  # a relative error that no rounding explains
_LONG_SUM = 32  # terms
_FLOAT32_NOISE = 2**-20  # of the magnitudes that go into a sum


class _Try(NamedTuple):
    data: Data
    actual: Values
    terms: list[tuple[float, Values]]  # of the sums that should have gone into the activation
    activation: str


def _fuses_an_activation(step: Step) -> bool:
    return isinstance(step, Cudnn) and bool(step.epilogue.activation)


class Checker:
    """Runs programs on scratch tensors whose right result is known, whatever the caller has."""

    def __init__(self, scratch: Scratch, policy: Policy) -> None:
        self._scratch, self._policy, self._problem = scratch, policy, scratch.problem
        self._epilogue, self._sample = Epilogue.trial(self._problem), Sample(self._problem)
        self._allowed = tolerance(self._problem.dtype, policy.allow_tf32)
        self._sums: dict[Data, Values] = {}

    def flaw(self, executable: Executable) -> Flaw | None:
        """What is wrong with an executable that has the trial epilogue, if anything is."""
        p, readings, steps = self._problem, Readings(), executable.program.steps
        # An activation hides much. Ours can be turned off, and cuDNN's is seen from both sides.
        linear = executable.linear(mend=True) if p.activation else executable
        # A repair would also hide an output that is never written, since that starts as NaN.
        raw = executable.linear(mend=False) if isinstance(steps[-1], Mend) else linear
        fused = p.activation if any(map(_fuses_an_activation, steps)) else ""
        implausible = self._count_implausible(raw, readings, raised=bool(fused))
        changed = self._count_changed_guards(executable, readings)
        trials = [self._try(raw, data, fused, readings) for data in self._kinds_of_data()]
        if p.activation or p.residual:
            trials.append(self._try(executable, "negated", p.activation, readings))
        overflowing = self._try(linear, "overflowing", fused, readings) if p.rescales else None
        readings.fetch()
        self._sums |= {trial.data: trial.terms[0][1] for trial in trials}
        if changed:
            return Flaw(f"it wrote {changed[0]:.0f} bytes outside its output and workspace")
        if implausible:
            cause = "ignore beta" if self._epilogue.beta else "wild"
            return Flaw(f"{implausible[0]:.0f} of its outputs are unwritten or {cause}")
        errors = {trial.data: self._error(trial) for trial in trials}
        error = max(errors.pop("random"), errors.pop("negated", 0))
        wrong = error > _PLAINLY_WRONG
        if not wrong and (flaw := self._beyond_its_window(linear, bool(fused))):
            return flaw
        named = {"results": error} | {f"{data} sums": error for data, error in errors.items()}
        for what, error in named.items():
            if error >= self._allowed:
                return Flaw(f"its {what} are {error:.1e} from float64", wrong, min(error, 1))
        if overflowing and not np.isfinite(overflowing.actual).all():
            return Flaw("it rounds its sums before alpha scales them", False, 1, repairable=True)
        return None

    def _beyond_its_window(self, executable: Executable, fused: bool) -> Flaw | None:
        if not self._policy.strict_nan:
            return None
        return Windows(self._scratch, self._sample, executable).flaw(self._policy, fused)

    def _kinds_of_data(self) -> tuple[Data, ...]:
        """Cancelling magnifies any rounding, so it is asked only of sums wider than their terms."""
        kinds: tuple[Data, ...] = "random", "same-sign", "cancelling"
        return kinds[: 1 if self._problem.terms < _LONG_SUM else 2 + self._problem.number.narrow]

    def _count_implausible(
        self, executable: Executable, readings: Readings, *, raised: bool
    ) -> Values:
        """A bias that is `raised` lifts every output clear of an activation."""
        scratch, p, size = self._scratch, self._problem, executable.program.workspace
        scratch.workspace(size).poison(size)
        scratch.out.poison()
        if p.accumulates:
            scratch.fill(scratch.out, 0, 0, _MARK)
        if raised:
            scratch.fill(scratch.bias, 0, 0, _MARK)
        scratch.work(executable)()
        if raised:
            scratch.fill_addend(scratch.bias, 2)
        out, centre = scratch.out, _MARK * (self._epilogue.beta + raised)
        return readings.outliers(out.address, out.dtype, p.elements(p.written), centre, 1)

    def _count_changed_guards(self, executable: Executable, readings: Readings) -> Values:
        out, size = self._scratch.out, executable.program.workspace
        workspace = self._scratch.workspace(size).address
        guards = out.address - GUARD, out.address + out.size, workspace - GUARD, workspace + size
        call = over_range("count_changed", self._problem.number.real, GUARD, 0, *map(Wide, guards))
        return readings.of(call, 1, 0)

    def _try(self, executable: Executable, data: Data, activation: str, readings: Readings) -> _Try:
        """With negated data, the residual is `out` itself."""
        scratch, sample, epilogue = self._scratch, self._sample, self._epilogue
        in_place = epilogue.residual and data == "negated"
        work, out = scratch.work(executable, data, in_place=in_place), scratch.out.address
        if (sums := self._sums.get(data)) is None:
            sums = sample.expected(readings, scratch.a.address, scratch.b.address)
        terms = [(epilogue.alpha, sums)]
        if epilogue.bias is not None:
            terms.append((epilogue.bias, sample.biases(readings, scratch.bias.address)))
        if old := epilogue.beta + in_place:
            scratch.fill_addend(scratch.out, 5)
            terms.append((old, sample.outputs(readings, out)))
        if epilogue.residual and not in_place:
            terms.append((1, sample.outputs(readings, scratch.residual.address)))
        if old or activation or data != "random":  # else the first run has left the outputs
            work()
        return _Try(data, sample.outputs(readings, out), terms, activation)

    def _error(self, trial: _Try) -> float:
        parts = np.array([factor * values for factor, values in trial.terms])
        expected = FUNCTIONS[trial.activation](parts.sum(0), self._epilogue.slope)
        if trial.data != "cancelling":
            return relative_error(trial.actual, expected)
        # These sums are exact in float32, so each output can be held to its own size.
        sizes = np.abs(parts).sum(0) + CANCELLING_TOTAL * _FLOAT32_NOISE / self._allowed
        worst = float((np.abs(trial.actual - expected) / sizes).max())
        return worst if math.isfinite(worst) else 1
