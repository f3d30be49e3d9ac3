"""The launches around the products: the weights, the scales, and each slab's way in and out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from ...fusion import Fusion, Statistics
from ...problem import Shape, ceil_div, round_up
from ...program.kernels import THREADS, KernelCall, Source, Wide, divisor
from ...program.statistics import PART_BYTES, samples_of, with_totals
from ...program.steps import (
    NARROWED,
    OUT,
    REPAIRED,
    WORKSPACE,
    B,
    Fixed,
    Kernel,
    Program,
    Ref,
    Step,
)
from ...runtime.memory import WORKSPACE_ALIGNMENT
from ..rewrites.weights import summed_channels_last
from .slabs import Slabs

_NOTES = "WINOGRAD", "TENSOR_CORE", NARROWED, REPAIRED
_FEWEST_THREADS = 128
_MANY_PLANES = 16
_LANES_WITH_STATISTICS = 16  # the more cells a block has, the fewer parts there are


def _aligned(size: int) -> int:
    return round_up(size, WORKSPACE_ALIGNMENT)


class _Blocks(NamedTuple):
    """A block has `lanes` threads for each of its `cells`; `chunks` blocks share the channels."""

    lanes: int
    chunks: int
    cells: int

    @classmethod
    def of(cls, vectors: int, most_lanes: int, fewest_threads: int) -> _Blocks:
        chunks = ceil_div(vectors, most_lanes)
        lanes = ceil_div(vectors, chunks)

        def waste(cells: int) -> float:
            return round_up(max(cells * lanes, fewest_threads), 32) / (cells * lanes)

        return cls(lanes, chunks, min(range(1, THREADS // lanes + 1), key=waste))


@dataclass(frozen=True)
class Steps:
    """`products` reads a slab's transformed input and the transformed weights, in all planes."""

    slabs: Slabs
    products: Program

    @property
    def _vectors(self) -> tuple[int, int]:
        """A thread holds so many channels of every plane, on the way in and on the way out."""
        usual = 8 // self.slabs.p.itemsize
        return 2 * usual if self.slabs.planes < _MANY_PLANES else usual, usual

    @property
    def _resident(self) -> int:
        """Blocks on a multiprocessor, which bounds the registers."""
        return 4 if self.slabs.planes < _MANY_PLANES else 2

    def _source(self, name: str, vector: int, **macros: int) -> Source:
        slabs = self.slabs
        tile = dict(zip(("MZ", "MY", "MX"), slabs.outputs, strict=True))
        return Source.beside(__file__, name, slabs.p.dtype, VECTOR=vector, **tile, **macros)

    @property
    def _first_axis(self) -> int:
        return 2 if self.slabs.joined is None else self.slabs.joined

    def _slab(
        self, origin: Shape, cells: Shape, rows: Shape, channels: int, blocks: _Blocks
    ) -> tuple[object, ...]:
        """The `Slab` of slab.cuh, for a kernel that has `cells`, in planes of so many `rows`."""
        slabs, row_steps, step = self.slabs, [0, 0, 0], 1
        for axis in sorted((2, 1, 0), key=lambda axis: axis != self._first_axis):
            row_steps[axis], step = step, step * rows[1 + axis]
        starts = (tiles * m for tiles, m in zip(origin[1:], slabs.outputs, strict=True))
        sizes = slabs.lead, slabs.source[1:], slabs.target[1:], slabs.taps
        return (
            Wide(prod(rows) * channels),
            list(zip(map(divisor, cells[1:]), row_steps, starts, *sizes, strict=True)),
            (divisor(blocks.lanes), divisor(blocks.chunks)),
            (prod(cells[1:]), step, origin[0], slabs.p.n, slabs.source[0], slabs.target[0]),
        )

    def _input(self, origin: Shape) -> KernelCall:
        rows, channels = self.slabs.rows[0], self.slabs.source[0]
        blocks = _Blocks.of(channels // self._vectors[0], THREADS, _FEWEST_THREADS)
        macros = {"FIRST": self._first_axis, "BLOCKS": self._resident}
        macros["ANY_SOLVER"] = int(not self.slabs.joins)
        source = self._source("input.cu", self._vectors[0], **macros)
        grid = ceil_div(prod(rows[1:]), blocks.cells) * blocks.chunks, rows[0]
        fields = self._slab(origin, rows, rows, channels, blocks)
        return KernelCall(source, "winograd_input", grid, fields, 0, blocks.lanes * blocks.cells)

    @cached_property
    def _output_blocks(self) -> _Blocks:
        vectors = self.slabs.target[0] // self._vectors[1]
        if Statistics in self.slabs.p.fusion:
            return _Blocks.of(vectors, _LANES_WITH_STATISTICS, THREADS)
        return _Blocks.of(vectors, THREADS, _FEWEST_THREADS)

    @property
    def _parts_a_slab(self) -> int:
        return ceil_div(prod(self.slabs.extents[1:]), self._output_blocks.cells)

    @cached_property
    def _slabs_a_sample(self) -> int:
        return sum(origin[0] == 0 for origin in self.slabs.origins)

    def _output(self, number: int, factors: Ref, products: Ref) -> KernelCall:
        slabs, p, blocks = self.slabs, self.slabs.p, self._output_blocks
        source = self._source(
            "output.cu",
            self._vectors[1],
            FIRST=self._first_axis,
            BLOCKS=self._resident,
            PADDED=int(p.written == "y"),
            STATISTICS=int(Statistics in p.fusion),
        )
        origin, own = slabs.origins[number], self._parts_a_slab
        fields = (
            (Wide(factors.offset), Wide(products.offset)),
            (number % self._slabs_a_sample * own, self._slabs_a_sample * own),
            self._slab(origin, slabs.extents, slabs.rows[1], slabs.target[0], blocks),
        )
        grid = own * blocks.chunks, slabs.extents[0]
        return KernelCall(source, "winograd_output", grid, fields, 0, blocks.lanes * blocks.cells)

    def _weight_places(self, start: Ref, copies: bool) -> tuple[Ref, Ref, Ref, Ref]:
        """Of the transformed weights, their scales, those for direct sums, and the end."""
        scales = start.plus(_aligned(self.slabs.weights_size))
        rest = scales.plus(_aligned(4 * self.slabs.target[0]))
        if not copies:
            return start, scales, B, rest
        return start, scales, rest, rest.plus(_aligned(self.slabs.p.nbytes("w")))

    def _weights(self, start: Ref, copies: bool) -> list[Step]:
        slabs, p = self.slabs, self.slabs.p
        transformed, scales, plain, _ = self._weight_places(start, copies)
        vector = 4
        fields = divisor(slabs.source[0] // vector), list(map(divisor, slabs.left_taps)), slabs.taps
        source = self._source("weights.cu", vector)
        call = KernelCall(source, "winograd_weights", (slabs.target[0],), fields)
        last = Kernel(call, a=plain, out=transformed, sums=scales)
        if not copies:
            return [last]
        copy = summed_channels_last(p, mirrored=p.mirrored != (p.written == "x"))
        return [Kernel(copy.inward(), a=B, out=plain), last]

    def program(self, fixed: bool = False) -> Program:
        """If `fixed`, B holds what `fixed().first` has made of the weights."""
        slabs, p = self.slabs, self.slabs.p
        parts = self._slabs_a_sample * self._parts_a_slab if Statistics in p.fusion else 0
        factors = WORKSPACE.plus(_aligned(p.n * parts * slabs.target[0] * PART_BYTES))
        spread = factors.plus(_aligned(4 * p.n * (slabs.target[0] + 4)))
        products = spread.plus(_aligned(slabs.sizes[0]))
        room = products.plus(_aligned(slabs.sizes[1]))
        start = room.plus(_aligned(self.products.workspace))
        copies = fixed or p.mirrored or p.written == "x"
        weights, scales, plain, end = self._weight_places(B if fixed else start, copies)
        steps = [] if fixed else self._weights(start, copies)

        loads, stores = Fusion(load=p.fusion.load), p.fusion.without(Statistics)
        survey = self._input(slabs.origins[0])._replace(name="survey", grid=(p.n,), threads=THREADS)
        steps.append(Kernel(survey, b=scales, out=factors, fusion=loads))
        multiply = self.products.placed(spread, weights, products, room)
        for number, origin in enumerate(slabs.origins):
            first = Kernel(self._input(origin), out=spread, sums=factors, fusion=loads)
            call = self._output(number, factors, products)
            steps += first, *multiply, Kernel(call, b=plain, sums=WORKSPACE, fusion=stores)
        program = Program(
            tuple(steps), (start if fixed else end).offset, _NOTES, self.products.suspect
        )
        program = with_totals(program, p, p.n * parts // samples_of(p)) if parts else program
        return program if fixed else replace(program, fixed=self.fixed)

    def fixed(self) -> Fixed:
        size = self._weight_places(OUT, True)[-1].offset
        return Fixed(Program(tuple(self._weights(OUT, True))), size, self.program(fixed=True))
