"""Puts a repair step after a program that may spoil outputs which a direct sum gets right."""

from __future__ import annotations

from collections.abc import Callable

from ..policy import Policy
from ..problem import Problem, round_up
from ..program.edges import Edges
from ..program.epilogue import Epilogue
from ..program.repair import Doubt, repair
from ..program.steps import (
    OUT,
    REPAIRED,
    SPREADS_NAN,
    TRANSFORMS,
    WORKSPACE,
    A,
    B,
    Fixed,
    Mend,
    Program,
)
from ..runtime.memory import WORKSPACE_ALIGNMENT


def doubt_of(program: Program, p: Problem, policy: Policy) -> Doubt:
    """What the program's notes say of it, as far as the policy cares."""
    if not policy.strict_nan:
        return Doubt(0)
    if TRANSFORMS & set(program.notes):
        return Doubt.NANS | Doubt.INFS
    # Most candidates multiply the padding by dy, which is a term only if the padding is zeros.
    return Doubt.NANS if SPREADS_NAN in program.notes or p.cropped else Doubt(0)


def mends_in_place(p: Problem, doubt: Doubt) -> bool:
    """Whether a finished result shows every spoiled output, and has lost nothing to mend it by."""
    hidden = p.activation and Doubt.INFS in doubt
    return not (p.accumulates or p.residual or hidden or Doubt.RANGE in doubt)


def _ending_with(step: Mend, program: Program, room: int) -> Program:
    """The program writes the step's `sums`, and has its own workspace from `room` on."""

    def fixed() -> Fixed:
        assert program.fixed
        found = program.fixed()
        return found._replace(program=_ending_with(step, found.program, room))

    steps = *program.placed(A, B, step.sums, WORKSPACE.plus(room)), step
    notes = *(note for note in program.notes if note != SPREADS_NAN), REPAIRED
    return Program(steps, room + program.workspace, notes, program.suspect, program.fixed and fixed)


def mended(
    program: Program, p: Problem, epilogue: Epilogue, doubt: Doubt, edges: Edges | None = None
) -> Program:
    """A whole program, and then one more read of its result."""
    epilogue = edges.carried(epilogue) if edges else epilogue
    return _ending_with(Mend(repair(p, doubt, None, edges), epilogue=epilogue), program, 0)


def finished_by_repair(
    lower: Callable[[Problem, Epilogue], Program],
    p: Problem,
    epilogue: Epilogue,
    doubt: Doubt,
    *,
    keeps_alpha: bool,
    keeps_bias: bool,
) -> Program:
    """What `lower` makes of the bare sums, and a repair step that applies the epilogue."""
    inner = p.bare.replace(accumulates=False, scaled=p.scaled and keeps_alpha)
    if keeps_bias and p.bias:
        inner = inner.replace(bias=True, wide_bias=p.wide_bias)
    built_in = epilogue.share(inner)
    rest = epilogue._replace(alpha=1.0) if inner.scaled else epilogue
    rest = rest._replace(bias=0.0) if inner.bias else rest
    apart = p.accumulates or p.residual  # the old `out` must outlast the sums
    room = round_up(p.nbytes(p.written), WORKSPACE_ALIGNMENT) if apart else 0
    step = Mend(repair(p, doubt, built_in), sums=WORKSPACE if apart else OUT, epilogue=rest)
    return _ending_with(step, lower(inner, built_in), room)
