"""The cost model's pick, for when nothing may be timed."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator

from ..errors import CudnnError, UnsupportedError
from ..fusion import Unrounded
from ..problem import Problem
from ..table import Table
from . import estimate
from .builder import Builder
from .cudnn.ranking import as_cudnn_ranks, needed_chain
from .families import Family, families
from .kind import Candidate, Chain, Trait
from .rewrites.split import split_if_huge
from .winograd.solver import Winograd

_FOLDS = 2  # of each kind
_WORTH_A_REWRITE = 0.8  # of the likely time without one


_CLEAR_LEAD = 0.9

_Run = tuple[float, Iterable[Candidate]]  # with the likely time of the first

_shortlists: Table[object, list[Chain]] = Table(4096)


def likeliest(p: Problem, builder: Builder) -> Iterator[Candidate]:
    """Candidates in the order of their promise."""
    plain, *others = families(p, builder, _FOLDS, among=())
    runs: list[_Run] = [(seconds, [each]) for seconds, each in _estimated(plain.own, p, builder)]
    cudnns = estimate.as_ranked(p, builder)
    if not any(seconds < _CLEAR_LEAD * cudnns for seconds, _ in runs):  # asking cuDNN takes a while
        runs += [_engines(family) for family in others if family.fused and not family.chain]
        cudnns, _ = _engines(plain)
    runs.append((cudnns, as_cudnn_ranks(p, builder)))
    runs.sort(key=lambda run: run[0])
    to_beat = runs[0][0]
    is_unrivalled = p.groups > 1 and any(Trait.DEPTHWISE in c.solver.traits for c in plain.own)
    has_room = _WORTH_A_REWRITE * to_beat > estimate.of_a_pass(p.traffic, builder)
    if has_room and not (is_unrivalled or _best_as_it_stands(p, builder)):
        for seconds, engines in map(_best_run, _worthwhile(p, builder, to_beat)):
            if seconds < _WORTH_A_REWRITE * to_beat:
                yield from engines
    for _, candidates in runs:
        yield from candidates


def _estimated(
    candidates: Iterable[Candidate], p: Problem, builder: Builder
) -> Iterator[tuple[float, Candidate]]:
    for candidate in candidates:
        with contextlib.suppress(UnsupportedError, CudnnError):
            yield estimate.of(candidate, p, builder), candidate


def _engines(family: Family) -> _Run:
    """A family's first few that need no compiling."""
    p, builder = family.problem, family.builder
    engines = itertools.islice((c for c in family.engines if not c.compiles(p, builder)), 8)
    for seconds, first in _estimated(engines, p, builder):
        return seconds, itertools.chain([first], engines)
    return math.inf, ()


def _best_run(family: Family) -> _Run:
    """After a rewrite, only a transform of our own is likely to be well ahead of the engines."""
    p, builder = family.problem, family.builder
    own = family.own if builder.policy.takes_transforms else ()
    transforms = _estimated((each for each in own if isinstance(each.solver, Winograd)), p, builder)
    runs: list[_Run] = [(seconds, [each]) for seconds, each in transforms]
    return min([*runs, _engines(family)], key=lambda run: run[0])


def _worthwhile(p: Problem, builder: Builder, to_beat: float) -> list[Family]:
    """The few rewrites that are likely to be well under `to_beat`.

    Estimating them all takes milliseconds, so similar sizes share the list of those that came near.
    """

    def likely(family: Family) -> float:
        inner = family.inner
        hopeful = estimate.solving(inner, builder)
        return family.estimate + (
            0 if Unrounded in inner.fusion else estimate.as_ranked(inner, builder) - hopeful
        )

    key = _roughly(p), builder.hardware, builder.policy.numerics(p.dtype)
    shortlist = _shortlists.get(key)
    _, *others = families(p, builder, _FOLDS, shortlist)
    ranked = sorted(((likely(f), f) for f in others if f.chain), key=lambda pair: pair[0])[:4]
    if shortlist is None:
        _shortlists.put(key, [family.chain for seconds, family in ranked if seconds < to_beat])
    return [family for seconds, family in ranked if seconds < _WORTH_A_REWRITE * to_beat]


def _roughly(p: Problem) -> object:
    """Equal for sizes of a layer that lie in one octave, and whose rows make the same cells."""
    octaves = tuple(each.bit_length() for each in (p.n, *p.size))
    return p.sizeless, octaves, math.gcd(p.size[-1], 16), split_if_huge(p), needed_chain(p)


def _best_as_it_stands(p: Problem, builder: Builder) -> bool:
    """Grouped layers on which cuDNN is faster than the estimates think, and a fold slower."""
    c, k = p.c // p.groups, p.k // p.groups
    if p.groups == 1:
        return False
    if p.number.narrow:  # it packs several such groups into one tile
        widths = (8, 16, 32) if p.written == "w" else (4, 8, 16, 32)
        return p.channels_last and p.kernel == (3, 3) and c == k and c in widths
    # Without tensor cores a fold only adds arithmetic, though it can beat a slow backward-data.
    plain = p.dtype == "float32" and not builder.policy.allow_tf32
    return plain and min(c, k) >= 8 and p.written != "x"
