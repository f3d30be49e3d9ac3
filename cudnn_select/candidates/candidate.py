"""A candidate: any rewrites, and the solver that runs the problem which they lead to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..lowlevel import DeviceProfile, Graph, Handle
from ..policy import Policy
from ..problem import Problem
from ..program.epilogue import Epilogue
from ..program.steps import Program
from ..runtime.capture import CaptureKind
from ..runtime.hardware import Hardware
from .rewrites.recipe import Recipe


class PlanKey(NamedTuple):
    gpu: str
    cudnn: int
    problem: Problem
    engine: str
    alpha: float
    beta: float


class PlanStore(Protocol):
    """Somewhere to keep plans that took long to compile, as cuDNN's JSON."""

    def load(self, key: PlanKey) -> str | None: ...

    def save(self, key: PlanKey, plan: str) -> None: ...


@dataclass
class Builder:
    """What candidates are proposed and lowered with, while one choice is made."""

    target: Handle | DeviceProfile
    hardware: Hardware
    policy: Policy
    plans: PlanStore | None = None
    capture: CaptureKind | None = None  # of the caller's stream, if it is being captured
    graphs: dict[tuple[Problem, float, float], Graph] = field(default_factory=dict)
    compiled: dict[PlanKey, str] = field(default_factory=dict)  # as JSON, not yet in `plans`


class Solver(Protocol):
    """Runs a problem as it stands. It is plain, hashable data, and its name says all of it."""

    @property
    def name(self) -> str: ...

    @property
    def takes_epilogue(self) -> bool:
        """If not, it gets only a fixed alpha and beta, and a kernel after it does the rest."""
        ...

    def lower(self, p: Problem, epilogue: Epilogue, builder: Builder) -> Program:
        """Raises UnsupportedError or CudnnError if it cannot run, or if the policy bars it."""
        ...


class Rewrite(Protocol):
    """A restatement of problems. It is plain, hashable data, and its name says all of it."""

    @property
    def name(self) -> str: ...

    def apply(self, problem: Problem) -> Recipe:
        """Raises UnsupportedError where the restatement does not hold."""
        ...


Chain = tuple[Rewrite, ...]


def chain_name(chain: Chain) -> str:
    return "/".join(rewrite.name for rewrite in chain)


def innermost(chain: Chain, problem: Problem) -> Problem:
    for rewrite in chain:
        problem = rewrite.apply(problem).inner
    return problem


class Candidate(NamedTuple):
    rewrites: Chain
    solver: Solver

    @property
    def name(self) -> str:
        return "/".join(part.name for part in self.parts)

    @property
    def parts(self) -> tuple[Rewrite | Solver, ...]:
        return *self.rewrites, self.solver
