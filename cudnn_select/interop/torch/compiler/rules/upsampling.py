"""Nearest upsampling by whole factors, then a convolution, is one transposed convolution.

The taps that read copies of one pixel are summed first. So doubling before a 3x3 becomes a 4x4 of
stride 2, which has four products for each output in place of nine, and no enlarged tensor.
"""

from __future__ import annotations

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .....problem import Shape
from ...calls import PYTORCHS
from ...task import Settings, Tensor
from .. import inductor
from ..nodes import sizes
from . import padding
from .calls import Convolution, Geometry, constant, example, skip
from .infinities import with_nans_restored

NAME = "upsampling joins the convolution"

_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous"}
_LARGEST_FACTOR = 8  # PyTorch finds each source pixel in float32, which some larger ones upset
_FEWEST_CHANNELS = 8  # of a group; cuDNN's transposed engines are slow on fewer
_MOST_WORK = 0.75  # of the products that there were


def _interpolate_call(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    *_: Any,
    **__: Any,
) -> tuple[Any, bool]:
    scales = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor]
    whole = None, *range(1, _LARGEST_FACTOR + 1)
    is_nearest = mode in ("nearest", "nearest-exact")
    return input, is_nearest and all(constant(each) in whole for each in scales)


def _repeat_call(input: Any, repeats: Any, dim: Any = None, **_: Any) -> tuple[Any, bool]:
    return input, type(repeats) is int and dim is not None


def _enlargement(node: Node) -> tuple[Node, Shape] | None:
    """The source and the factors, if a node repeats each of its pixels."""
    if node.target is F.interpolate:
        source, repeats = _interpolate_call(*node.args, **node.kwargs)
    elif node.target in ("repeat_interleave", torch.repeat_interleave):
        source, repeats = _repeat_call(*node.args, **node.kwargs)
    else:
        return None
    if not repeats or (small := example(source)) is None:
        return None
    large = example(node)
    factors = [after // before for before, after in zip(sizes(small), sizes(large), strict=True)]
    axes = zip(small.shape, factors, large.shape, strict=True)
    is_exact = all(inductor.always(before * factor == after) for before, factor, after in axes)
    return (source, tuple(factors[2:])) if is_exact and factors[:2] == [1, 1] else None


def _is_cast(node: Node) -> bool:
    if node.op != "call_method" or node.target not in _CASTS:
        return False
    source = example(node.args[0])
    return source is not None and source.device == example(node).device


def _enlargements(node: Any) -> dict[Node, tuple[Node, Shape]]:
    """Those that lead to a node through nothing but casts, and that nothing else reads."""
    found = {}
    while example(node) is not None and len(node.users) == 1:
        if enlargement := _enlargement(node):
            found[node], node = enlargement, enlargement[0]
        elif _is_cast(node):
            node = node.args[0]
        else:
            break
    return found


def _can_take(conv: Convolution, factors: Shape) -> bool:
    axes = zip(factors, conv.kernel, conv.padding, conv.dilation, strict=True)
    for factor, taps, (before, after), dilation in axes:
        is_plain = factor == 1 or (dilation == 1 and before == after)
        if not is_plain or min(before, after) > dilation * (taps - 1):
            return False
    k, c = example(conv.w).shape[:2]
    work = prod((r + f - 1) / (r * f) for r, f in zip(conv.kernel, factors, strict=True))
    pays = work <= _MOST_WORK and min(k // conv.groups, c) >= _FEWEST_CHANNELS
    return pays and max(conv.stride) == 1 and max(factors) <= _LARGEST_FACTOR


def apply(node: Node, settings: Settings) -> bool:
    if (conv := Convolution.of(node)) is None or not (found := _enlargements(conv.source)):
        return False
    factors = tuple(map(prod, zip(*(each for _, each in found.values()), strict=True)))
    if not _can_take(conv, factors):
        return False
    for each, (source, _) in found.items():
        skip(each, source)
    conv.restate(convolution, factors, example(node).dtype, settings.strict_nan)
    return True


def _folded(w: Tensor, factors: Shape, groups: int) -> Tensor:
    """The weights of the transposed convolution, in float32 or wider."""
    w = w.to(torch.promote_types(w.dtype, torch.float32)).flip(list(range(2, w.dim())))
    for later_axes, factor in enumerate(reversed(factors)):
        shifts = [F.pad(w, [0, 0] * later_axes + [i, factor - 1 - i]) for i in range(factor)]
        w = sum(shifts[1:], shifts[0])
    return torch.unflatten(w, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def _headroom(w: Tensor, factors: Shape) -> Tensor:
    """For each filter, 1, or a power of two to divide by if its summed taps may leave float16."""
    most = 2.0 ** (prod(factors) - 1).bit_length()
    largest = w.detach().float().abs().flatten(1).amax(1)
    return torch.where(largest * most > torch.finfo(torch.float16).max, most, 1.0)


def convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    factors: Shape,
    dtype: torch.dtype,
    strict_nan: bool,
) -> Tensor:
    _, pairs, dilation, groups = geometry
    x, even = padding.evened(x.to(dtype), pairs)
    axes = zip(w.shape[2:], even, dilation, strict=True)
    crop = tuple(gap * (taps - 1) - zeros for taps, zeros, gap in axes)
    by_channel = -1, *[1] * len(factors)
    room = _headroom(w, factors).view(by_channel) if dtype == torch.float16 else None
    folded = _folded(w if room is None else w / room.unsqueeze(1), factors, groups).to(dtype)
    # Added later, a bias would have Inductor write the whole tensor out a second time.
    bias = None if bias is None else bias.to(dtype)
    own = bias if room is None else None
    y = PYTORCHS[1][len(factors) - 1](x, folded, own, factors, crop, 0, groups, dilation)
    if strict_nan:
        mixed = _folded(w.detach().to(dtype) * torch.inf, factors, groups).isnan()
        y = with_nans_restored(y, x.detach(), mixed, factors + crop + dilation)
    if room is None:
        return y
    return y * room.to(dtype) if bias is None else y * room.to(dtype) + bias.view(by_channel)
