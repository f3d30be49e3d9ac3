"""What a rewrite makes of a problem: inner problems and our copies, over named tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...errors import require
from ...fusion import PLAIN, Fusion, Scale, Unrounded
from ...problem import OPERANDS, ROLES, Problem, Role
from ...program.kernels import KernelCall, is_small


class Place(NamedTuple):
    """A byte offset into "x", "w", "y", "bias" or one of the recipe's temporaries."""

    tensor: str
    offset: int = 0


class Solve(NamedTuple):
    """An inner problem, and where its tensors lie."""

    problem: Problem
    tensors: Mapping[Role, Place]


class Copy(NamedTuple):
    """One of our kernels."""

    kernel: Callable[[], KernelCall]  # most recipes are only estimated, and never need it
    source: Place
    target: Place
    fusion: Fusion = PLAIN


@dataclass(frozen=True)
class Recipe:
    steps: tuple[Solve | Copy, ...]
    temporaries: Mapping[str, int]  # bytes
    spreads_nan: bool = False

    @property
    def inner(self) -> Problem:
        return next(step.problem for step in self.steps if isinstance(step, Solve))


class Mover(Protocol):
    """Carries one tensor between the caller's form and the inner problem's."""

    def inward(self) -> KernelCall: ...

    def outward(self) -> KernelCall: ...


def into_temporary(inner: Problem) -> Problem:
    """An inner problem whose result we copy out. It keeps alpha if its sums may overflow."""
    kept = (Unrounded, Scale) if inner.rescales else (Unrounded,)
    return inner.replace(fusion=inner.fusion.only(*kept))


def unrounded(p: Problem) -> Problem:
    """A filter gradient that is only a part of a sum."""
    return p.replace(fusion=p.fusion.having(Unrounded())) if p.number.narrow else p


def restate(
    outer: Problem,
    inner: Problem,
    movers: Mapping[Role, Mover | None],
    *,
    roles: Mapping[Role, Role] | None = None,
    spreads_nan: bool = False,
) -> Recipe:
    """Copy in, solve `inner`, copy out. A tensor without a mover is used where it lies.

    `roles` says which of the inner problem's tensors each outer one becomes, if not its namesake.
    """
    small = is_small(outer) and is_small(inner)
    require(small, "its copies stop at 2**31 elements; split the batch first")
    require(not inner.number.complex, "it needs real numbers; put real/ first")
    roles = roles or {role: role for role in ROLES}
    moved = {role: mover for role, mover in movers.items() if mover}
    places = {role: Place(f"{role}'" if role in moved else role) for role in ROLES}
    *read, written = OPERANDS[outer.pass_]
    steps: list[Solve | Copy] = [
        Copy(moved[role].inward, Place(role), places[role]) for role in read if role in moved
    ]
    inner = into_temporary(inner) if written in moved else inner
    steps.append(Solve(inner, {roles[role]: places[role] for role in ROLES}))
    if written in moved:
        rest = outer.fusion.after(inner.fusion)
        steps.append(Copy(moved[written].outward, places[written], Place(written), rest))
    temporaries = {places[role].tensor: inner.nbytes(roles[role]) for role in moved}
    return Recipe(tuple(steps), temporaries, spreads_nan)
