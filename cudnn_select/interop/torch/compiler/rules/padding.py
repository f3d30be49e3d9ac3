"""Zeros that are added on both sides of an axis become the convolution's own padding."""

from __future__ import annotations

import torch.nn.functional as F
from torch.fx import Node

from .....problem import Padding, Shape
from ...calls import PYTORCHS
from ...task import Settings, Tensor
from .calls import Convolution, Geometry

NAME = "padding joins the convolution"


def apply(node: Node, settings: Settings) -> bool:
    conv = Convolution.of(node)
    if conv is None or not any(map(min, conv.pad_amounts)):
        return False
    conv.restate(convolution)
    return True


def evened(x: Tensor, padding: Padding) -> tuple[Tensor, Shape]:
    """x with the zeros that only one side has, and the padding that is left for both."""
    rest = [side - min(pair) for pair in reversed(padding) for side in pair]
    return F.pad(x, rest) if any(rest) else x, tuple(map(min, padding))


def convolution(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, padding, dilation, groups = geometry
    x, even = evened(x, padding)
    return PYTORCHS[0][len(stride) - 1](x, w, bias, stride, even, dilation, groups)
