"""A launch of the kernel for the filter gradient; gradient.cu describes how it works."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod

from ....dtypes import DTYPES
from ....errors import require
from ....problem import Shape, ceil_div, round_up
from ....program.kernels import KernelCall, Source, Wide, divisor
from ....runtime.hardware import Hardware
from .correlation import Correlation
from .window import L2_RATE, STAGE_ALIGNMENT, WARPGROUP, Window, pipeline, wgmma

PLACES = 16

_MOST_SUMS = {1: 176, 2: 176, 3: 112}  # in a thread's registers, by the number of warpgroups
_MOST_STAGES, _MOST_ROWS = 8, 32
_BARRIER_BYTES = 16 * _MOST_STAGES


@dataclass(frozen=True)
class FilterLaunch:
    """A block has `slabs` windows side by side in x's channels."""

    window: Window
    slabs: int
    hardware: Hardware

    @classmethod
    def of(
        cls,
        work: Correlation,
        tile: Shape,
        columns: int,
        depth: int,
        taps_y: int,
        hardware: Hardware,
    ) -> FilterLaunch:
        require(depth % 16 == 0, "its filter gradient takes channels in 16s")
        require(not work.source.is_planar or tile[0] >= PLACES, "its tile is too narrow for TF32")
        slab = min(128 // DTYPES[work.dtype].itemsize, depth & -depth)
        launch = cls(Window(work, tile, PLACES, columns, slab, taps_y), depth // slab, hardware)
        require(launch.window.rows <= _MOST_ROWS, "its tile is too large")
        require(launch.sharing[0] > 0, "its sums do not fit in registers")
        require(launch.stages >= 2, "it does not fit in shared memory")
        launch.window.source_map("a")
        return launch

    @cached_property
    def sharing(self) -> tuple[int, int]:
        """Warpgroups, and the units that each of their warps has."""
        window = self.window
        needed = ceil_div(window.taps_x * self.slabs * window.depth, 64)
        ways = [(groups, ceil_div(needed, groups)) for groups in (3, 2, 1)]
        each = window.taps_y * window.columns // 2
        fitting = (way for way in ways if way[1] * each <= _MOST_SUMS[way[0]])
        return min(fitting, key=prod, default=(0, 0))

    @property
    def _slices(self) -> int:
        """One product sums 32 bytes."""
        return PLACES * self.window.itemsize // 32

    @property
    def _stage_room(self) -> int:
        return self.slabs * self.window.room + round_up(self.window.tile_bytes, STAGE_ALIGNMENT)

    @property
    def stages(self) -> int:
        return min(_MOST_STAGES, (self.hardware.shared_bytes - _BARRIER_BYTES) // self._stage_room)

    @property
    def _shares(self) -> Shape:
        """Of the weights: along x's channels, dy's, and the taps."""
        window, (k, c, *_) = self.window, self.window.work.weights.shape
        return ceil_div(c, self.slabs * window.depth), ceil_div(k, window.columns), window.bands

    @property
    def parts(self) -> int:
        return max(1, min(prod(self.window.counts), self.hardware.processors // prod(self._shares)))

    @property
    def clocks(self) -> float:
        """A rough count, for the busiest multiprocessor. Partial sums are written and read."""
        window, waves = self.window, ceil_div(prod(self._shares), self.hardware.processors)
        fetched = self.slabs * window.size + window.tile_bytes
        each = (
            max(window.clocks(prod(self.sharing) * self._slices, fetched), fetched / L2_RATE) + 30
        )
        sums = 4 * prod(self.sharing) * 64 * window.taps_y * window.columns
        return waves * (ceil_div(prod(window.counts), self.parts) * each + 3 * sums / L2_RATE)

    def call(self) -> KernelCall:
        window, work, (groups, units) = self.window, self.window.work, self.sharing
        threads, shared = (groups + 1) * WARPGROUP, self.stages * self._stage_room + _BARRIER_BYTES
        source = Source.beside(
            __file__,
            "gradient.cu",
            work.dtype,
            THREADS=threads,
            SHARED_BYTES=shared,
            STAGES=self.stages,
            SLABS=self.slabs,
            UNITS=units,
            **window.macros,
            **pipeline(window.lines * self._slices * units, [1], 28),
            **wgmma(work.dtype, window.columns, True),
        )
        k, c, *_ = work.weights.shape
        fields = (
            Wide(prod(work.weights.shape)),
            window.fields,
            tuple(map(divisor, self._shares)),
            (prod(window.counts), self.parts),
            (c, k, int(work.flipped)),
        )
        maps, grid = (window.source_map("a"), window.tile_map("b")), prod(self._shares) * self.parts
        return KernelCall(source, "dense_filter", (grid,), fields, shared, threads, maps)
