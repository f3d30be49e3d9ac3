"""Tensors that lie in memory otherwise than the problem says: in another dtype, or with gaps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..dtypes import INTEGERS
from .op import Op, Values

#: In the order of `Stored` in edges.cuh. The first is a kernel's own type.
KINDS = ("", *INTEGERS, "float32", "float64", "float16", "bfloat16", "complex64", "complex128")


@dataclass(frozen=True)
class Stored(Op):
    """One of a pass's tensors has this dtype in memory."""

    dtype: str
    #: Among the two inputs and the result.
    place: ClassVar[int] = 2

    @property
    def macros(self) -> Mapping[str, int]:
        return {("IMAGE", "WEIGHTS", "RESULT")[self.place]: KINDS.index(self.dtype)}


@dataclass(frozen=True)
class ConvertInput(Stored):
    place = stage = 0


@dataclass(frozen=True)
class ConvertWeights(Stored):
    place = stage = 1


@dataclass(frozen=True)
class ConvertOutput(Stored):
    stage = 20


@dataclass(frozen=True)
class Unrounded(Stored):
    """A 16-bit filter gradient is written as its sums are held, so no later kernel can do this."""

    dtype: str = "float32"
    stage = 20
    macros: ClassVar = {}  # the kernel that writes it has that type as its own


@dataclass(frozen=True)
class Pitch(Op):
    """A forward pass's x is a slice of a tensor that has this many channels, which lie last."""

    channels: int
    stage = 0

    @property
    def macros(self) -> Mapping[str, int]:
        return {"PITCH": self.channels}


@dataclass(frozen=True)
class OutputPitch(Op):
    """The same of the result, and so of any residual. The other channels are left as they are."""

    channels: int
    stage = 30

    @property
    def macros(self) -> Mapping[str, int]:
        return {"OUTPUT_PITCH": self.channels}


@dataclass(frozen=True)
class Whole(Stored):
    """SciPy's integers. Dropping the fraction makes the last bit of each sum matter.

    So each product is rounded before it is added, in the order of the pixels, or `paired` as
    ndimage does along one axis.
    """

    paired: bool = False
    stage = 20

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        return np.asarray(values).astype(np.int64).astype(self.dtype).astype(float)
