"""A launch of the kernel for forward and backward-data; data.cu describes how it works."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ....errors import require
from ....fusion import Accumulate, Activation, Fusion, Statistics
from ....lowlevel.tensor_maps import TensorMap
from ....problem import Shape, ceil_div
from ....program.kernels import KernelCall, Source, Wide, divisor
from ....runtime.hardware import Hardware
from .correlation import Correlation
from .window import L2_RATE, WARPGROUP, Window, pipeline, tensor_map, wgmma

PLACES = 64
#: In a thread's registers.
MOST_SUMS = 160

_THREADS = 3 * WARPGROUP
_FREE_REGISTERS = 192  # for sums and fragments
_MOST_WINDOWS, _MOST_WEIGHT_STAGES = 8, 64
_BARRIER_BYTES = 16 * (1 + _MOST_WINDOWS + _MOST_WEIGHT_STAGES)
_MOST_PRODUCTS = 1024  # in the unrolled loop
_ROUND, _LATENCY, _DRAINING = 200, 1000, 2500  # clocks
_CHEAP = "relu", "relu6", "leaky_relu"


def _addends(fusion: Fusion) -> list[str]:
    return [each.name for each in fusion.operands if each.per == "element"]


def is_staged(dtype: str, fusion: Fusion) -> bool:
    """Whether the result leaves through shared memory, which has room for one addend."""
    return Accumulate not in fusion and len(_addends(fusion)) < 2 and dtype != "float32"


@dataclass(frozen=True)
class DataLaunch:
    window: Window
    fusion: Fusion
    hardware: Hardware

    @classmethod
    def of(
        cls,
        work: Correlation,
        tile: Shape,
        columns: int,
        depth: int,
        taps_y: int,
        fusion: Fusion,
        hardware: Hardware,
    ) -> DataLaunch:
        window = Window(work, tile, PLACES, columns, depth, taps_y)
        launch = cls(window, fusion, hardware)
        require(window.rows * columns <= 2 * MOST_SUMS, "its sums do not fit in registers")
        products = launch._fragments * window.rows * taps_y
        require(products <= _MOST_PRODUCTS, "its kernel has too many taps")
        require(min(launch.stages) >= 2 or launch.is_resident, "it does not fit in shared memory")
        window.source_map("a")
        return launch

    @property
    def _fragments(self) -> int:
        return self.window.taps_x * self.window.pixel_bytes // 32

    @property
    def is_staged(self) -> bool:
        return is_staged(self.window.work.dtype, self.fusion)

    @cached_property
    def _stagings(self) -> int:
        """Of each warpgroup. After few products, the last tile has not yet left its place."""
        window = self.window
        is_short = window.arithmetic(window.bands * self.chunks * self._fragments) < _DRAINING
        needed = 4 * window.tile_bytes + 4 * window.room + self._weight_stages * self._weight_bytes
        has_room = needed + 8192 <= self.hardware.shared_bytes
        return (2 if is_short and has_room else 1) if self.is_staged else 0

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.window.work.target.shape[1], self.window.columns)

    @property
    def chunks(self) -> int:
        return ceil_div(self.window.work.source.shape[1], self.window.depth)

    @property
    def tiles(self) -> int:
        return prod(self.window.counts) * self.column_tiles

    @property
    def _weight_bytes(self) -> int:
        return self.window.taps_y * self.window.columns * self.window.pixel_bytes

    @property
    def _weight_stages(self) -> int:
        """That one tile goes through."""
        return self.window.bands * self.chunks * self.window.taps_x

    @cached_property
    def _fixed_bytes(self) -> int:
        staging = 2 * self._stagings * self.window.tile_bytes
        moments = 16 * WARPGROUP if Statistics in self.fusion else 0
        return staging + 2 * (8 * self.window.columns + moments) + _BARRIER_BYTES

    @cached_property
    def is_resident(self) -> bool:
        """Whether a block keeps all its weights, beside enough windows to hide their latency."""
        windows = 1 + math.ceil(_LATENCY / self.window.arithmetic(self._fragments))
        needed = self._fixed_bytes + self._weight_stages * self._weight_bytes
        needed += min(windows, 4) * self.window.room
        fits = needed <= self.hardware.shared_bytes and self._weight_stages <= _MOST_WEIGHT_STAGES
        return fits and self.column_tiles <= self.hardware.processors // 16

    @cached_property
    def stages(self) -> tuple[int, int]:
        """Of windows, and of weights."""
        room, window = self.hardware.shared_bytes - self._fixed_bytes, self.window
        if self.is_resident:
            room -= self._weight_stages * self._weight_bytes
            return min(_MOST_WINDOWS, room // window.room), self._weight_stages
        rounds = room // (window.room + window.taps_x * self._weight_bytes)
        windows = max(2, min(_MOST_WINDOWS, rounds))
        room -= windows * window.room
        return windows, min(_MOST_WEIGHT_STAGES, room // self._weight_bytes)

    @property
    def blocks(self) -> int:
        each = self.column_tiles if self.is_resident else 1
        return min(self.tiles, self.hardware.processors // each * each)

    @property
    def clocks(self) -> float:
        """A rough count, for the busiest block."""
        window, rounds = self.window, self.window.bands * self.chunks
        weights = self._weight_stages * self._weight_bytes
        fetched = rounds * window.size + (0 if self.is_resident else weights)
        moved = fetched + (4 if _addends(self.fusion) else 2) * window.tile_bytes
        busy = window.clocks(rounds * self._fragments, moved) + rounds * _ROUND
        main = max(busy, fetched / L2_RATE, rounds * _LATENCY / (self.stages[0] - 1))
        if not self.is_resident:  # a stage is held until the next has begun
            main = max(main, self._weight_stages * _LATENCY / (self.stages[1] - 1.25))
        is_cheap = Activation not in self.fusion or self.fusion.activation.name in _CHEAP
        epilogue = 500 + window.rows * window.columns * (3 if is_cheap else 9)
        epilogue += 6 * window.rows * window.columns if Statistics in self.fusion else 0
        turns = ceil_div(self.tiles, self.blocks)
        return turns * max(main, (main + epilogue) / 2) + epilogue

    @property
    def _pipeline(self) -> dict[str, int]:
        window = self.window
        steps, clocks = window.lines * window.pixel_bytes // 32, window.arithmetic(1) / window.lines
        # A warp needs about 46 clocks to start a group of products, so short steps go together.
        batches = (4, 3, 2) if clocks < 32 else (2, 1) if clocks < 80 else (1,)
        registers = min(64, _FREE_REGISTERS - window.rows * window.columns // 2)
        even = [n for n in batches if steps % n == 0 and 16 * n <= registers]
        return pipeline(window.taps_x * steps, even or [1], registers)

    def _weight_map(self, transposed: bool) -> TensorMap:
        window, work = self.window, self.window.work
        if transposed:
            order, box = (0, 1, 3, 4, 2), (window.slab, window.depth, window.taps_y, 1, 1)
        else:
            order, box = (1, 0, 3, 4, 2), (window.depth, window.columns, window.taps_y, 1, 1)
        return tensor_map("b", work.dtype, work.weights, order, box)

    def call(self, other_parts: int = 0) -> KernelCall:
        """Other launches write `other_parts` of each sample's statistics."""
        window, work = self.window, self.window.work
        transposed = work.weights.is_planar
        maps = [window.source_map("a"), self._weight_map(transposed)]
        if self.is_staged:
            maps += map(window.tile_map, ("out", *_addends(self.fusion)))
        windows, weight_stages = self.stages
        shared = self._fixed_bytes + windows * window.room + weight_stages * self._weight_bytes
        source = Source.beside(
            __file__,
            "data.cu",
            work.dtype,
            THREADS=_THREADS,
            SHARED_BYTES=shared,
            WINDOWS=windows,
            WEIGHT_STAGES=weight_stages,
            RESIDENT=int(self.is_resident),
            STAGED=self._stagings,
            STATISTICS=int(Statistics in self.fusion),
            TRANSPOSED=int(transposed),
            FLIP=int(work.flipped and prod(work.taps) > 1),
            **window.macros,
            **self._pipeline,
            **wgmma(work.dtype, window.columns, transposed),
        )
        _, channels, _, height, width = work.target.shape
        fields = (
            tuple(map(Wide, work.target.strides)),
            window.fields,
            (divisor(self.column_tiles), self.tiles, self.chunks),
            (channels, height, width, other_parts),
        )
        return KernelCall(source, "dense", (self.blocks,), fields, shared, _THREADS, tuple(maps))
