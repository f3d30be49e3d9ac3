"""The few shapes of work that waste little of a problem."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ....problem import Problem, Shape, ceil_div, round_up
from . import data, gradient
from .correlation import Correlation

_COLUMNS = 16, 32, 48, 64, 96, 128, 192, 256
_MOST_WIDE_SUMS = 144  # writing float32 from registers needs the others


def _least_wasteful(count: int, sizes: tuple[int, ...], overhead: int, how_many: int) -> list[int]:
    return sorted(sizes, key=lambda size: ceil_div(count, size) * (size + overhead))[:how_many]


def _tile(work: Correlation, places: int, rows: int) -> Shape:
    """The shape that covers the picture with the fewest tiles, and then has the least halo."""
    _, height, width = work.target.space
    widths = (32, 64, 16) if work.source.is_planar else (16, 8, 32, 64)
    shapes = [(across, places * rows // across) for across in widths if across <= places]
    shapes.insert(len(shapes) if height > 1 else 0, (places * rows, 1))
    return min(shapes, key=lambda shape: ceil_div(width, shape[0]) * ceil_div(height, shape[1]))


def worth_weighing(work: Correlation, p: Problem) -> Iterator[tuple[Shape, int, int]]:
    """Each is a tile, its columns and its depth. Some may not fit."""
    k, c, *_ = work.weights.shape
    if p.written == "w":
        widths = _least_wasteful(k, _COLUMNS[:6], 32, 2)
        depths = _least_wasteful(c, (16, 32, 48, 64, 96, 128, 192), 16, 3)
        heights = {7, 8, 14, 16} if p.number.narrow else {4, 5, 7, 8, 11}
        for columns, depth, rows in itertools.product(widths, depths, heights):
            yield _tile(work, gradient.PLACES, rows), columns, depth
        return
    depths = [each // p.itemsize for each in (128, 64, 32)]
    depths = sorted(depths, key=lambda depth: round_up(c, depth))[:2]
    for columns in _least_wasteful(k, _COLUMNS, 24, 4 if k > 128 else 3 if k > 64 else 2):
        most = min(8, 2 * (data.MOST_SUMS if p.number.narrow else _MOST_WIDE_SUMS) // columns)
        heights = {most, max(1, most - 1), ceil_div(most, 2), ceil_div(most, 4)}
        for rows, depth in itertools.product(heights, depths):
            yield _tile(work, data.PLACES, rows), columns, depth
