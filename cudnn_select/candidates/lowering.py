"""Lowers a candidate to a flat program."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import replace

from ..errors import CudnnError, UnsupportedError
from ..problem import OPERANDS, Problem, round_up
from ..program.epilogue import Epilogue
from ..program.finish import finish
from ..program.repair import Doubt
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
from .candidate import Builder, Candidate, Solver, innermost
from .cudnn.classic import ClassicAlgorithm
from .cudnn.engine import CudnnEngine, ranked_engines
from .direct import mma
from .direct.stencil import Stencil
from .fft.solver import Fourier
from .repairing import doubt_of, finished_by_repair, mended, mends_in_place
from .rewrites.fold import Fold
from .rewrites.pad import Pad
from .rewrites.real import Real
from .rewrites.recipe import Copy, Place, Recipe
from .rewrites.repair import Repair


def lower(candidate: Candidate, p: Problem, epilogue: Epilogue, builder: Builder) -> Program:
    """Raises UnsupportedError or CudnnError if it cannot run, or if the policy bars it."""
    asked = [each for each in candidate.rewrites if isinstance(each, Repair)]
    rewrites = tuple(each for each in candidate.rewrites if each not in asked)
    candidate = Candidate(rewrites, solver := candidate.solver)
    program = _lowered(candidate, p.replace(cropped=False) if p.cropped else p, epilogue, builder)
    doubt = doubt_of(program, p, builder.policy)
    if asked:
        doubt |= Doubt.NANS | Doubt.ZERO if asked[0].zeros else Doubt.NANS
        doubt |= Doubt.RANGE if p.rescales else Doubt(0)
        if p.activation or doubt != Doubt.NANS:  # the check has found that it does those badly
            return _repaired(candidate, p, epilogue, builder, doubt, keeps_alpha=not p.rescales)
    # A factor that comes with each launch is applied by the last kernel, to rounded sums.
    if p.variable and p.rescales and (rewrites or not solver.takes_epilogue):
        doubt |= Doubt.RANGE
    if not doubt:
        return program
    # Where a kernel of its own would apply the epilogue, the repair step may as well.
    has_own_kernel = not (rewrites or solver.takes_epilogue) and (p.bias or p.activation)
    if mends_in_place(p, doubt) and not has_own_kernel:
        return mended(program, p, epilogue, doubt)
    return _repaired(candidate, p, epilogue, builder, doubt, keeps_alpha=True)


def _repaired(
    candidate: Candidate,
    p: Problem,
    epilogue: Epilogue,
    builder: Builder,
    doubt: Doubt,
    keeps_alpha: bool,
) -> Program:
    def sums(inner: Problem, built_in: Epilogue) -> Program:
        return _lowered(candidate, inner, built_in, builder)

    fused = isinstance(candidate.solver, CudnnEngine) and candidate.solver.fused  # it needs a bias
    return finished_by_repair(sums, p, epilogue, doubt, keeps_alpha=keeps_alpha, keeps_bias=fused)


def _lowered(candidate: Candidate, p: Problem, epilogue: Epilogue, builder: Builder) -> Program:
    rewrites, solver = candidate
    if not rewrites and (other := stand_in(solver, p, builder)):
        return _lowered(other, p, epilogue, builder)
    if rewrites:
        inner = Candidate(rewrites[1:], solver)
        return _flattened(rewrites[0].apply(p), inner, p, epilogue, builder)
    if solver.takes_epilogue or p == p.bare:
        return solver.lower(p, epilogue, builder)
    return _finished(solver, p, epilogue, builder)


def _finished(solver: Solver, p: Problem, epilogue: Epilogue, builder: Builder) -> Program:
    """A library's steps, and the kernel that does the rest of the epilogue."""
    bare = solver.lower(p.bare, epilogue.share(p.bare), builder)
    in_place = Kernel(finish(p), a=OUT, epilogue=epilogue._replace(alpha=1.0, beta=0.0))
    if not p.apart:
        return replace(bare, steps=(*bare.steps, in_place))
    size = round_up(p.nbytes(p.written), WORKSPACE_ALIGNMENT)
    if p.variable or builder.policy.fits(size + bare.workspace):
        last = Kernel(finish(p), a=WORKSPACE, epilogue=epilogue._replace(alpha=1.0))
        steps = *bare.placed(A, B, WORKSPACE, WORKSPACE.plus(size)), last
        return replace(bare, steps=steps, workspace=size + bare.workspace)
    # With no room for the sums, they are added to the residual.
    first = Kernel(finish(p), a=RESIDUAL, epilogue=Epilogue(beta=epilogue.beta))
    adding = solver.lower(p.bare.replace(accumulates=True), Epilogue(epilogue.alpha, 1.0), builder)
    in_place = replace(in_place, epilogue=in_place.epilogue._replace(residual=False))
    return replace(adding, steps=(first, *adding.steps, in_place))


