"""The candidates for a problem, in families that share their rewrites."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ..errors import CudnnError, UnsupportedError
from ..lowlevel import HeuristicMode
from ..problem import Problem
from ..program.epilogue import Epilogue
from . import estimate
from .candidate import Builder, Candidate, Chain, chain_name, innermost
from .cudnn.barred import is_ordinary
from .cudnn.classic import ClassicAlgorithm, ranked_algorithms
from .cudnn.engine import CudnnEngine, compiles, fuses, graph_of, ranked_engines
from .direct import stencil
from .fft import solver as fft
from .lowering import lower, stand_in
from .registry import FUSED, REWRITES, SOLVERS, kinds_in
from .rewrites import pad
from .rewrites.pad import Pad
from .rewrites.real import Real
from .rewrites.split import split_if_huge, splits
from .rewrites.transpose import Transpose


def needed_chain(problem: Problem) -> Chain:
    """What cuDNN needs to take the problem at all. Only transposed layers crop their input."""
    crops = any(after < 0 for _, after in problem.padding)
    return (*[Real()] * problem.number.complex, *[Pad()] * crops)


def in_cudnn_order(
    problem: Problem, builder: Builder, chain: Chain = (), fused: bool = False
) -> Iterator[Candidate]:
    """cuDNN's ranked engines for the problem that `chain` leads to, or what stands in for them."""
    with contextlib.suppress(CudnnError, UnsupportedError):
        chain += needed_chain(innermost(chain, problem))
        inner = innermost(chain, problem)
        for engine in ranked_engines(inner, builder, fused):
            if other := stand_in(engine, inner, builder):
                yield Candidate(chain + other.rewrites, other.solver)
                return
            yield Candidate(chain, engine)


def as_cudnn_ranks(p: Problem, builder: Builder) -> Iterator[Candidate]:
    """cuDNN's ranking; after it, those of equal problems that ask less of it."""
    # In a huge filter gradient the fast engines sum in 16 bits.
    chains: list[Chain] = [split_if_huge(p) if p.written == "w" else (), (), *pad.propose(p)]
    for chain in dict.fromkeys(chains + [(each,) for each in splits(p)]):
        yield from in_cudnn_order(p, builder, chain)


def as_classic_ranks(problem: Problem, builder: Builder) -> Iterator[Candidate]:
    """Get's ranking; then that for the other memory order, since some dtypes have only one."""
    real: Chain = (Real(),) * problem.number.complex
    for chain in (real, (*real, Transpose())):
        for algorithm in ranked_algorithms(innermost(chain, problem), builder):
            yield Candidate(chain, algorithm)


@dataclass(frozen=True)
class Family:
    """Candidates that share their rewrites. cuDNN's fused graphs are a family apart."""

    chain: Chain
    estimate: float
    inner: Problem
    problem: Problem
    builder: Builder
    fused: bool = False

    @classmethod
    def of(cls, chain: Chain, problem: Problem, builder: Builder) -> Family:
        return cls(chain, *estimate.rewritten(chain, problem, builder), problem, builder)

    @property
    def name(self) -> str:
        return chain_name(self.chain)

    @property
    def pattern(self) -> str:
        return f"{self.name}/{'fused' * self.fused}*".removeprefix("/")

    def holds(self, candidate: Candidate) -> bool:
        fused = isinstance(candidate.solver, CudnnEngine) and candidate.solver.fused
        return (candidate.rewrites, fused) == (self.chain, self.fused)

    @cached_property
    def own(self) -> list[Candidate]:
        """Those that do not come from cuDNN, likeliest first."""
        kinds = () if self.fused else SOLVERS.values()
        solvers = (s for kind in kinds for s in kind.propose(self.inner, self.chain, self.builder))
        found = [Candidate(self.chain, solver) for solver in solvers]
        if self.chain and not self.fused and self.chain == needed_chain(self.problem):
            native = (
                each
                for kind in (fft, stencil)
                for each in kind.propose(self.problem, (), self.builder)
            )
            found[:0] = (Candidate((), each) for each in native)
        return found

    @cached_property
    def engines(self) -> Iterator[Candidate]:
        """Those of cuDNN's ranking that have not been taken from here yet."""
        return in_cudnn_order(self.problem, self.builder, self.chain, self.fused)


