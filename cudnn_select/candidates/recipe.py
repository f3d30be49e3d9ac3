"""What a rewrite makes of a problem: inner problems and our kernels, over named buffers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..errors import CudnnError, UnsupportedError
from ..lowlevel import Handle
from ..problem import OPERANDS, ROLES, Problem, Role, round_up
from ..runtime.context import Context
from ..runtime.kernels import INDEX_LIMIT, KernelCall
from ..runtime.memory import WORKSPACE_ALIGNMENT
from .base import Builder, Candidate, Launch, Run, require
from .engine import ranked_engines


class Ref(NamedTuple):
    """A byte offset into "x", "w", "y" or one of the recipe's temporaries."""

    buffer: str
    offset: int = 0


@dataclass(frozen=True)
class Solve:
    """An inner problem. It gets alpha, beta and the bias if its `Problem` says that it has them."""

    problem: Problem
    tensors: Mapping[Role, Ref]


@dataclass(frozen=True)
class Copy:
    """One of our kernels. The `last` one applies beta, the bias and, if `scales`, alpha."""

    kernel: KernelCall
    source: Ref
    target: Ref
    last: bool = False
    scales: bool = False

    def scalars(self, alpha: float, beta: float) -> tuple[float, float, float]:
        return alpha if self.scales else 1, alpha if self.last else 0, beta if self.last else 0


@dataclass(frozen=True)
class Recipe:
    steps: tuple[Solve | Copy, ...]
    temporaries: Mapping[str, int]  # bytes
    spreads_nan: bool = False

    @property
    def inner(self) -> Problem:
        return next(step.problem for step in self.steps if isinstance(step, Solve))


class Rewrite(Protocol):
    """A restatement of problems. It is plain, hashable data, and its name says all of it."""

    @property
    def name(self) -> str: ...

    def apply(self, problem: Problem) -> Recipe:
        """Raises UnsupportedError where the restatement does not hold."""
        ...


class Mover(Protocol):
    """Carries one tensor between the caller's form and the inner problem's."""

    def inward(self) -> KernelCall: ...

    def outward(self) -> KernelCall: ...


def is_small(problem: Problem) -> bool:
    return max(map(problem.elements, ROLES)) < INDEX_LIMIT


def require_small(*problems: Problem) -> None:
    require(
        all(map(is_small, problems)), "its copies stop at 2**31 elements; split the batch first"
    )


def keeps_alpha(problem: Problem) -> bool:
    """Whether the inner problem must apply alpha: in float16 the unscaled sum may overflow."""
    return problem.scaled and problem.dtype == "float16"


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
    require_small(outer, inner)
    roles = roles or {role: role for role in ROLES}
    moved = {role: mover for role, mover in movers.items() if mover}
    refs = {role: Ref(f"{role}'" if role in moved else role) for role in ROLES}
    *read, written = OPERANDS[outer.pass_]
    steps: list[Solve | Copy] = [
        Copy(moved[role].inward(), Ref(role), refs[role]) for role in read if role in moved
    ]
    if written in moved:
        inner = inner.replace(bias=False, accumulates=False, scaled=keeps_alpha(outer))
    steps.append(Solve(inner, {roles[role]: refs[role] for role in ROLES}))
    if written in moved:
        kernel = moved[written].outward()
        steps.append(Copy(kernel, refs[written], Ref(written), last=True, scales=not inner.scaled))
    temporaries = {refs[role].buffer: inner.nbytes(roles[role]) for role in moved}
    return Recipe(tuple(steps), temporaries, spreads_nan)


@dataclass(frozen=True)
class Rewritten:
    """A candidate: a rewrite, and the candidate that runs its inner problem."""

    rewrite: Rewrite
    inner: Candidate

    @property
    def name(self) -> str:
        return f"{self.rewrite.name}/{self.inner.name}"

    def prepare(self, problem: Problem, builder: Builder, alpha: float, beta: float) -> Launch:
        recipe = self.rewrite.apply(problem)
        spreads = recipe.spreads_nan and builder.policy.strict_nan
        require(not spreads, "it spreads Inf and NaN, and strict_nan is True")
        # At run time an address is one of (a, b, out, bias, workspace, null) plus an offset.
        places: dict[str, tuple[int, int]] = {
            role: (slot, 0) for slot, role in enumerate(OPERANDS[problem.pass_])
        }
        used = 0
        for name, size in recipe.temporaries.items():
            places[name] = 4, used
            used += round_up(size, WORKSPACE_ALIGNMENT)

        def place(ref: Ref) -> tuple[int, int]:
            slot, offset = places[ref.buffer]
            return slot, offset + ref.offset

        launches: dict[Problem, Launch] = {}
        program, on_gpu = [], isinstance(builder.target, Handle)
        for step in recipe.steps:
            if isinstance(step, Copy):
                run = _kernel_run(step, alpha, beta) if on_gpu else _needs_gpu
                operands, biased = (step.source, step.source, step.target), step.last
            else:
                p = step.problem
                if p not in launches:
                    scalars = alpha if p.scaled else 1, beta if p.accumulates else 0
                    launches[p] = self._solver(p, builder, *scalars, launches.get(recipe.inner))
                run, biased = launches[p].run, p.bias
                first, second, third = (step.tensors[role] for role in OPERANDS[p.pass_])
                operands = first, second, third
            a, b, out = map(place, operands)
            program.append((run, *a, *b, *out, 3 if biased else 5))

        def run_all(context: Context, a: int, b: int, out: int, bias: int, workspace: int) -> None:
            at, rest = (a, b, out, bias, workspace, 0), workspace + used
            for run, i, di, j, dj, k, dk, bias_slot in program:
                run(context, at[i] + di, at[j] + dj, at[k] + dk, at[bias_slot], rest)

        notes = launches[recipe.inner].notes + ("SPREADS_NAN",) * recipe.spreads_nan
        return Launch(run_all, used + max(each.workspace for each in launches.values()), notes)

    def _solver(
        self, problem: Problem, builder: Builder, alpha: float, beta: float, main: Launch | None
    ) -> Launch:
        """The named candidate; for a remainder that it cannot run, cuDNN's first that can."""
        if main is None:
            return self.inner.prepare(problem, builder, alpha, beta)
        for candidate in itertools.chain([self.inner], ranked_engines(problem, builder)):
            with contextlib.suppress(UnsupportedError, CudnnError):
                launch = candidate.prepare(problem, builder, alpha, beta)
                if launch.workspace <= main.workspace:
                    return launch
        raise UnsupportedError("nothing runs the rest of the batch in the same workspace")


def _kernel_run(step: Copy, alpha: float, beta: float) -> Run:
    launch = step.kernel.bind(*step.scalars(alpha, beta))
    return lambda context, a, b, out, bias, _: launch(context.stream, a, b, out, bias)


def _needs_gpu(*_: object) -> None:
    raise UnsupportedError("this was prepared for a device profile, so it cannot run")


def wrap(rewrites: tuple[Rewrite, ...], leaf: Candidate) -> Candidate:
    return Rewritten(rewrites[0], wrap(rewrites[1:], leaf)) if rewrites else leaf


def unwrap(candidate: Candidate) -> tuple[tuple[Rewrite, ...], Candidate]:
    if not isinstance(candidate, Rewritten):
        return (), candidate
    rest, leaf = unwrap(candidate.inner)
    return (candidate.rewrite, *rest), leaf


def innermost(rewrites: tuple[Rewrite, ...], problem: Problem) -> Problem:
    for rewrite in rewrites:
        problem = rewrite.apply(problem).inner
    return problem
