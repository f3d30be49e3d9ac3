"""A task's store ops in PyTorch's own operators, for the calls that PyTorch runs in our place."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ... import activations
from ...fusion import Activation, Fusion, Gain, Gate, Residual, Shortcut, Statistics
from .task import Tensor


def finished(sums: Tensor, fusion: Fusion, bias: Tensor | None, more: Sequence[Tensor]) -> Tensor:
    """`bias` is None if the sums have it already. Any statistics are written into their operand."""
    given = {operand.name: each for operand, each in zip(fusion.operands, more, strict=True)}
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
