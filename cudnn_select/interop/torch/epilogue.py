"""A task's ops in PyTorch's own operators, for the calls that PyTorch runs in our place."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from ... import activations
from ...fusion import (
    Activation,
    Centre,
    Fusion,
    Gain,
    Gate,
    History,
    PixelScale,
    PlaneScale,
    PlaneShift,
    Preactivation,
    Residual,
    Shortcut,
    Statistics,
)
from .task import Tensor


def loaded(a: Tensor, fusion: Fusion, given: Mapping[str, Tensor]) -> Tensor:
    by_plane = *a.shape[:2], *[1] * (a.dim() - 2)
    x = a - given["centre"].view(by_plane) if Centre in fusion else a
    x = x * given["pixel_scale"] if PixelScale in fusion else x
    x = x * given["plane_scale"].view(by_plane) if PlaneScale in fusion else x
    x = x + given["plane_shift"].view(by_plane) if PlaneShift in fusion else x
    if activation := fusion.get(Preactivation):
        x = getattr(F, activation.name)(x)
    return torch.cat([given["history"], x.to(a.dtype)], 2) if History in fusion else x.to(a.dtype)


def finished(
    sums: Tensor, fusion: Fusion, bias: Tensor | None, given: Mapping[str, Tensor]
) -> Tensor:
    """`bias` is None if the sums have it already. Any statistics are written into their operand."""
    by_channel, space = (-1, *[1] * (sums.dim() - 2)), range(2, sums.dim())
    result = sums * given["gain"].view(by_channel) if Gain in fusion else sums
    result = result if bias is None else result + bias.view(by_channel)
    result = result if fusion.alpha == 1 else result * fusion.alpha
    result = result + given["residual"] if Residual in fusion else result
    if activation := fusion.get(Activation):
        slope = [activation.slope] if activation.name == activations.LEAKY else []
        result = getattr(F, activation.name)(result, *slope)
    result = result + given["shortcut"] if Shortcut in fusion else result
    if (gate := fusion.get(Gate)) and gate.leaky:
        result = torch.where(given["gate"] > 0, result, gate.leak * result)
    elif gate:
        result = torch.where(given["gate"] <= 0, 0, result)
    result = result.to(sums.dtype)
    if statistics := fusion.get(Statistics):
        axes = [0, *space] if statistics.pooled else list(space)
        variance, mean = torch.var_mean(result.float(), axes, correction=0)
        given["statistics"][0], given["statistics"][1] = mean, variance
    return result
