"""Decides whether a program's output can be trusted."""

from __future__ import annotations

import numpy as np

from ...dtypes import tolerance
from ...policy import Policy
from ...problem import OPERANDS
from ...program.epilogue import Epilogue
from ...program.executable import Executable
from ...program.steps import Flaw
from ...runtime import streams
from .reference import Sample, Values, count_outside, dependents, relative_error, tally
from .scratch import CANCELLING_TOTAL, GUARD, POISON, Data, Scratch

#: Raise it when the check grows stronger, so that earlier verdicts no longer count.
VERSION = 1

_MARK = 1024  # an old value that no new one comes near
_PLAINLY_WRONG = 0.1  # a relative error that no rounding explains
_LONG_SUM = 32  # terms
_FLOAT32_NOISE = 2**-20  # of the magnitudes that go into a sum


class Checker:
    """Runs programs on scratch tensors whose right result is known, whatever the caller has."""

    def __init__(self, scratch: Scratch, policy: Policy) -> None:
        self._scratch, self._policy, self._problem = scratch, policy, scratch.problem
        self._epilogue, self._sample = Epilogue.trial(self._problem), Sample(self._problem)
        self._allowed = tolerance(self._problem.dtype, policy.allow_tf32)
        self._sums: dict[Data, Values] = {}

    def flaw(self, executable: Executable) -> Flaw | None:
        """What is wrong with an executable that has the trial epilogue, if anything is."""
        if reason := self._misbehaviour(executable):
            return Flaw(reason)
        error = self.error(executable, "random")
        flaw = Flaw(
            f"its results are {error:.1e} from float64", error > _PLAINLY_WRONG, min(error, 1)
        )
        if flaw.wrong:
            return flaw
        if self._policy.strict_nan and (reason := self._spreading(executable)):
            return Flaw(reason)
        if error >= self._allowed:
            return flaw
        for data in self.kinds_of_data():
            if (error := self.error(executable, data)) >= self._allowed:
                return Flaw(f"its {data} sums are {error:.1e} from float64", False, min(error, 1))
        return None

    def kinds_of_data(self) -> tuple[Data, ...]:
        """Cancelling magnifies any rounding, so it is asked only of sums wider than their terms."""
        if self._problem.terms < _LONG_SUM:
            return ()
        return ("same-sign", "cancelling") if self._problem.number.narrow else ("same-sign",)

    def _run_and_count_implausible(self, executable: Executable) -> int:
        scratch, p, size = self._scratch, self._problem, executable.program.workspace
        scratch.workspace(size).poison(size)
        scratch.out.poison()
        if p.accumulates:
            scratch.fill(scratch.out, 0, 0, _MARK)
        scratch.work(executable)()
        centre = _MARK * self._epilogue.beta
        return count_outside(scratch.out.address, p.dtype, p.elements(p.written), centre)

    def _misbehaviour(self, executable: Executable) -> str | None:
        scratch, size = self._scratch, executable.program.workspace
        implausible = self._run_and_count_implausible(executable)
        out, workspace = scratch.out.address, scratch.workspace(size).address
        guards = [out - GUARD, out + scratch.out.size, workspace - GUARD, workspace + size]
        if changed := tally("count_changed", self._problem.dtype, guards, GUARD):
            return f"it wrote {changed} bytes outside its output and workspace"
        cause = "ignore beta" if self._epilogue.beta else "wild"
        return f"{implausible} of its outputs are unwritten or {cause}" if implausible else None

    def error(self, executable: Executable, data: Data) -> float:
        """On random data without a beta, it reads what the first run has left."""
        scratch, sample, (alpha, beta, bias) = self._scratch, self._sample, self._epilogue
        work, out = scratch.work(executable, data), scratch.out.address
        if data not in self._sums:
            self._sums[data] = sample.expected(scratch.a.address, scratch.b.address)
        terms = [alpha * self._sums[data]]
        if bias is not None:
            terms.append(bias * sample.biases(scratch.bias.address))
        if beta:
            scratch.fill(scratch.out, 3, 1)
            terms.append(beta * sample.outputs(out))
        if beta or data != "random":
            work()
        actual, expected = sample.outputs(out), np.sum(terms, 0)
        if data != "cancelling":
            return relative_error(actual, expected)
        # These sums are exact in float32, so each output can be held to its own size.
        sizes = np.abs(terms).sum(0) + CANCELLING_TOTAL * _FLOAT32_NOISE / self._allowed
        return float(np.nan_to_num(np.abs(actual - expected) / sizes, nan=1, posinf=1).max())

    def _spreading(self, executable: Executable) -> str | None:
        """An engine's notes do not say whether it multiplies by zeros of its own, so we try it."""
        scratch, p = self._scratch, self._problem
        shape = p.shape(OPERANDS[p.pass_][0])
        for share in (0, 0.5, 1):  # the first corner, the centre and the last corner
            offset, allowed = dependents(p, tuple(int(share * (size - 1)) for size in shape))
            scratch.load("random")
            streams.set_bytes(scratch.a.address + offset * p.itemsize, POISON, p.itemsize)
            try:
                spoiled = self._run_and_count_implausible(executable)
            finally:
                scratch.holds = None
            if spoiled > allowed:
                return f"one NaN spoiled {spoiled} outputs, not {allowed}, and strict_nan is True"
        return None
