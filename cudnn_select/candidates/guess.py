"""The cost model's pick, for when nothing may be timed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ..bounded import Bounded
from ..problem import Problem
from . import estimate
from .candidate import Builder, Candidate, Chain
from .cudnn.engine import compiles
from .direct import stencil
from .direct.depthwise import Tile
from .direct.thin.sides import Thin
from .families import Family, as_cudnn_ranks, families, needed_chain
from .fft import solver as fft
from .gemm import MatrixProduct
from .rewrites.split import split_if_huge

_FOLDS = 2  # of each kind
_WORTH_A_REWRITE = 0.8  # of the likely time without one
_OUR_SHARE = 0.4  # of the float32 rate, that the depthwise kernels reach

_shortlists: Bounded[object, list[Chain]] = Bounded(4096)


def likeliest(p: Problem, builder: Builder) -> Iterator[Candidate]:
    """Candidates in the order of their promise, ending with cuDNN's own ranking."""
    plain, *others = families(p, builder, _FOLDS, among=())
    tiles = [each for each in plain.own if isinstance(each.solver, Tile)]
    to_beat = estimate.as_ranked(p, builder)
    if tiles:  # tensor cores can beat them only on a single channel
        to_beat = (p.groups == 1) * p.flops / (_OUR_SHARE * builder.hardware.rate("float32", False))

    def at_once(family: Family) -> Iterator[Candidate]:
        return itertools.islice((c for c in family.engines if not compiles(c, p, builder)), 8)

    stencils = [each for each in plain.own if isinstance(each.solver, stencil.Stencil)]
    if (
        stencils
        and (not tiles or math.prod(p.kernel) > 64)
        and (p.k == p.c or stencil.seconds(p, builder) < to_beat)
    ):
        tiles, to_beat = stencils + tiles, stencil.seconds(p, builder)
    if builder.policy.takes_transforms and fft.seconds(p, builder) < to_beat:
        yield from (each for each in plain.own if isinstance(each.solver, fft.Fourier))
    if _suits_thin_kernels(p):
        yield from (each for each in plain.own if isinstance(each.solver, Thin))
    if to_beat and not _best_as_it_stands(p, builder):
        for family in _worthwhile(p, builder, to_beat):
            yield from at_once(family)
    yield from tiles
    for family in others:
        yield from at_once(family) if family.fused and not family.chain else ()
    if _suits_cublas(p):
        yield from (each for each in plain.own if isinstance(each.solver, MatrixProduct))
    yield from as_cudnn_ranks(p, builder)


def _worthwhile(p: Problem, builder: Builder, to_beat: float) -> list[Family]:
    """The few rewrites that are likely to be well under `to_beat`.

    Estimating them all takes milliseconds, so similar sizes share the list of those that came near.
    """

    def likely(family: Family) -> float:
        inner = family.inner
        hopeful = estimate.solving(inner, builder)
        return family.estimate + (0 if inner.wide else estimate.as_ranked(inner, builder) - hopeful)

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


def _suits_cublas(p: Problem) -> bool:
    """It beats cuDNN's first choice on large, aligned matrices, and can be far slower on others."""
    if p.channels_last:
        return p.groups == 1 and min(p.c, p.k) >= 32 and not (p.c % 8 or p.k % 8)
    pixels = math.prod(p.size)
    return p.written != "w" and pixels >= 512 and not (pixels % 8 or p.c % 8)


def _suits_thin_kernels(p: Problem) -> bool:
    """They are near the memory's limit unless the kernel is large, which suits a fold."""
    thin, broad = sorted((p.c, p.k))
    most = 48 if p.written == "x" and max(p.stride) > 1 else 160
    return thin <= 4 and broad >= 16 and thin * math.prod(p.kernel) <= most
