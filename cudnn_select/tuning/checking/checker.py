"""Decides whether a program's output can be trusted."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...dtypes import INTEGERS, tolerance
from ...fusion import Accumulate, Activation, Fusion, Residual, Statistics, Values
from ...policy import Policy
from ...program.executable import Executable
from ...program.steps import NARROWED, REPAIRED, Cudnn, Flaw, Step
from .moments import Moments
from .reference import Readings, Sample, relative_error
from .scratch import CANCELLING_TOTAL, GUARD, LARGEST_INTEGER, SCALAR, Data, Scratch, over_range
from .windows import Windows

#: Raise it when the check grows stronger, so that earlier findings no longer count.
VERSION = 3

_MARK = 1024  # an old value that no new one comes near
_PLAINLY_WRONG = 0.1  # a relative error that no rounding explains
_LONG_SUM = 32  # terms
_FLOAT32_NOISE = 2**-20  # of the magnitudes that go into a sum


class _Try(NamedTuple):
    data: Data
    actual: Values
    sums: Values
    operands: dict[str, Values]
    fusion: Fusion  # as far as it was turned on
    moments: Moments | None


def _fuses_an_activation(step: Step) -> bool:
    return isinstance(step, Cudnn) and Activation in step.fusion


class Checker:
    """Runs programs on scratch tensors whose right result is known, whatever the caller has."""

    def __init__(self, scratch: Scratch, policy: Policy) -> None:
        self._scratch, self._policy, self._problem = scratch, policy, scratch.problem
        p = self._problem
        self._sample = Sample(p, scratch.addresses().get("history", 0))
        self._linear = p.fusion.where(lambda op: not op.hides_errors)
        stored = (each for each in (p.dtype, p.dtype_of(p.written)) if each not in INTEGERS)
        self._allowed = max(tolerance(each, policy.allow_tf32) for each in stored)
        self._has_integers = not INTEGERS.keys().isdisjoint(p.fusion.dtypes.values())
        self._sums: dict[Data, Values] = {}

    def flaw(self, executable: Executable) -> Flaw | None:
        """What is wrong with an executable of the scratch tensors' problem, if anything is."""
        p, readings, steps = self._problem, Readings(), executable.program.steps
        notes = executable.program.notes
        # An activation hides much. Ours can be turned off, and cuDNN's is seen from both sides.
        linear = executable if self._linear == p.fusion else executable.linear(mend=True)
        # A repair would also hide an output that is never written, since that starts as NaN.
        raw = executable.linear(mend=False) if REPAIRED in notes else linear
        fused = any(map(_fuses_an_activation, steps))
        seen = self._linear.having(p.fusion.activation) if fused else self._linear
        implausible = self._count_implausible(raw, readings, raised=fused)
        changed = self._count_changed_guards(executable, readings)
        kinds = self._kinds_of_data(NARROWED in notes)
        trials = [self._try(raw, data, seen, readings) for data in kinds]
        if linear is not executable or Residual in p.fusion:
            trials.append(self._try(executable, "negated", p.fusion, readings))
        overflowing = self._try(linear, "overflowing", seen, readings) if p.rescales else None
        readings.fetch()
        self._sums |= {trial.data: trial.sums for trial in trials}
        if changed:
            return Flaw(f"it wrote {changed[0]:.0f} bytes outside its output and workspace")
        # The gaps around a slice must stay as they were, so those count too.
        extra = implausible[0] - math.prod(p.shape_in_memory(p.written)) + p.elements(p.written)
        if extra < 0:
            return Flaw(f"it wrote {-extra:.0f} elements outside its slice")
        if extra:
            cause = "ignore beta" if Accumulate in p.fusion else "wild"
            return Flaw(f"{extra:.0f} of its outputs are unwritten or {cause}")
        if not all(trial.moments.are_right for trial in trials if trial.moments):
            return Flaw("its statistics are not those of its result")
        errors = {trial.data: self._error(trial) for trial in trials}
        error = max(errors.pop("random"), errors.pop("negated", 0))
        wrong = error > _PLAINLY_WRONG
        if not wrong and (flaw := self._beyond_its_window(linear, fused)):
            return flaw
        named = {"results": error} | {f"{data} sums": error for data, error in errors.items()}
        for what, error in named.items():
            if error >= self._allowed:
                return Flaw(f"its {what} are {error:.1e} from float64", wrong, min(error, 1))
        if overflowing and not np.isfinite(overflowing.actual).all():
            return Flaw("it rounds its sums before alpha scales them", False, 1, repairable=True)
        return None

    def _beyond_its_window(self, executable: Executable, fused: bool) -> Flaw | None:
        if self._has_integers or not self._policy.strict_nan:
            return None
        return Windows(self._scratch, self._sample, executable).flaw(self._policy, fused)

    def _kinds_of_data(self, is_narrowed: bool) -> tuple[Data, ...]:
        """Cancelling magnifies any rounding, so it is asked only of sums wider than their terms."""
        kinds: tuple[Data, ...] = "random", "same-sign", "cancelling"
        if is_narrowed:
            return kinds[:2] if self._problem.dtype == "float16" else (*kinds[:2], "tiny", "huge")
        if self._has_integers or self._problem.terms < _LONG_SUM:
            return kinds[:1]
        return kinds if self._problem.number.narrow else kinds[:2]

    def _count_implausible(
        self, executable: Executable, readings: Readings, *, raised: bool
    ) -> Values:
        """A bias that is `raised` lifts every output clear of an activation."""
        scratch, p, size = self._scratch, self._problem, executable.program.workspace
        scratch.workspace(size).poison(size)
        scratch.out.poison()
        marks = {"out": _MARK, "bias": _MARK if raised else 0}
        given = {
            each.name: SCALAR if each.per == "tensor" else 0 for each in scratch.operands
        } | marks
        if Accumulate in p.fusion:
            scratch.fill(scratch.out, 0, 0, _MARK)
        if raised:
            (bias,) = (buffer for each, buffer in scratch.operands.items() if each.name == "bias")
            scratch.fill(bias, 0, 0, _MARK)
        scratch.work(executable)()
        if raised:
            scratch.fill_addend(bias, 2)
        out, centre = scratch.out, float(self._linear.reference(0, given))
        scale = p.terms * LARGEST_INTEGER if self._has_integers else 1
        count = math.prod(p.shape_in_memory(p.written))
        return readings.outliers(out.address, out.dtype, count, centre, scale)

    def _count_changed_guards(self, executable: Executable, readings: Readings) -> Values:
        out, size = self._scratch.out, executable.program.workspace
        workspace = self._scratch.workspace(size).address
        guards = out.address - GUARD, out.address + out.size, workspace - GUARD, workspace + size
        call = over_range("count_changed", self._problem.number.real, GUARD, *guards)
        return readings.of(call, 1, 0)

    def _try(self, executable: Executable, data: Data, fusion: Fusion, readings: Readings) -> _Try:
        """With negated data every op is on, and the residual is `out` itself."""
        scratch, sample, is_whole = self._scratch, self._sample, data == "negated"
        in_place = is_whole and Residual in fusion
        work, out = scratch.work(executable, data, in_place=in_place), scratch.out.address
        addresses = scratch.addresses(in_place)
        if (sums := self._sums.get(data)) is None:
            inputs = scratch.a.address, scratch.b.address
            sums = sample.expected(readings, *inputs, addresses if is_whole else None)
        if reads_out := Accumulate in fusion or in_place:
            scratch.fill_addend(scratch.out, 5)
        operands = sample.operands(readings, addresses)
        if reads_out:
            operands["out"] = sample.outputs(readings, out)
        if reads_out or Activation in fusion or data != "random":  # else the first run has done it
            work()
        moments = Moments(scratch, readings) if Statistics in fusion else None
        return _Try(data, sample.outputs(readings, out), sums, operands, fusion, moments)

    def _error(self, trial: _Try) -> float:
        expected = trial.fusion.reference(trial.sums, trial.operands)
        if trial.data != "cancelling":
            return relative_error(trial.actual, expected)
        # These sums are exact in float32, so each output can be held to its own size.
        magnitudes = {name: np.abs(values) for name, values in trial.operands.items()}
        sizes = self._linear.reference(np.abs(trial.sums), magnitudes)
        sizes = sizes + CANCELLING_TOTAL * _FLOAT32_NOISE / self._allowed
        worst = float((np.abs(trial.actual - expected) / sizes).max())
        return worst if math.isfinite(worst) else 1
