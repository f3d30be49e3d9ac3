"""A tile of outputs and the window that it reads, in shared memory; window.cuh describes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from ....dtypes import DTYPES
from ....errors import require
from ....lowlevel.tensor_maps import TensorMap
from ....problem import Shape, ceil_div, round_up
from ....program.kernels import divisor
from .correlation import Correlation, View

WARPGROUP = 128
#: Stages start on the period of the widest swizzle.
STAGE_ALIGNMENT = 1024
#: Bytes that pass in a clock: through shared memory, and from L2 into one multiprocessor.
SHARED_RATE, L2_RATE = 128, 36

_LONGEST_BOX, _LONGEST_STEP = 256, 8
_SHORTEST_PRODUCT, _FRAGMENT = 19.5, 3  # clocks
_CHANNELS_LAST, _PLANES, _ROWS = (1, 4, 3, 2, 0), (4, 3, 2, 1, 0), (4, 1, 3, 2, 0)
_TYPES = {"float16": "k16.f32.f16.f16", "bfloat16": "k16.f32.bf16.bf16"}


def tensor_map(
    buffer: str, dtype: str, view: View, order: Shape, box: Shape, steps: Shape = (1,) * 5
) -> TensorMap:
    """`order` lists the view's axes from the one that lies densest, as `box` and `steps` do."""
    require(max(box) <= _LONGEST_BOX and max(steps) <= _LONGEST_STEP, "its window is too large")
    itemsize = DTYPES[dtype].itemsize
    shape, strides = (tuple(each[axis] for axis in order) for each in (view.shape, view.strides))
    swizzle = 0 if order == _PLANES else box[0] * itemsize
    in_bytes = tuple(stride * itemsize for stride in strides[1:])
    return TensorMap(buffer, dtype, shape, in_bytes, box, steps, swizzle)


def wgmma(dtype: str, columns: int, transposed: bool) -> dict[str, str]:
    """The instruction names each of its registers, which no template of C++ can do."""
    count = columns // 2
    sums, fragment = (
        ", ".join(f"%{i}" for i in each) for each in (range(count), range(count, count + 4))
    )
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}{_TYPES.get(dtype, 'k8.f32.tf32.tf32')}"
    flags = f"1, 1, 1, {int(transposed)}" if dtype in _TYPES else "1, 1, 1"
    return {
        "WGMMA": f'"{name} {{{sums}}}, {{{fragment}}}, %{count + 4}, {flags};"',
        "WGMMA_SUMS": ", ".join(f'"+f"(d[{i}])' for i in range(count)),
    }


def pipeline(steps: int, batches: Sequence[int], registers: int) -> dict[str, int]:
    """The first of `batches` with a deep ring that goes round evenly. A fragment is 4 words."""
    for batch in batches:
        for ring in (4, 5, 6) if batch > 1 else (6, 5, 4, 7, 3):
            if steps % (batch * ring) == 0 and 4 * batch * ring <= registers:
                return {"BATCH": batch, "RING": ring}
    return {"BATCH": batches[0], "RING": 4}  # the pipeline then drains after each round


