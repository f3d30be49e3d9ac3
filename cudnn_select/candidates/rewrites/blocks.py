"""Reading a slice of channels where it lies, which cuDNN would first copy.

The whole tensor's channels are cut into blocks, and those become a last axis in space. Along that
axis the kernel has one window, which covers the slice. No tensor moves.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd

from ...errors import require
from ...fusion import Pitch
from ...problem import ALIGNMENT, ROLES, Problem
from ..kind import Chain, Rewrite
from .recipe import Place, Recipe, Solve


def _applies(p: Problem) -> bool:
    plain = p.groups == 1 and not (p.mirrored or p.number.complex)
    return plain and p.pass_ == "forward" and p.channels_last and p.rank < 3


@dataclass(frozen=True)
class Blocks(Rewrite):
    channels: int

    template, example = "blocks{channels}", "blocks32"
    absorbed = (Pitch,)

    def apply(self, p: Problem) -> Recipe:
        require(Pitch in p.fusion, "blocks needs an x that is a slice of channels")
        require(_applies(p), "blocks needs a forward pass on one or two axes, with one group")
        whole = p.shape_in_memory("x")[1]
        require(gcd(p.c, whole) % self.channels == 0, "its blocks must divide both tensors")
        count, taps = whole // self.channels, p.c // self.channels
        inner = p.replace(
            c=self.channels,
            size=(*p.size, count),
            kernel=(*p.kernel, taps),
            stride=(*p.stride, count - taps + 1),
            padding=(*p.padding, (0, 0)),
            dilation=(*p.dilation, 1),
            fusion=p.fusion.without(Pitch),
        )
        return Recipe((Solve(inner, {role: Place(role) for role in ROLES}),), {})

    @classmethod
    def propose(cls, p: Problem) -> Iterator[Chain]:
        channels = gcd(p.c, p.shape_in_memory("x")[1])
        if Pitch in p.fusion and _applies(p) and channels * p.itemsize % ALIGNMENT == 0:
            yield (cls(channels),)
