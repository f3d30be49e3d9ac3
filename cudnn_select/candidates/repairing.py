"""Puts a repair step after a program that may spoil outputs which a direct sum gets right."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..fusion import Accumulate, Activation, Bias, Fusion, Op, Residual, Unrounded
from ..policy import Policy
from ..problem import Problem, round_up
from ..program.around import Lower
from ..program.repair import Doubt, repair
from ..program.steps import (
    NARROWED,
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
from .kind import Candidate
from .rewrites.repair import Repair


def doubt_of(program: Program, p: Problem, policy: Policy) -> Doubt:
    """What the program's notes say of it, as far as the policy cares."""
    if not policy.strict_nan:
        return Doubt(0)
    if TRANSFORMS & set(program.notes) and NARROWED not in program.notes:
        return Doubt.NANS | Doubt.INFS
    # Most candidates multiply the padding by dy, which is a term only if the padding is zeros.
    return Doubt.NANS if SPREADS_NAN in program.notes or p.cropped else Doubt(0)


def _reads_out(p: Problem) -> bool:
    return Accumulate in p.fusion or Residual in p.fusion


def mends_in_place(p: Problem, doubt: Doubt) -> bool:
    """Whether a finished result shows every spoiled output, and has lost nothing to mend it by."""
    hidden = Activation in p.fusion and Doubt.INFS in doubt
    return not (_reads_out(p) or hidden or Doubt.RANGE in doubt)


def _ending_with(step: Mend, program: Program, room: int) -> Program:
    """The program writes the step's `sums`, and has its own workspace from `room` on."""

    def fixed() -> Fixed:
        assert program.fixed
        found = program.fixed()
        return found._replace(program=_ending_with(step, found.program, room))

    steps = *program.placed(A, B, step.sums, WORKSPACE.plus(room)), step
    notes = *(note for note in program.notes if note != SPREADS_NAN), REPAIRED
    return Program(steps, room + program.workspace, notes, program.suspect, program.fixed and fixed)


def mended(program: Program, p: Problem, doubt: Doubt) -> Program:
    """A whole program, and then one more read of its result."""
    return _ending_with(Mend(repair(p, doubt, None), fusion=p.fusion), program, 0)


def finished_by_repair(
    lower: Lower, p: Problem, doubt: Doubt, built_in: Iterable[type[Op]]
) -> Program:
    """What `lower` makes of the sums with some ops `built_in`, and a repair step with the rest."""
    first = Fusion(p.fusion.only(Unrounded, *built_in).store, p.fusion.load)
    rest = p.fusion.after(first)
    if bias := first.get(Bias):  # a sum that is made again still needs it
        rest = rest.having(replace(bias, scale=0.0))
    room = round_up(p.nbytes(p.written), WORKSPACE_ALIGNMENT) if _reads_out(p) else 0
    step = Mend(repair(p, doubt, first), sums=WORKSPACE if room else OUT, fusion=rest)
    return _ending_with(step, lower(p.replace(fusion=first)), room)


def with_repair(candidate: Candidate, kind: type[Repair] = Repair) -> Candidate | None:
    """None if it has one already."""
    if any(isinstance(each, Repair) for each in candidate.rewrites):
        return None
    return Candidate((kind(), *candidate.rewrites), candidate.solver)
