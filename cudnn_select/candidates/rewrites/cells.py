"""Launch shapes of the kernels that fold an activation into cells and unfold it again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ...dtypes import DTYPES
from ...problem import Problem, Role, Shape, ceil_div, dense_strides, in_3d, round_up
from ...program.kernels import THREADS, KernelCall, Source, divisor, widest_vector

_ENOUGH_BLOCKS = 2048
_TILE_BYTES = 16384


def digit(stride: int, extent: int) -> tuple[Any, ...]:
    return divisor(stride), divisor(extent)


@dataclass(frozen=True)
class Cells:
    """One tensor's plain and folded forms; cells.cuh gives the relation.

    A cell's channels are ordered (place, channel) or (channel, place) as the plain tensor is, so
    that both forms have the same runs of neighbouring elements.
    """

    dtype: str
    alignment: int
    n: int
    groups: int
    channels: int  # in a group
    size: Shape
    channels_last: bool  # of the plain tensor
    cell: Shape
    step: Shape
    lead: Shape
    count: Shape
    width: int
    planar: bool = False  # cells are single pixels, and the folded tensor is channels-first too

    @classmethod
    def pixels(cls, problem: Problem, role: Role, **changes: Any) -> Cells:
        """A tensor of the problem, with each pixel a cell, before any `changes`."""
        n, channels, *space = problem.shape(role)
        size, ones = tuple(space), (1,) * problem.rank
        last = problem.channels_last or channels == 1
        last |= prod(size) == 1 and not changes.get("planar")
        fields: dict[str, Any] = {
            "groups": 1,
            "channels": channels,
            "size": size,
            "channels_last": last,
        }
        fields |= {"cell": ones, "step": ones, "lead": (0,) * problem.rank}
        fields |= {"count": size, "width": channels}
        return cls(problem.dtype_of(role), problem.alignment, n, **fields | changes)

    @property
    def used(self) -> int:
        return self.channels * prod(self.cell)

    @property
    def changes_nothing(self) -> bool:
        """Whether both forms are the same bytes."""
        covered = tuple(cell * count for cell, count in zip(self.cell, self.count, strict=True))
        if covered != self.size or any(self.lead) or self.step != self.cell:
            return False
        if self.width != self.used:
            return False
        if self.planar or (prod(self.count) == 1 and (self.groups == 1 or not self.channels_last)):
            return True
        along_rows = prod(self.cell[:-1]) == 1 and (self.groups == 1 or self.cell[-1] == 1)
        return self.channels_last and along_rows

    @property
    def inner_strides(self) -> Shape:
        """The steps, within a folded row, of the channel and of the place on each of three axes."""
        return dense_strides((1, self.channels, *in_3d(self.cell)), self.channels_last)[1:]

    def _fields(self) -> tuple[Any, ...]:
        size = in_3d(self.size)
        plain = dense_strides((1, self.groups * self.channels, *size), self.channels_last)
        channel_stride, *place_strides = self.inner_strides
        sizes = map(in_3d, (self.size, self.step, self.count, self.cell))
        axes = [
            (divisor(s), divisor(step), divisor(count), digit(place, cell), lead, stride)
            for s, step, count, cell, place, lead, stride in zip(
                *sizes, place_strides, in_3d(self.lead, 0), plain[2:], strict=True
            )
        ]
        counts = map(divisor, (self.width, self.groups, self.channels))
        return axes, digit(channel_stride, self.channels), *counts, self.used, *plain[:2]

    def _source(self, name: str, vector: int, **macros: int) -> Source:
        return Source.beside(__file__, name, self.dtype, VECTOR=vector, **macros)

    def _run_vector(self) -> int:
        """The widest access that stays within one run, aligned on both sides."""
        run = self.channels if self.channels_last else 1
        along = [values[-1] * run for values in (self.cell, self.step, self.lead, self.size)]
        counts = [run] if self.channels_last and self.groups > 1 else along
        return widest_vector(DTYPES[self.dtype].itemsize, self.alignment, self.width, *counts)

    @property
    def _transposes(self) -> bool:
        """Whether the runs are too short to gather: under 32 bytes, which is one sector."""
        short = self.cell[-1] * DTYPES[self.dtype].itemsize < 32
        return short and not self.channels_last and not self.planar

    def inward(self) -> KernelCall:
        if self.planar and not self.channels_last:
            planes = replace(self, n=self.n * self.channels, channels=1, width=1, planar=False)
            return replace(planes, channels_last=True).inward()
        if self._transposes:
            return self._tiled("pack", self.count)
        vector, count = self._run_vector(), in_3d(self.count)
        columns = count[2] * self.groups * self.width // vector
        blocks, walk = self._walk(self.n * count[0] * count[1], columns, vector)
        source = self._source("gather.cu", vector)
        return KernelCall(source, "pack", (blocks,), (self._fields(), walk))

    def outward(self) -> KernelCall:
        if self._transposes:
            axes = zip(self.count, self.size, self.lead, self.cell, strict=True)
            cover = tuple(max(count, ceil_div(s + lead, cell)) for count, s, lead, cell in axes)
            return self._tiled("unpack", cover)
        channels, size = self.groups * self.channels, in_3d(self.size)
        outer, inner = (1, channels) if self.channels_last else (channels, 1)
        planes = self.planar and not self.channels_last
        folded = dense_strides((1, self.groups * self.width, *in_3d(self.count)), not planes)
        channel_stride = folded[1] if planes else self.inner_strides[0]
        vector = self._run_vector()
        blocks, walk = self._walk(
            self.n * outer * prod(size[:2]), size[2] * inner // vector, vector
        )
        rest = divisor(outer), divisor(inner), folded[2:], folded[0], channel_stride
        source = self._source("gather.cu", vector)
        return KernelCall(source, "unpack", (blocks,), (self._fields(), walk, rest))

    def _walk(self, rows: int, columns: int, vector: int) -> tuple[int, tuple[Any, ...]]:
        def idle(lanes: int) -> float:
            return ceil_div(columns, lanes) * lanes / columns * THREADS / (THREADS // lanes * lanes)

        lanes = min([min(columns, THREADS), 128, 64], key=lambda lanes: round(idle(lanes), 1))
        strips, down = ceil_div(columns, lanes), THREADS // lanes
        batch = 4 if vector * DTYPES[self.dtype].itemsize == 16 else 8
        # More rows a thread spread its index arithmetic thinner, but leave fewer blocks.
        batches = max(1, min(4, strips * rows // (down * batch * _ENOUGH_BLOCKS)))
        block_rows = min(THREADS, down * batch * batches)
        walk = rows, columns, divisor(lanes), divisor(strips), down, block_rows
        return strips * ceil_div(rows, block_rows), walk

    def _tiled(self, name: str, cover: Shape) -> KernelCall:
        itemsize, columns = DTYPES[self.dtype].itemsize, self.groups * self.width
        vector = widest_vector(itemsize, self.alignment, columns)
        lane_bits = min(3, self.cell[-1].bit_length() - 1)
        most = min(THREADS, max(64, 32 << lane_bits))
        strips = ceil_div(columns, most)
        width = round_up(ceil_div(columns, strips), max(vector, 8 if strips > 1 else 1))
        fitting = max(32, _TILE_BYTES // (width * itemsize))
        row_bits = min(THREADS >> lane_bits, fitting).bit_length() - 1
        word = max(1, 4 // itemsize)
        pitch = (ceil_div(width, word) | 1) * word
        rows, strips = self.n * prod(cover), ceil_div(columns, width)
        matrix = [divisor(count) for count in in_3d(cover)], rows, columns, divisor(strips)
        fields = self._fields(), matrix, divisor(width // vector), row_bits, lane_bits, pitch
        shared = 16 * width + ((4 + pitch * itemsize) << row_bits)
        grid = (strips * ceil_div(rows, 1 << row_bits),)
        pixels = self.groups == 1 and max(self.cell) == 1 and cover == self.size
        source = self._source("tiles.cu", vector, PIXELS=int(pixels and not any(self.lead)))
        return KernelCall(source, name, grid, fields, shared)


def mover(cells: Cells) -> Cells | None:
    return None if cells.changes_nothing else cells
