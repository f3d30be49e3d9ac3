"""Taps that meet only padding are dropped, so a causal 3x3x3 on one frame is a 3x3."""

from __future__ import annotations

from math import prod

from torch.fx import Node

from ...task import Settings, Tensor
from . import padding
from .calls import Convolution, Geometry, example

NAME = "taps that meet only zeros are dropped"

#: The first tap on each axis that is kept, and how many are.
Kept = tuple[tuple[int, int], ...]


def _kept(conv: Convolution, axis: int) -> tuple[int, int]:
    size, outputs = (example(each).shape[2 + axis] for each in (conv.source, conv.node))
    taps, (before, after) = conv.kernel[axis], conv.padding[axis]
    stride, dilation = conv.stride[axis], conv.dilation[axis]
    if not (isinstance(size, int) and isinstance(outputs, int)):
        return 0, taps
    # The last window reaches furthest with its first taps, and the first window least far.
    first = sum((outputs - 1) * stride + tap * dilation < before for tap in range(taps))
    last = sum(tap * dilation >= before + size for tap in range(taps))
    first, last = min(first, before // dilation), min(last, after // dilation)
    return (first, taps - first - last) if first + last < taps else (0, taps)


def apply(node: Node, settings: Settings) -> bool:
    if (conv := Convolution.of(node)) is None:
        return False
    kept = tuple(_kept(conv, axis) for axis in range(len(conv.kernel)))
    # Slicing the weights costs a copy of them, which a few dropped taps do not repay.
    if 2 * prod(count for _, count in kept) > prod(conv.kernel):
        return False
    conv.restate(convolution, kept, settings.strict_nan)
    return True


def convolution(
    x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry, kept: Kept, strict_nan: bool
) -> Tensor:
    stride, pairs, dilation, groups = geometry
    narrower, nothing = [], []
    for axis, (first, count) in enumerate(kept, 2):
        (before, after), gap = pairs[axis - 2], dilation[axis - 2]
        last = w.shape[axis] - first - count
        narrower.append((before - first * gap, after - last * gap))
        head, w, tail = w.split_with_sizes([first, count, last], axis)
        # Zeros, but for a dropped weight that is not finite: that spoils its whole channel.
        nothing += [(part * 0.0).flatten(1).sum(1) for part in (head, tail) if part.numel()]
    if strict_nan:
        bias = sum(nothing[1:], nothing[0] if bias is None else nothing[0] + bias).to(w.dtype)
    if x.dim() == 5 and (w.shape[2], narrower[0]) == (1, (0, 0)) and _is_one(x.shape[2]):
        flat = stride[1:], tuple(narrower[1:]), dilation[1:], groups
        return padding.convolution(x.squeeze(2), w.squeeze(2), bias, flat).unsqueeze(2)
    return padding.convolution(x, w, bias, (stride, tuple(narrower), dilation, groups))


def _is_one(size: object) -> bool:
    return isinstance(size, int) and size == 1
