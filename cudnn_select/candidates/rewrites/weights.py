"""Launch shapes of the kernels that restate the weights and their gradient."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from ...fusion import PLAIN, Unrounded
from ...problem import Problem, Shape, ceil_div, dense_strides, in_3d
from ...program.kernels import THREADS, KernelCall, Source, divisor
from .cells import Cells, digit


def _layout(problem: Problem) -> tuple[Shape, Shape]:
    """The extents and strides of the weights as (group, k, c, three taps)."""
    k, c, *_ = problem.shape("w")
    taps = in_3d(problem.kernel)
    strides = dense_strides((k, c, *taps), problem.channels_last)
    k //= problem.groups
    return (problem.groups, k, c, *taps), (k * strides[0], *strides)


@dataclass(frozen=True)
class Weights:
    """How the inner problem's weights follow from the outer's; weights.cu says how.

    `rows` and `columns` are the cells of the inner problem's y and x. With `swapped`, the outer
    weights have their two channel axes the other way round.
    """

    outer: Problem
    inner: Problem
    rows: Cells
    columns: Cells
    dilation: Shape
    shift: Shape
    mirrored: bool
    swapped: bool = False

    def _outer_layout(self) -> tuple[Shape, Shape]:
        extents, strides = _layout(self.outer)
        order = (0, 2, 1, 3, 4, 5) if self.swapped else range(6)
        return tuple(extents[i] for i in order), tuple(strides[i] for i in order)

    def _call(
        self, name: str, written: tuple[Shape, Shape], read: Shape, lane_bits: int
    ) -> KernelCall:
        rows, columns, count = self.rows, self.columns, prod(written[0])
        digits = [digit(stride, extent) for extent, stride in zip(*written, strict=True)]
        axes = [
            (
                digits[3 + d],
                digit(rows.inner_strides[1 + d], in_3d(rows.cell)[d]),
                digit(columns.inner_strides[1 + d], in_3d(columns.cell)[d]),
                divisor(in_3d(self.dilation)[d]),
                in_3d(self.outer.stride)[d],
                in_3d(self.shift, 0)[d],
                in_3d(self.outer.kernel)[d],
                read[3 + d],
            )
            for d in range(3)
        ]
        channels = [digit(cells.inner_strides[0], cells.channels) for cells in (rows, columns)]
        fields = axes, digits[:3], channels, rows.used, columns.used, read[:3], int(self.mirrored)
        dtype, wide = self.outer.dtype_of("w"), int(Unrounded in self.inner.fusion)
        source = Source.beside(__file__, "weights.cu", dtype, WIDE=wide)
        grid = (ceil_div(count, THREADS >> lane_bits),)
        return KernelCall(source, name, grid, (fields, count, lane_bits))

    def inward(self) -> KernelCall:
        return self._call("fold_weights", _layout(self.inner), self._outer_layout()[1], 0)

    def outward(self) -> KernelCall:
        lane_bits = min(5, prod(self.rows.cell).bit_length() - 1)
        return self._call("unfold_weights", self._outer_layout(), _layout(self.inner)[1], lane_bits)


def summed_channels_last(p: Problem, mirrored: bool = False) -> Weights:
    """A copy whose first channels are the result's, for a problem with one group."""
    c, k = (p.k, p.c) if p.written == "x" else (p.c, p.k)
    inner = p.replace(c=c, k=k, channels_last=True, fusion=PLAIN)
    cells = Cells.pixels(inner, "y"), Cells.pixels(inner, "x")
    same_taps = (1,) * p.rank, (0,) * p.rank
    return Weights(p, inner, *cells, *same_taps, mirrored, swapped=p.written == "x")
