"""Where a strided kernel is one pixel wide, dropping the pixels that it steps over first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import require
from ...problem import Problem
from ..kind import Chain, Rewrite
from .cells import Cells
from .recipe import Recipe, restate
from .transpose import Transpose


@dataclass(frozen=True)
class Subsample(Rewrite):
    kind = template = "subsample"

    def apply(self, p: Problem) -> Recipe:
        thin = [r == 1 and s > 1 for r, s in zip(p.kernel, p.stride, strict=True)]
        require(any(thin), "subsample needs a strided axis on which the kernel is one pixel wide")
        axes = range(p.rank)
        inner = p.replace(
            size=tuple(p.out_size[d] if thin[d] else p.size[d] for d in axes),
            stride=tuple(1 if thin[d] else p.stride[d] for d in axes),
            padding=tuple((0, 0) if thin[d] else p.padding[d] for d in axes),
        )
        step = tuple(p.stride[d] if thin[d] else 1 for d in axes)
        lead = tuple(p.padding[d][0] if thin[d] else 0 for d in axes)
        cells = Cells.pixels(p, "x", step=step, lead=lead, count=inner.size, planar=True)
        return restate(p, inner, {"x": cells})

    @classmethod
    def propose(cls, p: Problem) -> Iterator[Chain]:
        yield (Subsample(),)
        if not p.channels_last:
            yield Subsample(), Transpose()
