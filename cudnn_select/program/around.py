"""Gives the ops that a solver does not absorb a kernel before it, and one after."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import require
from ..fusion import (
    PLAIN,
    Accumulate,
    Blended,
    ConvertInput,
    ConvertOutput,
    ConvertWeights,
    Fusion,
    Gain,
    OutputPitch,
    Residual,
    Scale,
    Sparse,
    Unrounded,
)
from ..problem import OPERANDS, Problem, round_up
from ..runtime.memory import WORKSPACE_ALIGNMENT
from .finish import finish, pointwise
from .steps import OUT, WORKSPACE, A, B, Kernel, Program, Step

Lower = Callable[[Problem], Program]


def with_kernel_before(lower: Lower, p: Problem) -> Program:
    """Copies of the inputs that have been through the load ops, and then the rest."""
    inner = p.loaded.replace(fusion=Fusion(p.fusion.store, p.fusion.only(Sparse).load))
    ops = Fusion(load=p.fusion.without(Sparse, ConvertWeights).load), PLAIN
    if weights := p.fusion.get(ConvertWeights):
        ops = ops[0], Fusion(load=(ConvertInput(weights.dtype),))
    places, steps, room = [A, B], list[Step](), WORKSPACE
    for place, (role, fusion) in enumerate(zip(OPERANDS[p.pass_], ops, strict=False)):
        if fusion.load:
            border = () if place else p.border
            call = pointwise(p.dtype, inner.shape(role), p.channels_last, border)
            steps.append(Kernel(call, a=places[place], out=room, fusion=fusion))
            places[place], room = room, room.plus(round_up(inner.nbytes(role), WORKSPACE_ALIGNMENT))
    rest = lower(inner)
    steps += rest.placed(places[0], places[1], OUT, room)
    return Program(tuple(steps), room.offset + rest.workspace, rest.notes, rest.suspect)


def with_kernel_after(lower: Lower, p: Problem) -> Program:
    """The rest, and then the store ops that follow the blended ones."""
    require(Unrounded not in p.fusion, "no other op takes unrounded sums")
    require(OutputPitch not in p.fusion, "only blended ops and a gain can write a slice")
    last = Fusion(p.fusion.without(Blended, Gain).store)
    inner = p.replace(fusion=Fusion(p.fusion.only(Blended, Gain).store, p.fusion.load))
    # An operand may be `out` itself.
    apart = ConvertOutput in last or any(each.per == "element" for each in last.operands)
    require(not (apart and Accumulate in p.fusion), "beta needs the sums to be written in place")
    size = round_up(inner.nbytes(p.written), WORKSPACE_ALIGNMENT) if apart else 0
    first, sums = lower(inner), WORKSPACE if apart else OUT
    call = pointwise(p.dtype, p.shape(p.written), p.channels_last)
    steps = *first.placed(A, B, sums, WORKSPACE.plus(size)), Kernel(call, a=sums, fusion=last)
    return Program(steps, size + first.workspace, first.notes, first.suspect)


def with_finish_after(lower: Lower, p: Problem) -> Program:
    """The sums, and then the whole epilogue, since a gain comes before it and a pitch after it."""
    require(p.written != "w" and not p.number.complex, "a gain or a pitch needs a real activation")
    require(p.channels_last or OutputPitch not in p.fusion, "a slice needs channels last")
    inner = p.replace(fusion=Fusion(p.fusion.only(Scale).store, p.fusion.load))
    apart = p.fusion.only(OutputPitch, Accumulate, Residual).store
    size = round_up(p.nbytes(p.written), WORKSPACE_ALIGNMENT) if apart else 0
    first, sums = lower(inner), WORKSPACE if apart else OUT
    last = Kernel(finish(p), a=sums, fusion=Fusion(p.fusion.after(inner.fusion).store))
    steps = *first.placed(A, B, sums, WORKSPACE.plus(size)), last
    return Program(steps, size + first.workspace, first.notes, first.suspect)
