"""Which part of a full convolution each of `signal`'s functions returns, and how to get it."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from ...errors import ArgumentError
from ...problem import Padding, Shape


class Crop(NamedTuple):
    """The result, from an image and a kernel that have changed places if it is `swapped`.

    `order` lists the axes as a job takes them: its samples, groups and filters, then the rest.
    """

    swapped: bool
    shape: Shape
    order: Shape
    batch: tuple[int, int, int]
    size: Shape
    kernel: Shape
    padding: Padding


def crop_of(
    first: Shape,
    second: Shape,
    axes: list[int],
    mode: str,
    *,
    late: bool = False,
    free: bool = True,
) -> Crop:
    """Along the other axes the two broadcast.

    With an even kernel, "same" starts one cell later if `late`. `free` says that the two may change
    places for speed alone.
    """
    others = [axis for axis in range(len(first)) if axis not in axes]
    if any(first[axis] != second[axis] and 1 not in (first[axis], second[axis]) for axis in others):
        raise ArgumentError(f"shapes {first} and {second} do not broadcast beside axes {axes}")
    larger = [
        all(a[axis] >= b[axis] for axis in axes) for a, b in ((first, second), (second, first))
    ]
    if mode == "valid" and not any(larger):
        raise ArgumentError(
            f'for "valid", one of {first} and {second} must be as large as the other on every axis'
        )
    swapped = (
        not larger[0]
        if mode == "valid"
        else free
        and mode == "full"
        and prod(second[axis] for axis in axes) > prod(first[axis] for axis in axes)
    )
    x, w = (second, first) if swapped else (first, second)

    def pads(taps: int) -> tuple[int, int]:
        start = (taps - (not late)) // 2
        return {"full": (taps - 1,) * 2, "valid": (0, 0), "same": (taps - 1 - start, start)}[mode]

    padding = [pads(w[axis]) if axis in axes else (0, 0) for axis in range(len(x))]
    shape = tuple(
        x[axis] + sum(pair) - w[axis] + 1 if axis in axes else max(x[axis], w[axis])
        for axis, pair in enumerate(padding)
    )
    groups = [axis for axis in others if w[axis] > 1 and x[axis] > 1]
    filters = [axis for axis in others if w[axis] > 1 and x[axis] == 1]
    idle = [axis for axis in others if w[axis] == 1]
    # Idle axes may stay among the filtered ones, as long as there are no more than three in all.
    rest = sorted(axes + [axis for axis in idle if axis > min(axes, default=len(x))])
    stays = np.count_nonzero(np.diff([-1] + [axis if axis in axes else -2 for axis in rest])) <= 3
    rest = rest if stays else sorted(axes)
    samples = [axis for axis in idle if axis not in rest]
    counts = [prod(shape[axis] for axis in each) for each in (samples, groups, filters)]
    picked = [tuple(each[axis] for axis in rest) for each in (x, w)]
    order, batch = (*samples, *groups, *filters, *rest), (counts[0], counts[1], counts[2])
    return Crop(
        swapped, shape, order, batch, picked[0], picked[1], tuple(padding[axis] for axis in rest)
    )
