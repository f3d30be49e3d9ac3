"""What every kind of candidate has in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from ..errors import UnsupportedError
from ..lowlevel import DeviceProfile, Graph, Handle
from ..policy import Policy
from ..problem import Problem
from ..runtime.context import Context
from ..runtime.hardware import Hardware

#: Queues a pass. After the context come addresses: its two inputs in argument order, its output,
#: the bias (0 for none) and the workspace.
Run = Callable[[Context, int, int, int, int, int], None]


@dataclass(frozen=True, eq=False)
class Launch:
    """A candidate prepared for one problem, alpha and beta. It serves one thread."""

    run: Run
    workspace: int = 0
    notes: tuple[str, ...] = ()


class PlanStore(Protocol):
    """Somewhere to keep plans that took long to compile, as cuDNN's JSON."""

    def load(self, key: str) -> str | None: ...

    def save(self, key: str, plan: str) -> None: ...


@dataclass
class Builder:
    """What candidates are proposed and prepared with, during one selection."""

    target: Handle | DeviceProfile
    hardware: Hardware
    policy: Policy
    plans: PlanStore | None = None
    graphs: dict[tuple[Problem, float, float], Graph] = field(default_factory=dict)
    compiled: dict[str, str] = field(default_factory=dict)  # plans as JSON, not yet in `plans`


class Candidate(Protocol):
    """A way to run a problem. It is plain, hashable data, and its name says all of it."""

    @property
    def name(self) -> str: ...

    def prepare(self, problem: Problem, builder: Builder, alpha: float, beta: float) -> Launch:
        """Raises UnsupportedError or CudnnError if it cannot run, or if the policy bars it."""
        ...


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def trial_scalars(problem: Problem) -> tuple[float, float]:
    """The alpha and beta that stand for the caller's while candidates are compared."""
    return 1.5 if problem.scaled else 1.0, 0.5 if problem.accumulates else 0.0
