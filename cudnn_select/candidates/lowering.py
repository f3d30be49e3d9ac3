"""Lowers a candidate to a flat program."""

from __future__ import annotations

import contextlib
import functools
import itertools
from dataclasses import replace

from ..errors import CudnnError, UnsupportedError, require
from ..fusion import (
    Accumulate,
    Activation,
    Bias,
    Blended,
    Factor,
    Fusion,
    Gain,
    Op,
    OutputPitch,
    Residual,
    Scale,
    Sparse,
    Statistics,
    Unrounded,
    Whole,
)
from ..problem import OPERANDS, Problem, round_up
from ..program.around import with_finish_after, with_kernel_after, with_kernel_before
from ..program.finish import finish
from ..program.repair import Doubt, is_repairable
from ..program.statistics import with_statistics_after
from ..program.steps import (
    BIAS,
    OUT,
    RESIDUAL,
    SPREADS_NAN,
    TRANSFORMS,
    WORKSPACE,
    A,
    B,
    Kernel,
    Program,
    Ref,
    Step,
)
from ..program.sums import sum_partials
from ..runtime.memory import WORKSPACE_ALIGNMENT
from .builder import Builder
from .cudnn.engine import ranked_engines
from .kind import Candidate, Solver, Trait, Transform
from .repairing import doubt_of, finished_by_repair, mended, mends_in_place
from .rewrites.real import Real
from .rewrites.recipe import Copy, Place, Recipe
from .rewrites.repair import Repair


def lower(candidate: Candidate, p: Problem, builder: Builder) -> Program:
    """Raises UnsupportedError or CudnnError if it cannot run, or if the policy bars it."""
    asked = [each.doubt for each in candidate.rewrites if isinstance(each, Repair)]
    rewrites = tuple(each for each in candidate.rewrites if not isinstance(each, Repair))
    solver = candidate.solver
    bare, is_restated = (
        Candidate(rewrites, solver),
        rewrites and not isinstance(rewrites[0], Transform),
    )
    if is_restated and any(map(rewrites[0].absorbs, p.fusion)):
        rest = tuple(each for each in candidate.rewrites if each is not rewrites[0])
        return lower(Candidate(rest, solver), rewrites[0].apply(p).inner, builder)
    left = p.fusion.where(lambda op: not bare.absorbs(op) or (asked and not is_repairable(op)))
    require(Whole not in left, "it cannot round as SciPy's integers need")
    again = functools.partial(lower, candidate, builder=builder)
    if left.store and Statistics in p.fusion:
        return with_statistics_after(again, p).taking(p.fusion)
    if left.store and p.fusion.without(Blended, Unrounded, Gain, OutputPitch).store:
        return with_kernel_after(again, p).taking(p.fusion)
    if left.store and p.fusion.only(Gain, OutputPitch).store:
        return with_finish_after(again, p).taking(p.fusion)
    if left.without(Sparse).load:
        return with_kernel_before(again, p).taking(p.fusion)

    def sums(inner: Problem) -> Program:
        fusion = inner.fusion.without(Sparse) if Sparse in left else inner.fusion
        return _lowered(bare, inner.replace(fusion=fusion, cropped=False), builder)

    program = sums(p)
    doubt = doubt_of(program, p, builder.policy)
    if Sparse in left:
        doubt |= Doubt.NANS | Doubt.INFS
    # A factor that comes with each launch is applied by the last kernel, to rounded sums.
    if p.rescales and (asked or Factor in left):
        doubt |= Doubt.RANGE
    if asked:
        doubt |= asked[0]
    if not doubt:
        return program.taking(p.fusion)
    # The check has found that it does those badly.
    is_distrusted = asked and (Activation in p.fusion or doubt != Doubt.NANS)
    # Where a kernel of its own would apply the blended ops, the repair step may as well.
    has_own_kernel = not rewrites and (Bias in left or Activation in left)
    if mends_in_place(p, doubt) and not (has_own_kernel or is_distrusted):
        return mended(program, p, doubt).taking(p.fusion)
    built_in: list[type[Op]] = [] if asked and p.rescales else [Scale]
    if Trait.FUSED in solver.traits:  # it needs one
        built_in.append(Bias)
    return finished_by_repair(sums, p, doubt, built_in).taking(p.fusion)


def _lowered(candidate: Candidate, p: Problem, builder: Builder) -> Program:
    rewrites, solver = candidate
    rest = Candidate(rewrites[1:], solver)
    if rewrites and isinstance(rewrites[0], Transform):
        return rewrites[0].around(p, builder, functools.partial(_lowered, rest, builder=builder))
    if rewrites:
        return _flattened(rewrites[0].apply(p), rest, p, builder)
    if other := stand_in(solver, p, builder):
        return _lowered(other, p, builder)
    if all(map(solver.absorbs, p.fusion)):
        return solver.lower(p, builder)
    return _finished(solver, p, builder)


