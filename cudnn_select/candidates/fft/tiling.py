"""How a pass becomes a correlation without strides, cut into tiles of a transform's size."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from math import log2, prod
from typing import NamedTuple

from ...dtypes import DTYPES
from ...errors import require
from ...fusion import Border
from ...problem import Problem, Shape, ceil_div
from ...runtime.hardware import Hardware

WHOLE = 0

_LAUNCH = 2.5e-6
_ONE_KERNEL = 2**17  # bytes; cuFFT goes over longer rows twice


@functools.lru_cache(maxsize=1024)
def fast_size(least: int) -> int:
    """The first even number from there on with no prime factor over 7."""
    odd: Iterator[int] = (3**a * 5**b * 7**c for a in range(6) for b in range(4) for c in range(3))
    return min(each << max(1, (ceil_div(least, each) - 1).bit_length()) for each in odd)


def is_fast(size: int) -> bool:
    """Whether it has no prime factor over 7."""
    return (2 * 3 * 5 * 7) ** 32 % size == 0


class Axis(NamedTuple):
    """Each tile of `length` yields `advance` results. The first begins `lead` before the input."""

    length: int
    advance: int
    tiles: int
    lead: int


def _axis(p: Problem, d: int, length: int) -> Axis:
    span, before = p.span[d], p.padding[d][0]
    inputs, results, lead = p.size[d], (p.out_size[d] - 1) * p.stride[d] + 1, before
    if p.written == "x":
        inputs, results, lead = results, inputs, span - 1 - before
    # A single tile may wrap around, as long as it is zeros that it then meets.
    reach = results + span - 1
    wrapped = reach if Border in p.fusion else max(lead + inputs, reach - lead)
    enough = max(span, results, min(reach, wrapped))
    length = length or (1 if enough == 1 else fast_size(enough))
    if length >= enough:
        return Axis(length, results, 1, lead)
    require(length >= span, f"a transform of {length} is shorter than the kernel")
    return Axis(length, length - span + 1, ceil_div(results, length - span + 1), lead)


@dataclass(frozen=True)
class Tiling:
    p: Problem
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, p: Problem, lengths: Shape) -> Tiling:
        require(len(lengths) == p.rank, f"it needs {p.rank} sizes")
        tiling = cls(p, tuple(_axis(p, d, length) for d, length in enumerate(lengths)))
        require(tiling.shape, "it has no axis to transform")
        return tiling

    @property
    def shape(self) -> Shape:
        """Of one transform."""
        return tuple(axis.length for axis in self.axes if axis.length > 1)

    @property
    def frequencies(self) -> int:
        *rest, last = self.shape
        return prod(rest) * (last if self.p.number.complex else last // 2 + 1)

    @property
    def samples(self) -> int:
        return self.p.n * prod(axis.tiles for axis in self.axes)

    @property
    def planes(self) -> dict[str, int]:
        p = self.p
        return {"x": self.samples * p.c, "y": self.samples * p.k, "w": p.k * p.c // p.groups}

    def seconds(self, hardware: Hardware) -> float:
        """A likely time, from the passes over memory."""
        p, value = self.p, DTYPES[self.p.number.sums].itemsize
        passes = sum(
            (1 if log2(size).is_integer() else 1.3 if size < 512 else 2)
            * (1 + (size * value > _ONE_KERNEL) + 8 / size)
            for size in self.shape
        )
        moved = sum(self.planes.values()) * prod(self.shape) * value * (2 + 2 * passes) + p.traffic
        products = self.samples * self.planes["w"] * self.frequencies
        moved += products * value * (0.4 if p.number.complex else 0.8)
        return _LAUNCH * (5 + 2 * len(self.shape)) + moved / (0.8 * hardware.bandwidth)


def lengths_for(p: Problem) -> Iterator[Shape]:
    """The whole of each axis, or powers of two that the kernel takes at most half of."""

    def along(d: int) -> list[int]:
        if p.kernel[d] == 1 and d < p.rank - 1:
            return [1]
        whole = _axis(p, d, WHOLE).length
        return [WHOLE, *(2**e for e in range(4, 20) if 2 * p.span[d] <= 2**e < whole)]

    return itertools.product(*map(along, range(p.rank)))
