"""No candidate serves a problem before it has passed here, or could not be checked."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Self

from ...candidates.candidate import Candidate
from ...errors import CudnnError, OutOfMemoryError
from ...policy import Policy
from ...problem import Problem
from ...program.executable import Executable
from ...program.steps import Flaw, Program
from ...runtime import memory
from ..store.format1 import Key
from ..store.verdicts import Finding, Verdicts
from . import checker
from .checker import Checker
from .scratch import Scratch


class Gate:
    """Checks candidates for one problem, and remembers the verdicts. Close it after use."""

    def __init__(self, problem: Problem, key: Key, policy: Policy, verdicts: Verdicts) -> None:
        self._problem, self._policy, self._verdicts = problem, policy, verdicts
        self._subject = f"{checker.VERSION} {key.digest} {problem.variable}"
        self.has_room = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        vars(self).pop("_checker", None)
        if scratch := vars(self).pop("scratch", None):
            scratch.close()

    @cached_property
    def scratch(self) -> Scratch:
        """Raises OutOfMemoryError unless it leaves room to load kernels."""
        if self.has_room:
            self.has_room = False
            scratch = Scratch(self._problem)
            if scarce := memory.is_scarce():
                memory.release_spare()
            if not (scarce and memory.is_scarce()):
                self.has_room = True
                return scratch
            del scratch  # or the error would keep it
            memory.release_spare()
        raise OutOfMemoryError("the GPU has no room for scratch tensors")

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self.scratch, self._policy)

    def _about(self, candidate: Candidate, program: Program) -> str:
        """One name can stand for several programs, under other limits or in another release."""
        return f"{self._subject} {candidate.name} {program.fingerprint}"

    def known(self, candidate: Candidate, program: Program) -> Finding | None:
        return self._verdicts.get(self._about(candidate, program))

    def flaw(
        self, candidate: Candidate, program: Program, trial: Callable[[], Executable]
    ) -> Flaw | None:
        """`trial` makes it with the trial epilogue. Raises OutOfMemoryError if no check can run."""
        verdict = self.known(candidate, program)
        if verdict and verdict.stands:
            return verdict.flaw
        try:
            flaw = self._check(trial)
        except OutOfMemoryError:
            if verdict is None:
                raise
            return verdict.flaw
        self._verdicts.put(self._about(candidate, program), Finding(flaw))
        return flaw

    def _check(self, trial: Callable[[], Executable]) -> Flaw | None:
        try:
            return self._checker.flaw(trial())
        except CudnnError as error:
            if memory.is_scarce():  # kernels load at their first launch
                raise OutOfMemoryError("the GPU has no room to load its kernel") from error
            raise
