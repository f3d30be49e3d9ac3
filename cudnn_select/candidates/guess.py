"""The cost model's pick, for when nothing may be timed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ..problem import Problem
from . import estimate
from .candidate import Builder, Candidate
from .cudnn.engine import compiles
from .direct.depthwise import Tile
from .families import Family, as_cudnn_ranks, families
from .gemm import MatrixProduct

_FOLDS = 2  # of each kind
_WORTH_A_REWRITE = 0.8  # of the likely time without one
_OUR_SHARE = 0.4  # of the float32 rate, that the depthwise kernels reach


def likeliest(p: Problem, builder: Builder) -> Iterator[Candidate]:
    """Candidates in the order of their promise, ending with cuDNN's own ranking."""
    plain, *others = families(p, builder, _FOLDS)
    tiles = [each for each in plain.own if isinstance(each.solver, Tile)]
    to_beat = estimate.as_ranked(p, builder)
    if tiles:  # tensor cores can beat them only on a single channel
        to_beat = (p.groups == 1) * p.flops / (_OUR_SHARE * builder.hardware.rate("float32", False))

    def likely(family: Family) -> float:
        inner = family.inner
        hopeful = estimate.solving(inner, builder)
        return family.estimate + (0 if inner.wide else estimate.as_ranked(inner, builder) - hopeful)

    for family in sorted(others, key=likely)[:3]:
        if likely(family) < _WORTH_A_REWRITE * to_beat:
            at_once = (each for each in family.engines if not compiles(each, p, builder))
            yield from itertools.islice(at_once, 8)
    yield from tiles
    if _suits_cublas(p):
        yield from (each for each in plain.own if isinstance(each.solver, MatrixProduct))
    yield from as_cudnn_ranks(p, builder)


def _suits_cublas(p: Problem) -> bool:
    """It beats cuDNN's first choice on large, aligned matrices, and can be far slower on others."""
    if p.channels_last:
        return p.groups == 1 and min(p.c, p.k) >= 32 and not (p.c % 8 or p.k % 8)
    pixels = math.prod(p.size)
    return p.written != "w" and pixels >= 512 and not (pixels % 8 or p.c % 8)
