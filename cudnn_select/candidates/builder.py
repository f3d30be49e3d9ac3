"""What candidates are built with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..lowlevel import DeviceProfile, Graph, Handle
from ..policy import Policy
from ..problem import Problem
from ..runtime.capture import CaptureKind
from ..runtime.hardware import Hardware


class PlanKey(NamedTuple):
    gpu: str
    cudnn: int
    problem: Problem  # with its own alpha and beta
    engine: str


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
    graphs: dict[Problem, Graph] = field(default_factory=dict)
    compiled: dict[PlanKey, str] = field(default_factory=dict)  # as JSON, not yet in `plans`
