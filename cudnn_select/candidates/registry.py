"""The kinds of candidate, and their names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ..errors import ArgumentError
from . import gemm
from .candidate import Candidate, Rewrite, Solver
from .cudnn import classic, engine
from .direct import mma, sliding, stencil, tiled
from .direct.thin import contract, expand, outer
from .fft import solver as fft
from .rewrites import flip, fold, pad, real, repair, split, subsample, transpose

T = TypeVar("T")

#: Modules with `parse(name)` and `propose(problem, rewrites, builder)`, tried beside cuDNN's
#: engines. Stored searches record these keys; to have a kind timed again, give it a new one.
SOLVERS = {"fft": fft, "gemm": gemm, "sliding": sliding, "depthwise": tiled, "mma": mma}
SOLVERS |= {"expand": expand, "contract": contract, "outer": outer, "stencil": stencil}
#: Modules with `parse(name)` and `propose(problem)`, which yields chains of rewrites.
REWRITES = {"subsample": subsample, "transpose": transpose, "flip": flip, "pad": pad, "fold": fold}

FUSED, REPAIR = "fused", "repair"
# A search under strict_nan that knew no repair barred these, or lacked the longest stencils.
_NEED_REPAIR = frozenset({"fold", "depthwise", "sliding", "expand", "outer", "stencil"})
_MOST_REWRITES = 32


def kinds() -> frozenset[str]:
    return frozenset([*SOLVERS, *REWRITES, FUSED, REPAIR])


def new_kinds(known: frozenset[str], strict_nan: bool) -> frozenset[str]:
    """What a search that had only the `known` kinds has yet to time."""
    missing = kinds() - known
    if REPAIR not in missing:
        return missing
    return missing | _NEED_REPAIR if strict_nan else missing - {REPAIR}


def with_repair(candidate: Candidate, zeros: bool = False) -> Candidate | None:
    """None if it has one already."""
    if any(isinstance(each, repair.Repair) for each in candidate.rewrites):
        return None
    return Candidate((repair.Repair(zeros), *candidate.rewrites), candidate.solver)


def kinds_in(parts: Iterable[Rewrite | Solver]) -> set[str]:
    modules = {type(part).__module__ for part in parts}
    return {kind for kind, module in (SOLVERS | REWRITES).items() if module.__name__ in modules}


def _parse_part(name: str, parsers: Sequence[Callable[[str], T | None]], what: str) -> T:
    for parser in parsers:
        if (found := parser(name)) is not None:
            return found
    raise ArgumentError(f"{name!r} is not the name of {what}")


def parse(name: str) -> Candidate:
    """The candidate that a name stands for."""
    *rewrites, solver = name.split("/")
    if len(rewrites) > _MOST_REWRITES:
        raise ArgumentError(f"a name has at most {_MOST_REWRITES} rewrites, not {len(rewrites)}")
    rewrite_parsers = [module.parse for module in (split, real, repair, *REWRITES.values())]
    solver_parsers = [module.parse for module in (engine, classic, *SOLVERS.values())]
    chain = tuple(_parse_part(part, rewrite_parsers, "a rewrite") for part in rewrites)
    return Candidate(chain, _parse_part(solver, solver_parsers, "an engine, algorithm or kernel"))


def known(name: str) -> Candidate | None:
    """None for a stored name that only a later release has."""
    try:
        return parse(name)
    except ArgumentError:
        return None
