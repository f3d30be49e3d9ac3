"""Folding pixels into channels, so that tensor cores are not starved by a small C or K.

On each axis a block of b outputs becomes b times the output channels, and a cell of t inputs
becomes t times the input channels. The three kinds differ in their cells:

fold
    t = stride * b, and the inner stride is 1. With b = 1 this is space-to-depth.
block
    t = 1, and the inner stride is stride * b. The input is copied only to pad or transpose it.
rowfold
    As fold on the last axis and as block on the others. A channels-last input is then already
    in the folded order, and is not copied.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple

from ...dtypes import DTYPES
from ...errors import UnsupportedError, require
from ...fusion import Bias
from ...problem import Problem, Role, Shape, ceil_div, round_up
from ...program.finish import repeat
from ..kind import Chain, Rewrite
from .cells import Cells, mover
from .flip import Flip
from .recipe import Copy, Mover, Place, Recipe, restate, unrounded
from .weights import Weights

CHANNEL_MULTIPLE = 8

_ENOUGH_CHANNELS = 64


class _Axis(NamedTuple):
    cell: int
    lead: int  # padding that is written into the copy of x
    shift: int  # padding beyond the outer problem's, which the inner weights step over
    spacing: int  # dilation that is written into the inner weights, as zeros
    size: int  # this and the rest are the inner problem's
    kernel: int
    stride: int
    padding: tuple[int, int]
    dilation: int


def _axis(p: Problem, axis: int, block: int, cell: int, in_place: bool) -> _Axis:
    size, stride, (before, _) = p.size[axis], p.stride[axis], p.padding[axis]
    if block == cell == 1:
        return _Axis(1, 0, 0, 1, size, p.kernel[axis], stride, p.padding[axis], p.dilation[axis])
    copied = cell > 1 and not in_place
    lead, pad = (before, 0) if copied else (0, ceil_div(before, cell))
    shift = pad * cell + lead - before
    kernel = ceil_div((block - 1) * stride + p.span[axis] + shift, cell)
    step, outputs = stride * block // cell, ceil_div(p.out_size[axis], block)
    needed = (outputs - 1) * step + kernel
    count = needed if copied else size // cell
    even = (count + 2 * pad - kernel) // step + 1 == outputs
    padding = pad, pad if even else max(0, needed - count - pad)
    return _Axis(cell, lead, shift, p.dilation[axis], count, kernel, step, padding, 1)


@dataclass(frozen=True)
class Fold(Rewrite):
    block: Shape

    kind, template, example = "fold", "fold{block}", "fold4x8"
    limits: ClassVar = {"block": range(1, 1000)}
    #: How many of the last axes have cells.
    folded: ClassVar[int] = 3

    def _axes(self, p: Problem) -> list[_Axis]:
        whole = [stride * block for stride, block in zip(p.stride, self.block, strict=True)]
        folded = min(p.rank, self.folded)
        cells = [1] * (p.rank - folded) + whole[p.rank - folded :]
        in_place = isinstance(self, RowFold)
        if in_place:
            require(
                (p.channels_last or p.c == 1) and p.groups == 1 and p.size[-1] % cells[-1] == 0,
                f"rowfold needs one group, channels last and rows of whole {cells[-1]}-pixel cells",
            )
        return [_axis(p, d, self.block[d], cells[d], in_place) for d in range(p.rank)]

    def inner(self, p: Problem) -> tuple[Problem, Cells, Cells, Weights | None]:
        """The inner problem, and how its x, y and w follow from the outer ones."""
        require(len(self.block) == p.rank, f"it needs one block size for each of {p.rank} axes")
        require(all(after >= 0 for _, after in p.padding), "it takes no negative padding")
        cell, lead, shift, spacing, size, kernel, stride, padding, dilation = zip(
            *self._axes(p), strict=True
        )

        def cells(role: Role, cell: Shape, **rest: object) -> Cells:
            channels = p.shape(role)[1] // p.groups
            width = round_up(channels * prod(cell), CHANNEL_MULTIPLE)
            return Cells.pixels(
                p,
                role,
                groups=p.groups,
                channels=channels,
                cell=cell,
                step=cell,
                width=width,
                **rest,
            )

        x = cells("x", cell, lead=lead, count=size)
        k = p.groups * cells("y", self.block).width

        inner = p.replace(
            c=p.groups * x.width,
            k=k,
            size=size,
            kernel=kernel,
            stride=stride,
            padding=padding,
            dilation=dilation,
            channels_last=True,
            mirrored=False,
        )
        if p.written == "w" and max(self.block) > 1:  # each output of a block sums a part of it
            inner = unrounded(inner)
        y = cells("y", self.block, count=inner.out_size)
        same_size = inner.elements("w") == p.elements("w") and max(self.block) == 1
        in_order = max(kernel) == 1 and x.channels_last == p.channels_last
        in_order |= max(cell) == 1 and p.channels_last
        if same_size and in_order and not p.mirrored:
            return inner, x, y, None
        return inner, x, y, Weights(p, inner, y, x, spacing, shift, p.mirrored)

    def apply(self, p: Problem) -> Recipe:
        inner, x, y, weights = self.inner(p)
        movers: dict[Role, Mover | None] = {"x": mover(x), "y": mover(y), "w": weights}
        written = x if p.written == "x" else y
        other_channels = Bias in p.fusion and max(written.cell) > 1  # than the bias has
        if other_channels and not (written.channels_last and written.groups == 1):
            movers[p.written] = written
        # Zeros among the inner weights meet real data; those of padded channels meet only zeros.
        zeros = prod(inner.kernel) * prod(x.cell) > prod(p.kernel) or max(self.block) > 1
        zeros |= y.count != p.out_size
        recipe = restate(p, inner, movers, spreads_nan=zeros)
        if not other_channels or Bias not in recipe.inner.fusion:
            return recipe
        itemsize = DTYPES[p.bias_dtype].itemsize
        call = functools.partial(repeat, written.width, written.channels, itemsize)
        steps = Copy(call, Place("bias"), Place("bias'")), *recipe.steps
        return Recipe(steps, {**recipe.temporaries, "bias'": written.width * itemsize}, zeros)

    @classmethod
    def propose(cls, p: Problem) -> Iterator[Chain]:
        """Every fold worth an estimate, of the problem and of its flip."""
        yield from ((fold,) for fold in _folds(p))
        if max(p.kernel) > 1 and p.written != "w":
            with contextlib.suppress(UnsupportedError):
                yield from ((Flip(), fold) for fold in _folds(Flip().apply(p).inner))


@dataclass(frozen=True)
class RowFold(Fold):
    template, example, folded = "rowfold{block}", "rowfold1x8", 1


@dataclass(frozen=True)
class BlockFold(Fold):
    template, example, folded = "block{block}", "block2x4", 0


def _blocks(p: Problem) -> Iterator[Shape]:
    """Powers of two, up to where the narrower side has channels to spare."""
    narrow = min(p.c * prod(p.stride), p.k) // p.groups
    most = max(1, 2 * _ENOUGH_CHANNELS // max(1, narrow)) if narrow < _ENOUGH_CHANNELS else 1
    # Across rows a block pays only as far as the kernel lets its outputs share inputs.
    limits = [min(out, 2 * span - 2) for out, span in zip(p.out_size, p.span, strict=True)]
    limits[-1] = min(p.out_size[-1], 16 if p.rank > 1 else most)
    sizes = [[2**i for i in range(8) if 2**i <= max(1, limit)] for limit in limits]
    for block in itertools.product(*sizes):
        if prod(block) <= most and (p.rank < 3 or block[0] <= block[1]):
            yield block


def _folds(p: Problem) -> Iterator[Fold]:
    for block in _blocks(p):
        whole = [stride * b for stride, b in zip(p.stride, block, strict=True)]
        aligned = (
            not (p.c // p.groups) % CHANNEL_MULTIPLE and not (p.k // p.groups) % CHANNEL_MULTIPLE
        )
        if max(whole) > 1 or not aligned:
            yield Fold(block)
        if whole[-1] > 1 and p.c * whole[-1] % CHANNEL_MULTIPLE == 0 and max([1, *whole[:-1]]) <= 4:
            yield RowFold(block)
        # The fast engines stop at small strides.
        if 1 < max(whole) <= 4 and (max(block) > 1 or not aligned):
            yield BlockFold(block)
