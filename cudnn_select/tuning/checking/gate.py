"""No candidate serves a problem before it has passed here, or could not be checked."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Self

import msgspec

from ...candidates.kind import Candidate
from ...errors import CudnnError, OutOfMemoryError
from ...policy import Policy
from ...problem import Problem
from ...program.executable import Executable
from ...program.steps import Flaw, Program
from ...runtime import memory
from ..store.format1 import Key
from ..store.log import Log, digest
from . import checker
from .checker import Checker
from .scratch import Scratch

_THIS_PROCESS = uuid.uuid4().hex


class Finding(msgspec.Struct):
    flaw: Flaw | None
    process: str

    @property
    def stands(self) -> bool:
        """Another process's failure may have had a passing cause."""
        return self.flaw is None or self.process == _THIS_PROCESS


class Gate:
    """Checks candidates for one problem, and remembers what it finds. Close it after use."""

    def __init__(self, problem: Problem, key: Key, policy: Policy, log: Log) -> None:
        self._problem, self._policy, self._log = problem, policy, log
        self._subject = checker.VERSION, key.digest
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
        return digest(self._subject, candidate.name, program.fingerprint)

    def finding(self, candidate: Candidate, program: Program) -> Finding | None:
        return next(reversed(self._log.read(self._about(candidate, program), Finding)), None)

    def is_settled(self, candidate: Candidate, program: Program) -> bool:
        finding = self.finding(candidate, program)
        return finding is not None and finding.stands

    def flaw(
        self, candidate: Candidate, program: Program, trial: Callable[[], Executable]
    ) -> Flaw | None:
        """`trial` makes it for the typical problem. Raises OutOfMemoryError if no check can run."""
        finding = self.finding(candidate, program)
        if finding and finding.stands:
            return finding.flaw
        try:
            flaw = self._check(trial)
        except OutOfMemoryError:
            if finding is None:
                raise
            return finding.flaw
        self._log.append(self._about(candidate, program), Finding(flaw, _THIS_PROCESS))
        return flaw

    def _check(self, trial: Callable[[], Executable]) -> Flaw | None:
        try:
            return self._checker.flaw(trial())
        except CudnnError as error:
            if memory.is_scarce():  # kernels load at their first launch
                raise OutOfMemoryError("the GPU has no room to load its kernel") from error
            raise
