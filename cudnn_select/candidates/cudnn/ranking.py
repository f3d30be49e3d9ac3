"""Candidates in cuDNN's own order."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from ...errors import CudnnError, UnsupportedError
from ...lowlevel.enums import HeuristicMode
from ...problem import Problem
from ..builder import Builder
from ..kind import Candidate, Chain, innermost
from ..rewrites.pad import Pad
from ..rewrites.real import Real
from ..rewrites.split import split_if_huge, splits
from ..rewrites.transpose import Transpose
from .barred import is_ordinary
from .classic import ClassicAlgorithm, ranked_algorithms
from .engine import CudnnEngine, CudnnSolver, graph_of, ranked_engines


def _as_real(p: Problem) -> Chain:
    return (Real(),) if p.number.complex else ()


def needed_chain(problem: Problem) -> Chain:
    """What cuDNN needs to take the problem at all. Only transposed layers crop their input."""
    crops = any(after < 0 for _, after in problem.padding)
    return (*_as_real(problem), Pad()) if crops else _as_real(problem)


def in_cudnn_order(
    problem: Problem, builder: Builder, chain: Chain = (), fused: bool = False
) -> Iterator[Candidate]:
    """cuDNN's ranked engines for the problem that `chain` leads to, or what stands in for them."""
    with contextlib.suppress(CudnnError, UnsupportedError):
        chain += needed_chain(innermost(chain, problem))
        inner = innermost(chain, problem)
        for engine in ranked_engines(inner, builder, fused):
            if other := engine.stand_in(inner, builder):
                yield Candidate(chain + other.rewrites, other.solver)
                return
            yield Candidate(chain, engine)


def as_cudnn_ranks(p: Problem, builder: Builder) -> Iterator[Candidate]:
    """cuDNN's ranking; after it, those of equal problems that ask less of it."""
    # In a huge filter gradient the fast engines sum in 16 bits.
    chains: list[Chain] = [split_if_huge(p) if p.written == "w" else (), (), *Pad.propose(p.core)]
    for chain in dict.fromkeys(chains + [(each,) for each in splits(p)]):
        yield from in_cudnn_order(p, builder, chain)


def as_classic_ranks(problem: Problem, builder: Builder) -> Iterator[Candidate]:
    """Get's ranking; then that for the other memory order, since some dtypes have only one."""
    real = _as_real(problem)
    for chain in (real, (*real, Transpose())):
        for algorithm in ranked_algorithms(innermost(chain, problem), builder):
            yield Candidate(chain, algorithm)


def safer_than(candidate: Candidate, p: Problem, builder: Builder) -> list[Candidate]:
    """For one of cuDNN's on unusual geometry: no padding at all, or its plainest engines."""
    chain, solver = candidate
    chain += _as_real(innermost(chain, p))
    inner = innermost(chain, p).core
    if is_ordinary(inner) or not isinstance(solver, CudnnSolver):
        return []
    if isinstance(solver, ClassicAlgorithm):
        return [Candidate((*chain, Pad()), solver)]
    padded = itertools.islice(in_cudnn_order(p, builder, (*chain, Pad())), 8)
    plainest = graph_of(inner, builder).heuristics(HeuristicMode.FALLBACK)
    return [*padded, *(Candidate(chain, CudnnEngine(config)) for config in plainest)]


def like(pin: Candidate, p: Problem, builder: Builder) -> Iterator[Iterator[Candidate]]:
    """Rankings to suggest in the place of a pin that cannot run, those most like it first."""
    if isinstance(pin.solver, ClassicAlgorithm) and not p.number.complex:
        with contextlib.suppress(CudnnError, UnsupportedError):
            yield iter([Candidate((), each) for each in ranked_algorithms(p, builder)])
    for chain in dict.fromkeys([pin.rewrites, ()]):
        yield in_cudnn_order(p, builder, chain)
