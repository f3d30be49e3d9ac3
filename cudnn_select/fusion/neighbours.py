"""The work of the layers on either side of a convolution, which the back end hands to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .op import Op, Operand, Values


@dataclass(frozen=True)
class Gain(Op):
    """Each channel's own factor for its sums, as from a batch norm in inference."""

    stage = -1
    operands = (Operand("gain", "channel", "float32", neutral=1),)
    macros: ClassVar = {"GAIN": 1}

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        return values * operands["gain"]


@dataclass(frozen=True)
class Shortcut(Op):
    """Adds a tensor after the activation, as Darknet's blocks do."""

    stage = 6
    operands = (Operand("shortcut", "element"),)
    cuda = "value += widen(o.shortcut[index]);"
    macros: ClassVar = {"SHORTCUT": 1}

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        return values + operands["shortcut"]


@dataclass(frozen=True)
class Gate(Op):
    """The gradient of a ReLU, or of a `leaky` one, whose input or result is the operand.

    As in PyTorch, a NaN there opens the first and closes the second.
    """

    leaky: bool = False
    leak: float = 0.0

    operands = (Operand("gate", "element"),)
    cuda = "value = gated(value, widen(o.gate[index]), o.leak);"
    numbers: ClassVar = {"leak": 0.25}

    @property
    def macros(self) -> Mapping[str, int]:
        return {"GATE": 1, "LEAKY_GATE": int(self.leaky)}

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        if self.leaky:
            return np.where(operands["gate"] > 0, values, self.leak * values)
        return np.where(operands["gate"] <= 0, 0, values)


@dataclass(frozen=True)
class Statistics(Op):
    """Also writes the mean and the variance of the rounded result, whose channels lie last.

    They are float32, as [2, samples, channels]. If `pooled`, the whole batch is one sample.
    """

    pooled: bool = False

    stage = 40
    operands = (Operand("statistics", "statistic", "float32"),)

    def samples(self, batch: int) -> int:
        return 1 if self.pooled else batch