def lower_within_limit(
    candidate: Candidate, p: Problem, epilogue: Epilogue, builder: Builder
) -> Program:
    program = lower(candidate, p, epilogue, builder)
    builder.policy.require_fit(program.workspace)
    return program


def stand_in(solver: Solver, p: Problem, builder: Builder) -> Candidate | None:
    """What runs in place of a solver on a problem that none of its kind takes."""
    if p.number.complex:
        return None if isinstance(solver, Fourier | Stencil) else Candidate((Real(),), solver)
    if p.wide and isinstance(solver, CudnnEngine | ClassicAlgorithm):  # they would round it
        chain = () if mma.applies(p) else (Fold("block", (1,) * p.rank),)
        return Candidate(chain, mma.fitted(innermost(chain, p), builder))
    if isinstance(solver, ClassicAlgorithm) and not p.evenly_padded:
        return Candidate((Pad(),), solver)
    return None


def _flattened(
    recipe: Recipe, inner: Candidate, p: Problem, epilogue: Epilogue, builder: Builder
) -> Program:
    refs: dict[str, Ref] = dict(zip(OPERANDS[p.pass_], (A, B, OUT), strict=True))
    refs["bias"], rest = BIAS, WORKSPACE
    for name, size in recipe.temporaries.items():
        refs[name], rest = rest, rest.plus(round_up(size, WORKSPACE_ALIGNMENT))

    def at(place: Place) -> Ref:
        return refs[place.tensor].plus(place.offset)

    main = _lowered(inner, recipe.inner, epilogue.share(recipe.inner), builder)
    programs, steps = {recipe.inner: main}, list[Step]()
    leftover = epilogue._replace(alpha=1.0) if recipe.inner.scaled else epilogue
    for step in recipe.steps:
        if isinstance(step, Copy):
            own = step.epilogue or leftover
            steps.append(
                Kernel(step.kernel(), a=at(step.source), out=at(step.target), epilogue=own)
            )
            continue
        part = step.problem
        if part not in programs:
            programs[part] = _remainder(inner, part, epilogue.share(part), builder, main)
        a, b, out = (at(step.tensors[role]) for role in OPERANDS[part.pass_])
        steps += programs[part].placed(a, b, out, rest, refs.get("bias'", BIAS))
    notes = tuple(dict.fromkeys((*main.notes, SPREADS_NAN))) if recipe.spreads_nan else main.notes
    return Program(tuple(steps), rest.offset + main.workspace, notes, main.suspect)


def _remainder(
    named: Candidate, p: Problem, epilogue: Epilogue, builder: Builder, main: Program
) -> Program:
    """The named candidate; for the last part of a batch that it cannot run, cuDNN's first."""
    engines = (Candidate((), engine) for engine in ranked_engines(p, builder))
    for candidate in itertools.chain([named], engines):
        with contextlib.suppress(UnsupportedError, CudnnError):
            program = _lowered(candidate, p, epilogue, builder)
            is_alike = program.suspect in (None, main.suspect)
            is_alike &= TRANSFORMS & set(program.notes) <= set(main.notes)
            if program.workspace <= main.workspace and is_alike:
                return program
    raise UnsupportedError("nothing runs the rest of the batch in the same workspace")


def empty_batch(p: Problem, epilogue: Epilogue) -> Program:
    """With no samples only the filter gradient has elements, and its sums are zero."""
    if p.written != "w":
        return Program(())
    return Program((Kernel(sum_partials(p.dtype, p.elements("w"), 0), epilogue=epilogue),))
