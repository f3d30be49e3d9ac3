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
from ...program.steps import Flaw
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
        # The rest of a split batch may go to another engine when the bits must repeat.
        self._subject = f"{checker.VERSION} {key.digest} {policy.deterministic}"
        self._subject += " variable" * problem.variable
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

    def known(self, candidate: Candidate) -> Finding | None:
        return self._verdicts.get(f"{self._subject} {candidate.name}")

    def flaw(self, candidate: Candidate, trial: Callable[[], Executable]) -> Flaw | None:
        """`trial` makes it with the trial epilogue. Raises OutOfMemoryError if no check can run."""
        if verdict := self.known(candidate):
            return verdict.flaw
        try:
            flaw = self._checker.flaw(trial())
        except CudnnError as error:
            if memory.is_scarce():  # kernels load at their first launch
                raise OutOfMemoryError("the GPU has no room to load its kernel") from error
            raise
        self._verdicts.put(f"{self._subject} {candidate.name}", Finding(flaw))
        return flaw
