"""The list of the kinds of candidate, their names, and the families that a search goes through."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..errors import ArgumentError, CudnnError, UnsupportedError
from ..problem import Problem
from . import classic, depthwise, engine, estimate, gemm, sliding, variations
from .base import Builder, Candidate
from .recipe import Rewrite, innermost, unwrap, wrap
from .rewrites import flip, fold, pad, split, subsample, transpose

T = TypeVar("T")
Chain = tuple[Rewrite, ...]

#: Modules with `parse(name)` and `propose(problem, builder)`, tried beside cuDNN's engines.
LEAVES = (gemm, sliding, depthwise)
#: Modules with `parse(name)` and `propose(problem)`, which yields chains of rewrites.
REWRITES = (subsample, transpose, flip, pad, fold)


def _parse_part(name: str, parsers: Sequence[Callable[[str], T | None]], what: str) -> T:
    for parser in parsers:
        if (found := parser(name)) is not None:
            return found
    raise ArgumentError(f"{name!r} is not the name of {what}")


def parse(name: str) -> Candidate:
    """The candidate that a name stands for."""
    *rewrites, leaf = name.split("/")
    rewrite_parsers = [module.parse for module in (split, *REWRITES)]
    leaf_parsers = [module.parse for module in (engine, classic, *LEAVES)]
    chain = tuple(_parse_part(part, rewrite_parsers, "a rewrite") for part in rewrites)
    return wrap(chain, _parse_part(leaf, leaf_parsers, "an engine, algorithm or kernel"))


def chain_name(chain: Chain) -> str:
    return "/".join(rewrite.name for rewrite in chain)


def needed_chain(problem: Problem) -> Chain:
    """What cuDNN needs to take the problem at all. Only transposed layers crop their input."""
    return (pad.Pad(),) if any(after < 0 for _, after in problem.padding) else ()


def untimed_chain(problem: Problem) -> Chain:
    """The heuristic's rewrites. In a huge filter gradient the fast engines sum in 16 bits."""
    return variations.split_if_huge(problem) if problem.written == "w" else ()


def in_cudnn_order(problem: Problem, builder: Builder, chain: Chain = ()) -> Iterator[Candidate]:
    """cuDNN's ranked engines for the problem that `chain` leads to."""
    chain += needed_chain(innermost(chain, problem))
    return (wrap(chain, leaf) for leaf in engine.ranked_engines(innermost(chain, problem), builder))


def compiles(candidate: Candidate, problem: Problem, builder: Builder) -> bool:
    """Whether cuDNN must compile a kernel for it, which takes about a second."""
    chain, leaf = unwrap(candidate)
    if isinstance(leaf, engine.CudnnEngine):
        with contextlib.suppress(CudnnError, UnsupportedError):
            return engine.is_compiled(leaf.engine(innermost(chain, problem), builder))
    return False


@dataclass(frozen=True)
class Family:
    """Candidates that share their rewrites, likeliest first. All of the `first` get a trial."""

    name: str
    estimate: float
    first: Sequence[Candidate]
    ranked: Iterator[Candidate]


def family_of(chain: Chain, problem: Problem, builder: Builder) -> Family:
    seconds, inner = estimate.rewritten(chain, problem, builder)
    # The depthwise kernels take every form of a problem as it stands, and cost a compilation each.
    modules = [module for module in LEAVES if not (chain and module in (sliding, depthwise))]
    own = [wrap(chain, leaf) for module in modules for leaf in module.propose(inner, builder)]

    def ranked() -> Iterator[Candidate]:
        with contextlib.suppress(CudnnError, UnsupportedError):
            yield from in_cudnn_order(problem, builder, chain)

    return Family(chain_name(chain), seconds, own, ranked())


def families(problem: Problem, builder: Builder, most_of_a_kind: int) -> list[Family]:
    """The problem as it stands, then its restatements, most promising first.

    Estimates compare block sizes better than they compare kinds, so each kind keeps its best few.
    A huge problem is split first, since our copies and cuDNN's fast engines need that.
    """
    whole = needed_chain(problem)
    base = (*variations.split_if_huge(problem), *whole)
    by_inner: dict[Problem, tuple[float, Chain]] = {}  # some chains differ only in name
    for module in REWRITES:
        for chain in module.propose(innermost(base, problem)):
            with contextlib.suppress(UnsupportedError):
                seconds, inner = estimate.rewritten(base + chain, problem, builder)
                if inner not in by_inner or seconds < by_inner[inner][0]:
                    by_inner[inner] = seconds, base + chain
    chains, kinds = list(dict.fromkeys([whole, base])), Counter[str]()
    for _, chain in sorted(by_inner.values(), key=lambda pair: pair[0]):
        kind = re.sub(r"\d[\dx]*", "", chain_name(chain))
        kinds[kind] += 1
        if kinds[kind] <= most_of_a_kind:
            chains.append(chain)
    return [family_of(chain, problem, builder) for chain in chains]
