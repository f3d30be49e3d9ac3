"""The work of the layers before a forward pass: a norm, an activation, and a clip's earlier frames.

They need channels last. None of them touches the padding.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .op import Op, Operand

#: The activations that can come before a pass.
PREACTIVATIONS = {
    "relu": "value = value < 0 ? 0 : value;",
    "silu": "value *= logistic(value);",
}


@dataclass(frozen=True)
class Centre(Op):
    """Takes away a mean before anything is scaled, so that an offset costs no precision."""

    stage = 2
    operands = (Operand("centre", "plane", "float32"),)
    cuda = "value -= o.centre[plane];"


@dataclass(frozen=True)
class PixelScale(Op):
    """As from a norm across channels."""

    stage = 3
    operands = (Operand("pixel_scale", "pixel", "float32", neutral=1),)
    cuda = "value *= o.pixel_scale[pixel];"


@dataclass(frozen=True)
class PlaneScale(Op):
    stage = 4
    operands = (Operand("plane_scale", "plane", "float32", neutral=1),)
    cuda = "value *= o.plane_scale[plane];"


@dataclass(frozen=True)
class PlaneShift(Op):
    stage = 5
    operands = (Operand("plane_shift", "plane", "float32"),)
    cuda = "value += o.plane_shift[plane];"


@dataclass(frozen=True)
class Preactivation(Op):
    name: str
    stage = 6

    @property
    def cuda(self) -> str:  # type: ignore[override]
        return PREACTIVATIONS[self.name]


@dataclass(frozen=True)
class History(Op):
    """Of the padding before a clip's first frame, the last `frames` are those of another tensor."""

    frames: int

    stage = 20
    operands = (Operand("history", "history"),)

    @property
    def macros(self) -> Mapping[str, int]:
        return {"HISTORY": self.frames}
