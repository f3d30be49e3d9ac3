"""A pass in tiles, and those in equal slabs, so that its workspace is bounded."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ...errors import require
from ...fusion import PLAIN
from ...problem import ALIGNMENT, Problem, Shape, ceil_div, in_3d, round_up

#: Bytes of a value between the steps.
HALF = 2

_MOST_SLABS, _MOST_SAMPLES = 1024, 65535
_FEW_OUTPUTS = 8
_TOLERATED_WASTE = 1.03


@dataclass(frozen=True)
class Slabs:
    """`tile` has the outputs of a tile along each axis, or 1 where the taps stay as they are.

    If `joins`, the products are matrices', and one axis' taps join the channels in their rows.
    Backward-data is the forward pass of its mirrored weights.
    """

    p: Problem
    tile: Shape
    budget: int  # bytes, for a slab's two sides of the products
    joins: bool

    def __post_init__(self) -> None:
        require(len(self.tile) == self.p.rank, f"it needs {len(self.tile)} axes")
        axes = list(zip(self.tile, self.p.kernel, strict=True))
        require(all(m == 1 or taps == 3 for m, taps in axes), "it needs 3 taps along a tile")
        left = sum(m == 1 and taps > 1 for m, taps in axes)
        require(left < 2 or not self.joins, "its products take the taps of one axis at most")

    @cached_property
    def outputs(self) -> Shape:
        return in_3d(self.tile)

    @cached_property
    def taps(self) -> Shape:
        return in_3d(self.p.kernel)

    @cached_property
    def left_taps(self) -> Shape:
        """Those that the products have."""
        return tuple(taps if m == 1 else 1 for m, taps in zip(self.outputs, self.taps, strict=True))

    @cached_property
    def source(self) -> Shape:
        """The channels and the size of what it reads."""
        _, channels, *size = self.p.shape("x" if self.p.written == "y" else "y")
        return channels, *in_3d(tuple(size))

    @cached_property
    def target(self) -> Shape:
        _, channels, *size = self.p.shape(self.p.written)
        return channels, *in_3d(tuple(size))

    @property
    def lead(self) -> Shape:
        pads = in_3d(tuple(before for before, _ in self.p.padding), 0)
        if self.p.written == "y":
            return pads
        return tuple(taps - 1 - pad for taps, pad in zip(self.taps, pads, strict=True))

    @property
    def planes(self) -> int:
        return prod(m + 2 for m in self.tile if m > 1)

    @cached_property
    def joined(self) -> int | None:
        found = (axis for axis, taps in enumerate(self.left_taps) if taps > 1)
        return next(found, None) if self.joins else None

    @cached_property
    def counts(self) -> Shape:
        """Of samples, and of tiles along each axis."""
        return self.p.n, *map(ceil_div, self.target[1:], self.outputs)

    def _rows(self, extents: Shape) -> tuple[Shape, Shape]:
        """Along the batch and each axis, on either side of the products.

        cuBLAS takes no rows that overlap, so one launch has every `period`th of the joined axis.
        """
        read = [
            extent + taps - 1 for extent, taps in zip(extents, (1, *self.left_taps), strict=True)
        ]
        written = list(extents)
        if self.joined is not None and extents[axis := 1 + self.joined] > _FEW_OUTPUTS:
            read[axis] = written[axis] = round_up(read[axis], prod(self.left_taps))
        return tuple(read), tuple(written)

    def _sizes(self, extents: Shape) -> tuple[int, int]:
        read, written = (HALF * self.planes * prod(each) for each in self._rows(extents))
        return read * self.source[0], written * self.target[0]

    def _cut(self, extents: Shape, axis: int) -> Shape:
        """Into the fewest equal parts that fit, if the last then hangs over but little."""

        def having(extent: int) -> Shape:
            return *extents[:axis], extent, *extents[axis + 1 :]

        count = extents[axis]
        options = range(1, min(count, _MOST_SAMPLES if axis == 0 else count) + 1)
        most = bisect.bisect(options, self.budget, key=lambda each: sum(self._sizes(having(each))))
        even = (ceil_div(count, parts) for parts in range(ceil_div(count, max(1, most)), count + 1))
        return having(next(n for n in even if round_up(count, n) <= _TOLERATED_WASTE * count))

    @cached_property
    def extents(self) -> Shape:
        """A slab's share of the `counts`."""
        extents = self._cut(self.counts, 0)
        for axis in sorted(range(3), key=lambda d: (d == self.joined, -self.counts[1 + d])):
            extents = self._cut(extents, 1 + axis)
        slabs = prod(map(ceil_div, self.counts, extents))
        require(slabs <= _MOST_SLABS, f"it makes over {_MOST_SLABS} slabs")
        return extents

    @cached_property
    def origins(self) -> list[Shape]:
        """Of each slab, in samples and tiles."""
        axes = zip(self.counts, self.extents, strict=True)
        return list(itertools.product(*(range(0, count, extent) for count, extent in axes)))

    @cached_property
    def rows(self) -> tuple[Shape, Shape]:
        return self._rows(self.extents)

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """Bytes of a slab's transformed input, and of its products."""
        return self._sizes(self.extents)

    @property
    def weights_size(self) -> int:
        return HALF * self.planes * self.target[0] * prod(self.left_taps) * self.source[0]

    @property
    def periods(self) -> tuple[int, int]:
        """The rows between those of one launch of the products, on either side."""
        if self.joined is None:
            return 1, 1
        if self.extents[1 + self.joined] > _FEW_OUTPUTS:
            return prod(self.left_taps), prod(self.left_taps)
        return self.rows[0][1 + self.joined], self.rows[1][1 + self.joined]

    @cached_property
    def inner(self) -> Problem:
        """What one plane of a slab has to do, unless it `joins`."""
        p, (samples, *size) = self.p, self.rows[0]
        return p.replace(
            pass_="forward",
            n=samples,
            c=self.source[0],
            k=self.target[0],
            size=tuple(size[-p.rank :]),
            kernel=self.left_taps[-p.rank :],
            padding=((0, 0),) * p.rank,
            dtype="float16",
            mirrored=False,
            conjugated=False,
            alignment=ALIGNMENT,
            fusion=PLAIN,
        )
