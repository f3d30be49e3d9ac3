"""A filter on a plain array, as data, and the convolution problem that it comes to."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...dtypes import INTEGERS
from ...fusion import Border, ConvertInput, ConvertOutput, ConvertWeights, Fusion, Op, Sparse, Whole
from ...problem import Padding, Problem, Shape

WHOLE = tuple(INTEGERS)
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
    def fusion(self) -> Fusion:
        image, weights, result = self.dtypes
        last = Whole(result, self.paired) if self.is_exact else ConvertOutput(result)
        loads: list[Op] = [ConvertInput(image), ConvertWeights(weights)]
        if self.border != "zeros":
            loads.append(Border(self.border, float(self.fill.real), float(self.fill.imag)))
        if self.sparse:
            loads.append(Sparse())
        return Fusion((last,), tuple(loads)).where(
            lambda op: getattr(op, "dtype", "") != self.working
        )

    @property
    def problem(self) -> Problem:
        (samples, groups, filters), ones = self.batch, (1,) * len(self.size)
        counts, axes = (samples, groups, groups * filters), (self.size, self.kernel, ones)
        p = Problem("forward", *counts, *axes, self.padding, ones, groups, self.working)
        return p.replace(mirrored=self.mirrored, fusion=self.fusion)