@dataclass(frozen=True)
class Window:
    """A product takes `places` pixels. A window has `depth` channels, and `taps_y` rows of taps."""

    work: Correlation
    tile: Shape  # its width and its height
    places: int
    columns: int
    depth: int
    taps_y: int

    def __post_init__(self) -> None:
        fits = self.is_line or self.places % self.tile[0] == 0
        require(fits and prod(self.tile) % self.places == 0, "products do not fill its tile")
        require(not self.is_line or self.taps_y == 1, "a line holds one row of taps")
        require(self.pixel_bytes in (32, 64, 128), "a stage takes 32, 64 or 128 bytes of channels")
        require(not self.is_planar or self.pieces == 1, "its window is too large")

    @property
    def is_line(self) -> bool:
        return self.tile[1] == 1

    @property
    def is_planar(self) -> bool:
        return self.work.source.is_planar

    @property
    def itemsize(self) -> int:
        return DTYPES[self.work.dtype].itemsize

    @property
    def pixel_bytes(self) -> int:
        return self.depth * self.itemsize

    @property
    def rows(self) -> int:
        return prod(self.tile) // self.places

    @property
    def taps_x(self) -> int:
        return self.work.taps[2]

    @property
    def bands(self) -> int:
        return prod(self.work.taps[:2]) // self.taps_y

    @cached_property
    def skips(self) -> tuple[int, int]:
        """With one tap along x or y, the copy engine leaves out what the stride steps over."""
        _, down, across = self.work.stride
        return 1 if self.taps_x > 1 or self.is_planar else across, 1 if self.taps_y > 1 else down

    @property
    def pixel_step(self) -> int:
        return self.work.stride[2] // self.skips[0]

    @property
    def row_step(self) -> int:
        return self.work.stride[1] // self.skips[1]

    @property
    def skew(self) -> int:
        """A box of planes starts on 16 bytes, so up to three pixels early."""
        return -self.work.lead[2] % 4 if self.is_planar else 0

    @property
    def _reach(self) -> tuple[int, int]:
        _, down, across = self.work.dilation
        return (
            (self.tile[0] - 1) * self.pixel_step + (self.taps_x - 1) * across + 1 + self.skew,
            (self.tile[1] - 1) * self.row_step + (self.taps_y - 1) * down + 1,
        )

    @property
    def pieces(self) -> int:
        most = max(8, _LONGEST_BOX // self.skips[0] // 8 * 8)
        return ceil_div(self._reach[0], most) if self.is_line else 1

    @cached_property
    def box(self) -> tuple[int, int]:
        """The pixels of one piece, across and down."""
        across, down = self._reach
        if self.pieces > 1:
            return round_up(ceil_div(across, self.pieces), 8), 1
        if not self.is_planar:
            return across, down
        # A warp reads a few pixels of each of several planes, which then lie in different banks.
        run = 4 if self.places < 64 else 8
        boxes = [(round_up(across, 4) + 4 * i, down + j) for i in range(4) for j in range(2)]
        fitting = (box for box in boxes if prod(box) % (2 * run) == run and box[0] <= _LONGEST_BOX)
        return min(fitting, key=prod, default=boxes[0])

    @property
    def size(self) -> int:
        """In bytes."""
        return self.pieces * prod(self.box) * self.pixel_bytes

    @property
    def room(self) -> int:
        return round_up(self.size, STAGE_ALIGNMENT)

    @cached_property
    def lines(self) -> int:
        down, taps = self.work.dilation[1], range(self.taps_y)
        return len({row * self.row_step + tap * down for row in range(self.rows) for tap in taps})

    @property
    def slab(self) -> int:
        return gcd(self.columns, 64)

    @property
    def tile_pieces(self) -> int:
        return 1 << (ceil_div(self.tile[0], _LONGEST_BOX) - 1).bit_length()

    @property
    def tile_bytes(self) -> int:
        return prod(self.tile) * self.columns * self.itemsize

    @cached_property
    def counts(self) -> Shape:
        """Of tiles, along x, y, z and the batch."""
        n, _, deep, down, across = self.work.target.shape
        return ceil_div(across, self.tile[0]), ceil_div(down, self.tile[1]), deep, n

    @property
    def overhangs(self) -> bool:
        return prod(self.counts[:2]) * prod(self.tile) != prod(self.work.target.space[1:])

    def arithmetic(self, fragments: int) -> float:
        """Clocks of the tensor cores, for so many fragments on each line."""
        return fragments * self.rows * self.taps_y * max(self.columns / 2, _SHORTEST_PRODUCT)

    def clocks(self, fragments: int, moved: int) -> float:
        """For so many fragments on each line, beside bytes that pass through shared memory."""
        products = fragments * self.rows * self.taps_y
        read = 32 * (products * self.columns + fragments * self.lines * 64 * self.pixel_step)
        busy = self.arithmetic(fragments) + _FRAGMENT * fragments * self.lines
        return max(busy, (read + moved) / SHARED_RATE)

    def source_map(self, buffer: str) -> TensorMap:
        (across, down), (skip_x, skip_y) = self.box, self.skips
        source, dtype = self.work.source, self.work.dtype
        if self.is_planar:
            box = across, down * skip_y, 1, self.depth, 1
            return tensor_map(buffer, dtype, source, _PLANES, box, (1, skip_y, 1, 1, 1))
        box = self.depth, across * skip_x, down * skip_y, 1, 1
        return tensor_map(buffer, dtype, source, _CHANNELS_LAST, box, (1, skip_x, skip_y, 1, 1))

    def tile_map(self, buffer: str) -> TensorMap:
        if self.is_planar:
            box = self.places, self.columns, self.tile[1], 1, 1
            return tensor_map(buffer, self.work.dtype, self.work.target, _ROWS, box)
        box = self.slab, self.tile[0] // self.tile_pieces, self.tile[1], 1, 1
        return tensor_map(buffer, self.work.dtype, self.work.target, _CHANNELS_LAST, box)

    @property
    def fields(self) -> tuple[object, ...]:
        """The `Tiling` of window.cuh."""
        work = self.work
        axes = zip(work.stride[::-1], work.dilation[::-1], work.lead[::-1], strict=True)
        tiled = [(divisor(count), *axis) for count, axis in zip(self.counts, axes, strict=False)]
        return tiled, divisor(work.taps[1] // self.taps_y), work.taps[0]

    @property
    def macros(self) -> dict[str, int]:
        _, down, across = self.work.dilation
        return {
            "TILE_X": self.tile[0],
            "TILE_Y": self.tile[1],
            "WIDTH": min(self.tile[0], self.places),
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "TAPS_X": self.taps_x,
            "TAPS_Y": self.taps_y,
            "DILATION_X": across if self.taps_x > 1 else 1,
            "TAP_STEP": down if self.taps_y > 1 else 1,
            "ROW_STEP": self.row_step,
            "PIXEL_STEP": self.pixel_step,
            "LINES": self.lines,
            "LINE_PITCH": self.places * self.pixel_step if self.is_line else self.box[0],
            "SKEW": self.skew,
            "PLANAR": int(self.is_planar),
            "PIECES": self.pieces,
            "PIECE_PIXELS": prod(self.box),
            "PIECE_STEP": self.box[0] * self.skips[0],
            "SLAB": self.slab,
            "TILE_PIECES": self.tile_pieces,
        }
