"""A filter on a plain array, as data, and the convolution problem that it comes to."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from ...problem import Padding, Problem, Shape
from ...program.edges import STORED, Edges

WHOLE = "uint8", "int8", "uint16", "int16", "int32"
FLOATING = "float32", "float64", "complex64", "complex128"


class Job(NamedTuple):
    """A correlation, or with `mirrored` a convolution, over the axes that follow `batch`.

    The image has (samples, groups, *size), the weights (groups, filters, *kernel), and the result
    (samples, groups, filters, *its size), whatever shapes the arrays give those elements.
    """

    size: Shape
    kernel: Shape
    padding: Padding
    dtypes: tuple[str, str, str]  # of the image, the weights and the result
    mirrored: bool
    border: str = "zeros"
    fill: complex = 0.0
    batch: tuple[int, int, int] = (1, 1, 1)  # samples, groups and filters
    sparse: bool = False  # a zero weight keeps a NaN out
    paired: bool = False  # an integer result is summed as ndimage does along one axis

    def collapsed(self) -> Job:
        """With idle axes joined to each other, and leading ones to the samples."""
        (samples, groups, filters), axes = self.batch, list[tuple[int, int, tuple[int, int]]]()
        for axis in zip(self.size, self.kernel, self.padding, strict=True):
            if axis[1:] != (1, (0, 0)):
                axes.append(axis)
            elif not axes and groups == filters == 1:
                samples *= axis[0]
            elif axes and axes[-1][1:] == axis[1:]:
                axes[-1] = axes[-1][0] * axis[0], *axis[1:]
            elif axis[0] > 1:
                axes.append(axis)
        if not axes:
            samples, axes = (
                (1, [(samples, 1, (0, 0))])
                if groups == filters == 1
                else (samples, [(1, 1, (0, 0))])
            )
        size, kernel, padding = zip(*axes, strict=True)
        return self._replace(
            size=size, kernel=kernel, padding=padding, batch=(samples, groups, filters)
        )

    @property
    def is_exact(self) -> bool:
        return self.dtypes[2] in WHOLE

    @property
    def working(self) -> str:
        """The dtype of the sums: as precise as the image and the result, whatever the weights."""
        image, _, result = self.dtypes
        found = np.result_type(result, "float64" if self.is_exact else "float32")
        return (np.result_type(found, image) if image in FLOATING else found).name

    @property
    def problem(self) -> Problem:
        """A border other than zeros counts as a part of its input."""
        (samples, groups, filters), size, padding = self.batch, self.size, self.padding
        if self.border != "zeros":
            size = tuple(each + sum(pair) for each, pair in zip(size, padding, strict=True))
            padding = ((0, 0),) * len(size)
        ones = (1,) * len(size)
        geometry = size, self.kernel, ones, padding, ones, groups
        return Problem(
            "forward",
            samples,
            groups,
            groups * filters,
            *geometry,
            self.working,
            mirrored=self.mirrored,
        )

    @property
    def is_plain(self) -> bool:
        """Whether any candidate can run it as it stands."""
        return self.border == "zeros" and not self.sparse and set(self.dtypes) == {self.working}

    @property
    def edges(self) -> Edges | None:
        """None unless our kernels can read and write its arrays."""
        image, weights, result = ("" if each == self.working else each for each in self.dtypes)
        if not {image, weights} <= set(STORED) or result in FLOATING or self.fill.imag:
            return None
        lead = tuple(before for before, _ in self.padding)
        stored = image, weights, result
        return Edges(
            self.size, lead, self.border, self.fill.real, *stored, self.is_exact, self.sparse
        )

    @property
    def elements(self) -> int:
        return self.batch[0] * self.batch[1] * prod(self.size)
