"""Our kernel for filters over single channels; stencil.cu describes how it works."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from ...dtypes import DTYPES
from ...errors import UnsupportedError, require
from ...fusion import Blended, Border, ConvertInput, ConvertWeights, Op, Sparse, Whole
from ...problem import Problem, Shape, ceil_div, in_3d, round_up
from ...program.kernels import THREADS, KernelCall, Source, divisor, is_small, widest_vector
from ...program.steps import Kernel, Program
from ..builder import Builder
from ..estimate import filled_share
from ..kind import Chain, Solver, Trait
from . import depthwise

_CHUNK, _UNROLLED = 16, 32  # taps of a row
_LONGEST_ROW, _LONGEST_SEGMENT = 4096, 2048  # taps; shorter ones leave room for more blocks
_CHECKED, _FEWEST_ROWS, _WIDEST_TILE = 2**19, 16, 3072  # elements, rows and columns
_MOST_SUMS, _FEW_TAPS = 64, 11
_OF_PEAK, _STAGING = 0.6, 24  # and the products that staging one input costs


def applies(p: Problem) -> bool:
    one_channel = p.c == p.groups and (p.written == "y" or (p.written == "x" and p.k == p.c))
    dense = max(p.stride + p.dilation) == 1 and not (p.channels_last and p.k > 1)
    return one_channel and dense and is_small(p)


def _out(p: Problem) -> Shape:
    return in_3d(p.shape(p.written)[2:])


@dataclass(frozen=True)
class Stencil(Solver):
    """A thread takes `rows` by `columns` outputs of some `filters`, with threads `across` a row."""

    rows: int
    columns: int
    filters: int
    across: int

    kind, example = "stencil", "stencil4x4k1w32"
    template = "stencil{rows}x{columns}k{filters}w{across}"
    limits: ClassVar = {
        "rows": range(1, 100),
        "columns": (4, 8, 12, 16),
        "filters": range(1, 9),
        "across": [2**power for power in range(9)],
    }
    traits = Trait.COMPLEX
    absorbed = Blended, Border, Sparse, ConvertInput, ConvertWeights
    staged: ClassVar[bool] = True

    @classmethod
    def absorbs(cls, op: Op) -> bool:
        return not op.paired if isinstance(op, Whole) else super().absorbs(op)

    def _segment(self, taps: int, width: int, lines: int, itemsize: int) -> int:
        """The taps of a row that are staged at once."""
        room = (depthwise.SHARED_BYTES // itemsize - lines * width) // (lines + self.filters)
        if round_up(taps, 4) <= min(room, _LONGEST_ROW):
            return taps
        require(room >= 2 * _UNROLLED, "its tile does not fit in shared memory")
        return min(room, _LONGEST_SEGMENT) // _CHUNK * _CHUNK

    def kernel(self, p: Problem) -> KernelCall:
        require(
            applies(p),
            "it needs one input channel a group, channels first, no stride or "
            "dilation, and a forward pass or a depthwise data gradient",
        )
        require(self.rows * self.columns * self.filters <= _MOST_SUMS, "the tile is too large")
        is_simple = self.rows == self.filters == 1 and p.kernel[-1] <= _UNROLLED
        require(
            self.staged or is_simple,
            f"unstaged, it takes one row, one filter and {_UNROLLED} taps a row",
        )
        require(Whole not in p.fusion or len(p.fusion.store) == 1, "integers take no other op")
        out, taps = _out(p), in_3d(p.kernel)
        size, lead = p.size, tuple(before for before, _ in p.padding)
        if backward := p.written == "x":
            size, lead = (
                p.out_size,
                tuple(r - 1 - before for r, before in zip(p.kernel, lead, strict=True)),
            )
        width, height = self.across * self.columns, THREADS // self.across * self.rows
        real, lines = DTYPES[p.number.sums].itemsize, min(height, out[1])
        segment = self._segment(taps[2], width, lines, real)
        pitch, tap_pitch = width + round_up(segment - 1, 4), round_up(segment, 4)
        row, fixed = pitch + self.filters * tap_pitch, (lines - 1) * pitch
        most = (depthwise.SHARED_BYTES // real - fixed) // row if segment == taps[2] else 1
        band = ceil_div(taps[1], ceil_div(taps[1], most))
        chunks = (taps[2] - 1) // _CHUNK if taps[2] > _UNROLLED else 0
        multiplier = p.k // p.c
        counts = ceil_div(out[2], width), ceil_div(out[1], height), out[0]
        counts += (ceil_div(multiplier, self.filters),)  # type: ignore[assignment]
        fields = (
            (in_3d(size), out, taps, in_3d(lead, 0)),
            [divisor(each) for each in (*counts, p.c, pitch, tap_pitch)],
            (multiplier, band, chunks, p.mirrored != backward, p.conjugated != backward, segment),
        )
        vector = 1 if Whole in p.fusion else widest_vector(p.itemsize, p.alignment, out[2], 4)
        macros = {"TILE_Y": self.rows, "TILE_X": self.columns, "FILTERS": self.filters}
        macros |= {"ACROSS": self.across, "VECTOR": vector, "COMPLEX": int(p.number.complex)}
        macros |= {"CHUNKED": int(chunks > 0), "REST": taps[2] - chunks * _CHUNK}
        macros["SEGMENTED"] = int(segment < taps[2])
        name = "stencil" if self.staged else "unstaged"
        source = Source.beside(__file__, f"{name}.cu", p.number.real, **macros)
        shared = real * (fixed + band * row) if self.staged else 0
        return KernelCall(source, name, (p.n * p.c * prod(counts),), fields, shared)

    def lower(self, p: Problem, builder: Builder) -> Program:
        return Program((Kernel(self.kernel(p), fusion=p.fusion),))

    def enough_to_check(self, p: Problem) -> Problem:
        """The same machine code, on a picture that is cut short or on fewer of them."""
        rest, size = p.elements("x") // (p.n * p.size[0]), p.size[0]
        if p.elements("x") <= 2 * _CHECKED:
            return p
        if (spare := size - max(_CHECKED // rest, 2 * p.kernel[0], _FEWEST_ROWS)) > 0:
            size -= spare // _WIDEST_TILE * _WIDEST_TILE if p.rank == 1 else spare
        return p.replace(n=min(p.n, max(2, _CHECKED // (size * rest))), size=(size, *p.size[1:]))

    def estimate(self, p: Problem, builder: Builder) -> float:
        staged = p.elements(p.written) * in_3d(p.kernel)[0] * _STAGING / min(4, p.k // p.c)
        rate = _OF_PEAK * filled_share(p, builder) * builder.hardware.rate(p.number.sums, False)
        return 3e-6 + max(
            (p.flops + 2 * staged) / rate, 1.3 * p.traffic / builder.hardware.bandwidth
        )

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Stencil]:
        # Depthwise layers have kernels of their own, and tensor cores do better on 16 bits.
        is_left_out = not depthwise.applies(p) or p.k > 8 * p.c or p != p.core
        if not rewrites and (is_left_out or p.groups == 1) and (p.k == p.c or not p.number.narrow):
            yield from list(fitting(p))[:4]


@dataclass(frozen=True)
class Unstaged(Stencil):
    template, staged = Stencil.template + "u", False


def _shapes(p: Problem) -> Iterator[Stencil]:
    (_, height, width), taps, multiplier = _out(p), in_3d(p.kernel), p.k // p.c

    def across(columns: int, most: int) -> int:
        return min(most, 1 << (ceil_div(width, columns) - 1).bit_length())

    if prod(taps) <= _FEW_TAPS and multiplier == 1:
        yield Unstaged(1, 4, 1, across(4, THREADS if taps[1] == 1 else 64))
    filters = 4 if multiplier > 2 else multiplier
    if height == 1 or (taps[1] == 1 and taps[2] > 8):  # no row serves twice, so a long one pays
        if p.itemsize < 16:
            yield Stencil(1, 12, filters, across(12, THREADS if height < 8 else 32))
        yield Stencil(1, 4, filters, across(4, THREADS))
    if height > 1:
        tall = 4 if p.itemsize < 16 and ((filters == 1 and p.itemsize < 8) or taps[1] > 16) else 2
        yield Stencil(tall, 4, filters, across(4, 16 if p.itemsize > 4 or taps[1] > 16 else 32))
        yield Stencil(4 if filters > 1 else 8, 4, filters, across(4, 16))
        yield Stencil(2, 4, min(8, multiplier), across(4, 16 if filters == 1 else 32))
        yield Stencil(1, 4, 1, across(4, 64))


def fitting(p: Problem) -> Iterator[Stencil]:
    """Likeliest first."""
    for shape in dict.fromkeys(_shapes(p)) if applies(p) else ():
        with contextlib.suppress(UnsupportedError):
            shape.kernel(p)
            yield shape