def _finished(solver: Solver, p: Problem, builder: Builder) -> Program:
    """The solver's steps, and the kernel that does the blended ops which it does not."""
    taken = Fusion(p.bare.fusion.where(solver.absorbs).store, p.fusion.load)
    require(Unrounded in taken or Unrounded not in p.fusion, "it would round its sums")
    first, rest = (
        solver.lower(p.replace(fusion=taken), builder),
        Fusion(p.fusion.after(taken).store),
    )
    in_place = Kernel(finish(p), a=OUT, fusion=rest.without(Accumulate, Residual))
    if Residual not in rest and (Accumulate in taken or Accumulate not in rest):
        return replace(first, steps=(*first.steps, in_place))
    size = round_up(p.nbytes(p.written), WORKSPACE_ALIGNMENT)
    may_add = Factor not in rest and solver.absorbs(Accumulate()) and Scale not in rest
    if builder.policy.fits(size + first.workspace) or not may_add:
        last = Kernel(finish(p), a=WORKSPACE, fusion=rest)
        steps = *first.placed(A, B, WORKSPACE, WORKSPACE.plus(size)), last
        return replace(first, steps=steps, workspace=size + first.workspace)
    # With no room for the sums, they are added to the residual.
    start = Kernel(finish(p), a=RESIDUAL, fusion=rest.only(Accumulate))
    adding = solver.lower(p.replace(fusion=taken.having(Accumulate(1.0))), builder)
    return replace(adding, steps=(start, *adding.steps, in_place))


def lower_within_limit(candidate: Candidate, p: Problem, builder: Builder) -> Program:
    program = lower(candidate, p, builder)
    builder.policy.require_fit(program.workspace)
    return program


def stand_in(solver: Solver, p: Problem, builder: Builder) -> Candidate | None:
    """What runs in place of a solver on a problem that none of its kind takes."""
    if p.number.complex and Trait.COMPLEX not in solver.traits:
        return Candidate((Real(),), solver)
    return solver.stand_in(p, builder)


def _flattened(recipe: Recipe, inner: Candidate, p: Problem, builder: Builder) -> Program:
    refs: dict[str, Ref] = dict(zip(OPERANDS[p.pass_], (A, B, OUT), strict=True))
    refs["bias"], rest = BIAS, WORKSPACE
    for name, size in recipe.temporaries.items():
        refs[name], rest = rest, rest.plus(round_up(size, WORKSPACE_ALIGNMENT))

    def at(place: Place) -> Ref:
        return refs[place.tensor].plus(place.offset)

    main = _lowered(inner, recipe.inner, builder)
    programs, steps = {recipe.inner: main}, list[Step]()

    for step in recipe.steps:
        if isinstance(step, Copy):
            source, target = at(step.source), at(step.target)
            steps.append(Kernel(step.kernel(), a=source, out=target, fusion=step.fusion))
            continue
        part = step.problem
        if part not in programs:
            programs[part] = _remainder(inner, part, builder, main)
        a, b, out = (at(step.tensors[role]) for role in OPERANDS[part.pass_])
        steps += programs[part].placed(a, b, out, rest, refs.get("bias'", BIAS))
    notes = tuple(dict.fromkeys((*main.notes, SPREADS_NAN))) if recipe.spreads_nan else main.notes
    return Program(tuple(steps), rest.offset + main.workspace, notes, main.suspect)


def _remainder(named: Candidate, p: Problem, builder: Builder, main: Program) -> Program:
    """The named candidate; for the last part of a batch that it cannot run, cuDNN's first."""
    engines = (Candidate((), engine) for engine in ranked_engines(p, builder))
    for candidate in itertools.chain([named], engines):
        with contextlib.suppress(UnsupportedError, CudnnError):
            program = _lowered(candidate, p, builder)
            is_alike = program.suspect in (None, main.suspect)
            is_alike &= TRANSFORMS & set(program.notes) <= set(main.notes)
            if program.workspace <= main.workspace and is_alike:
                return program
    raise UnsupportedError("nothing runs the rest of the batch in the same workspace")


def empty_batch(p: Problem) -> Program:
    """With no samples only the filter gradient has elements, and its sums are zero."""
    zeros = Kernel(sum_partials(p.dtype_of("w"), p.elements("w"), 0), fusion=p.fusion)
    return Program((zeros,) if p.written == "w" else ()).taking(p.fusion)
