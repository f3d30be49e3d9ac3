"""A pass as correlations over views of its tensors, which is all that the copy engine sees."""

from __future__ import annotations

import itertools
from math import prod
from typing import NamedTuple

from ....errors import require
from ....fusion import Statistics
from ....problem import Problem, Role, Shape, ceil_div, dense_strides, in_3d
from ....program.statistics import samples_of


class View(NamedTuple):
    """Its axes are the batch, the channels, and three of space. It counts in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, p: Problem, role: Role) -> View:
        shape, whole = (
            (*each[:2], *in_3d(each[2:])) for each in (p.shape(role), p.shape_in_memory(role))
        )
        return cls(shape, dense_strides(whole, p.channels_last))

    @property
    def space(self) -> Shape:
        return self.shape[2:]

    @property
    def is_planar(self) -> bool:
        return self.strides[1] != 1

    def lattice(self, starts: Shape, steps: Shape) -> View:
        """Every so many of its pixels."""
        axes = list(zip(self.space, self.strides[2:], starts, steps, strict=True))
        return View(
            (*self.shape[:2], *(ceil_div(size - start, step) for size, _, start, step in axes)),
            (*self.strides[:2], *(stride * step for _, stride, _, step in axes)),
            self.offset + sum(stride * start for _, stride, start, _ in axes),
        )

    def swapped(self) -> View:
        shape, strides = ((each[1], each[0], *each[2:]) for each in (self.shape, self.strides))
        return View(shape, strides, self.offset)


class Correlation(NamedTuple):
    """``target[i]`` sums ``source[i * stride + t * dilation - lead] * weights[t]``."""

    dtype: str
    source: View
    weights: View  # with the target's channels first
    target: View
    stride: Shape
    dilation: Shape
    lead: Shape
    flipped: bool  # the weights are stored from the last tap to the first

    @property
    def taps(self) -> Shape:
        return self.weights.space


def flattened(p: Problem) -> Problem:
    """A 1x1 layer's pixels as one long row, which any tile fits."""
    if max(p.kernel + p.stride) > 1 or p.padded:
        return p
    n = samples_of(p) if Statistics in p.fusion else 1 if p.channels_last else p.n
    size = p.n // n * prod(p.size)
    return p.replace(n=n, size=(size,), kernel=(1,), stride=(1,), padding=((0, 0),), dilation=(1,))


def forward(p: Problem, weights: View) -> Correlation:
    lead = in_3d(tuple(before for before, _ in p.padding), 0)
    x, y = View.of(p, "x"), View.of(p, "y")
    return Correlation(p.dtype, x, weights, y, in_3d(p.stride), in_3d(p.dilation), lead, p.mirrored)


def backward(p: Problem, weights: View) -> list[Correlation]:
    """One for each phase of the stride, with the taps that reach those pixels."""
    whole = forward(p, weights)
    axes = list(zip(whole.taps, whole.stride, whole.dilation, whole.lead, strict=True))
    require(
        all(
            stride == 1 or (dilation == 1 and stride <= taps) for taps, stride, dilation, _ in axes
        ),
        "its backward-data needs a tap for every pixel, and no dilation beside a stride",
    )
    found = []
    for phases in itertools.product(*map(range, map(min, whole.stride, whole.source.space))):
        starts, leads = [], []
        for phase, (taps, stride, dilation, pad) in zip(phases, axes, strict=True):
            ahead, first = divmod(phase + pad, stride)
            more, last = divmod(taps - 1 - first, stride)
            starts.append(last if p.mirrored else first)
            leads.append(more * dilation - ahead)
        found.append(
            whole._replace(
                source=whole.target,
                weights=weights.lattice(tuple(starts), whole.stride).swapped(),
                target=whole.source.lattice(phases, whole.stride),
                stride=(1, 1, 1),
                lead=tuple(leads),
                flipped=not p.mirrored,
            )
        )
    return found
