"""Group norm by statistics of each channel, so that no view ties it to a memory order.

Deviations are taken from the mean before anything is summed or scaled, so an offset costs no
precision. Instance norm is the case of one channel in each group.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .task import Tensor

#: Takes the values that there are for each sample and channel, before a whole tensor reads them.
Keep = Callable[[Tensor], Tensor]

_NARROW = 64  # channels of a group


class Norm(NamedTuple):
    """A call's arguments. `groups` is None for one in each channel."""

    x: Any
    weight: Any
    bias: Any
    groups: Any
    eps: Any


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Norm:
    return Norm(input, weight, bias, num_groups, eps)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Norm | None:
    is_plain = running_mean is None and running_var is None and use_input_stats is True
    return Norm(input, weight, bias, None, eps) if is_plain else None


#: Each takes the arguments of PyTorch's function, and gives None if running statistics are at work.
FUNCTIONS: dict[object, Callable[..., Norm | None]] = {
    F.group_norm: _group_norm,
    F.instance_norm: _instance_norm,
}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return _widened(parameter).reshape(-1, *[1] * (x.dim() - 2))


def _members(values: Tensor, groups: int) -> Tensor:
    """With the values of each group's channels along a new last axis.

    In a narrow group each channel has its own copy, so that one kernel can reduce and spread them.
    """
    grouped = values.reshape(values.shape[0], groups, 1, -1)
    width = grouped.shape[-1]
    return grouped.expand(-1, -1, width, -1) if width <= _NARROW else grouped


def _spread(reduced: Tensor, like: Tensor) -> Tensor:
    """What was reduced of `_members`, for each sample and channel."""
    return reduced.expand(-1, -1, like.shape[1] // reduced.shape[1]).reshape(like.shape)


def _group_means(values: Tensor, groups: int) -> Tensor:
    return _spread(_members(values, groups).mean(-1), values)


def statistics(x: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal of the standard deviation, for each sample and channel."""
    space = list(range(2, x.dim()))
    variance, mean = torch.var_mean(_widened(x), space, correction=0, keepdim=True)
    if groups < x.shape[1]:
        between, middle = torch.var_mean(_members(mean, groups), -1, correction=0)
        variance = _group_means(variance, groups) + _spread(between, mean)
        mean = _spread(middle, mean)
    return mean, torch.rsqrt(variance + eps)


def normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, rstd: Tensor
) -> Tensor:
    scale = rstd if weight is None else rstd * _by_channel(weight, x)
    y = (_widened(x) - mean) * scale
    return y if bias is None else y + _by_channel(bias, x)


def gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    groups: int,
    keep: Keep = lambda values: values,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of x, the weight and the bias, in float32 or wider."""
    space, pixels = list(range(2, x.dim())), prod(x.shape[2:])
    # With the forward pass's sign, Inductor might save these in float32 to compute them only once.
    dy, shortfalls = _widened(dy), mean - x
    sums = dy.sum(space, keepdim=True)
    products = (dy * shortfalls).sum(space, keepdim=True) * -rstd
    scale = rstd if weight is None else rstd * _by_channel(weight, x)
    shift = keep(_group_means(sums * scale, groups) / pixels)
    slope = keep(_group_means(products * scale, groups) * rstd / pixels)
    dx = dy * scale + shortfalls * slope - shift
    return dx, products.sum(0).flatten(), sums.sum(0).flatten()