def families(
    problem: Problem, builder: Builder, most_of_a_kind: int, among: Iterable[Chain] | None = None
) -> list[Family]:
    """The problem as it stands, then its restatements (all, or `among` some), best first.

    Estimates compare block sizes better than they compare kinds, so each kind keeps its best few.
    A huge problem is split first, since our copies and cuDNN's fast engines need that.
    """
    whole = needed_chain(problem)
    base = (*split_if_huge(problem), *whole)
    if among is None:
        inner = innermost(base, problem)
        among = (base + chain for kind in REWRITES.values() for chain in kind.propose(inner))
    by_inner: dict[Problem, Family] = {}  # some chains differ only in name
    for chain in (each for each in among if each not in (whole, base)):
        with contextlib.suppress(UnsupportedError):
            family = Family.of(chain, problem, builder)
            if family.estimate <= by_inner.setdefault(family.inner, family).estimate * 0.999:
                by_inner[family.inner] = family
    found = [Family.of(chain, problem, builder) for chain in dict.fromkeys([whole, base])]
    counts = Counter[str]()
    for family in sorted(by_inner.values(), key=lambda family: family.estimate):
        counts[pattern := re.sub(r"\d[\dx]*", "", family.name)] += 1
        if counts[pattern] <= most_of_a_kind:
            found.append(family)
    # The estimates are of a free epilogue, so of two equal ones the fused family goes first.
    fused = [replace(f, fused=True, estimate=0.99 * f.estimate) for f in found if fuses(f.inner)]
    return [found[0], *fused, *found[1:]]


def involving(
    kinds: Collection[str], p: Problem, builder: Builder, best: float
) -> Iterator[Candidate]:
    """The likeliest candidates of some kinds, where they may beat the `best` time."""
    for family in families(p, builder, 4):
        if family.estimate < best or not family.chain:
            is_new = not kinds_in(family.chain).isdisjoint(kinds)
            is_new |= family.fused and FUSED in kinds
            yield from (each for each in family.own if not kinds_in(each.parts).isdisjoint(kinds))
            engines = (each for each in family.engines if not compiles(each, p, builder))
            yield from itertools.islice(engines, 6 * is_new)


def split_to_fit(
    candidate: Candidate, limit: int, p: Problem, builder: Builder
) -> Candidate | None:
    """The candidate on the largest parts of the batch that need no more than `limit`."""
    previous, builder = None, replace(builder, policy=builder.policy.within(limit))
    for each in splits(p):
        with contextlib.suppress(CudnnError, UnsupportedError):
            smaller = Candidate((each, *candidate.rewrites), candidate.solver)
            if other := stand_in(smaller.solver, innermost(smaller.rewrites, p), builder):
                smaller = Candidate(smaller.rewrites + other.rewrites, other.solver)
            workspace = lower(smaller, p, Epilogue.trial(p), builder).workspace
            if workspace <= limit:
                return smaller
            if previous is not None and workspace > 0.9 * previous:
                break  # what is left does not depend on the batch
            previous = workspace
    return None


def safer_than(candidate: Candidate, p: Problem, builder: Builder) -> list[Candidate]:
    """For one of cuDNN's on unusual geometry: no padding at all, or its plainest engines."""
    chain, solver = candidate
    chain += (Real(),) * innermost(chain, p).number.complex
    inner = innermost(chain, p)
    if is_ordinary(inner) or not isinstance(solver, CudnnEngine | ClassicAlgorithm):
        return []
    if isinstance(solver, ClassicAlgorithm):
        return [Candidate((*chain, Pad()), solver)]
    padded = itertools.islice(in_cudnn_order(p, builder, (*chain, Pad())), 8)
    plainest = graph_of(inner, builder).heuristics(HeuristicMode.FALLBACK)
    return [*padded, *(Candidate(chain, CudnnEngine(config)) for config in plainest)]
