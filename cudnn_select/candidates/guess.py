"""The cost model's pick, for when nothing may be timed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..problem import Problem
from .candidate import Builder, Candidate
from .cudnn.engine import compiles
from .direct.depthwise import Tile
from .families import as_cudnn_ranks, families

_FOLDS = 2  # of each kind
_WORTH_A_REWRITE = 0.8  # of the estimate for the problem as it stands


def likeliest(p: Problem, builder: Builder) -> Iterator[Candidate]:
    """Candidates in the order of their promise, ending with cuDNN's own ranking."""
    plain, *others = families(p, builder, _FOLDS)
    promising = [each for each in others if each.estimate < _WORTH_A_REWRITE * plain.estimate]
    yield from (each for each in plain.own if isinstance(each.solver, Tile))
    for family in sorted(promising, key=lambda family: family.estimate)[:3]:
        yield from itertools.islice((c for c in family.engines if not compiles(c, p, builder)), 8)
    yield from as_cudnn_ranks(p, builder)
