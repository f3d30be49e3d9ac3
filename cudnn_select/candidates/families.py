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
from ..fusion import Gain, OutputPitch, Sparse, Whole
from ..problem import Problem
from . import estimate, registry
from .builder import Builder
from .cudnn.engine import FusedEngine, fuses
from .cudnn.ranking import in_cudnn_order, needed_chain
from .kind import Candidate, Chain, Solver, Trait, chain_name, innermost
from .lowering import lower, stand_in
from .rewrites.blocks import Blocks
from .rewrites.split import split_if_huge, splits
from .winograd.solver import Winograd

_FAR_AHEAD = 0.85


def _proposed(
    kinds: Iterable[type[Solver]], chain: Chain, p: Problem, builder: Builder
) -> Iterator[Candidate]:
    for kind in kinds:
        if (whole := p.fusion.get(Whole)) is None or kind.absorbs(whole):
            seen = p if all(map(kind.absorbs, p.fusion.without(Sparse).load)) else p.loaded
            yield from (Candidate(chain, each) for each in kind.propose(seen, chain, builder))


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
        seconds, inner = estimate.rewritten(chain, problem, builder)
        if chain and builder.policy.takes_transforms:  # fewer products beat any direct sum
            for each in _proposed([Winograd], chain, inner, builder):
                seconds = min(seconds, estimate.of(each, problem, builder))
        return cls(chain, seconds, inner, problem, builder)

    @property
    def name(self) -> str:
        return chain_name(self.chain)

    @property
    def pattern(self) -> str:
        return f"{self.name}/{'fused' if self.fused else ''}*".removeprefix("/")

    def holds(self, candidate: Candidate) -> bool:
        fused = Trait.FUSED in candidate.solver.traits
        return (candidate.rewrites, fused) == (self.chain, self.fused)

    @cached_property
    def own(self) -> list[Candidate]:
        """Those that do not come from cuDNN, likeliest first."""
        if self.fused:
            return []
        found = list(_proposed(registry.SOLVERS, self.chain, self.inner, self.builder))
        if self.chain and self.chain == needed_chain(self.problem):
            native = [kind for kind in registry.SOLVERS if Trait.COMPLEX in kind.traits]
            found[:0] = _proposed(native, (), self.problem, self.builder)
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
        inner = innermost(base, problem).core
        chains = [chain for kind in registry.REWRITES for chain in kind.propose(inner)]
        chains += [chain for kind in registry.TRANSFORMS for chain in kind.offer(inner, builder)]
        among = itertools.chain(Blocks.propose(problem), (base + chain for chain in chains))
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
    fusing = () if problem.fusion.only(Gain, OutputPitch).store else found  # see with_finish_after
    fused = [replace(f, fused=True, estimate=0.99 * f.estimate) for f in fusing if fuses(f.inner)]
    return [found[0], *fused, *found[1:]]


def involving(
    kinds: Collection[str], p: Problem, builder: Builder, best: float
) -> Iterator[Candidate]:
    """The likeliest candidates of some kinds, where they may beat the `best` time."""
    for family in families(p, builder, 4):
        if family.estimate < best or not family.chain:
            is_new = not registry.kinds_in(family.chain).isdisjoint(kinds)
            is_new |= family.fused and FusedEngine.kind in kinds
            yield from (
                each for each in family.own if not registry.kinds_in(each.parts).isdisjoint(kinds)
            )
            engines = (each for each in family.engines if not each.compiles(p, builder))
            yield from itertools.islice(engines, 6 if is_new else 0)


def far_ahead_of(best: float, p: Problem, builder: Builder) -> Iterator[Candidate]:
    """Our own that may beat that time by far, since a transform's best form changes with size."""
    for family in families(p, builder, 1) if builder.policy.takes_transforms else ():
        for each in family.own:
            with contextlib.suppress(CudnnError, UnsupportedError):
                if estimate.of(each, p, builder) < _FAR_AHEAD * best:
                    yield each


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
            workspace = lower(smaller, p, builder).workspace
            if workspace <= limit:
                return smaller
            if previous is not None and workspace > 0.9 * previous:
                break  # what is left does not depend on the batch
            previous = workspace
    return None
