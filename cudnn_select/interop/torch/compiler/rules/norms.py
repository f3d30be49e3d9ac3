"""Group and instance norm stay in channels last, forward and backward.

PyTorch states them over a view that puts a group's channels and pixels on one axis. In channels
last, Inductor can reduce that axis only with scattered reads.
"""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch.fx import Node

from ... import group_norm as formulas
from ... import private
from ...task import Settings, Tensor
from ..lowerings import operators
from ..nodes import is_last, sizes
from .calls import are_ints, example, replace

NAME = "the norm stays in channels last"

#: Trying in vain to fuse the scaling with the statistics, Inductor leaves its loops out of order.
SETTINGS = {"loop_ordering_after_fusion": False}

_FEWEST_PIXELS = 64  # below this, the channels' statistics are nearly as large as the tensor


def apply(node: Node, settings: Settings) -> bool:
    read = formulas.FUNCTIONS.get(node.target) if node.op == "call_function" else None
    norm = read and read(*node.args, **node.kwargs)
    if not norm or (x := example(norm.x)) is None or example(node) is None:
        return False
    groups = x.shape[1] if norm.groups is None else norm.groups
    if not (3 <= x.dim() <= 5 and are_ints(groups, x.shape[1])):
        return False
    # Without tensor cores the convolutions around it have no reason to go to channels last.
    may_be_last = x.dtype.itemsize == 2 or private.flags()[0] or is_last(x)
    if not may_be_last or prod(sizes(x)[2:]) < _FEWEST_PIXELS:
        return False
    replace(node, group_norm, *norm._replace(groups=groups), example(node).dtype)
    return True


def _written_out(values: Tensor) -> Tensor:
    """Else Inductor would combine a small group's channels anew for each pixel."""
    written: Tensor = operators().ordered(values, False)
    return written


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> Tensor:
        mean, rstd = map(_written_out, formulas.statistics(x, groups, eps))
        ctx.save_for_backward(x, weight, mean, rstd)
        ctx.groups = groups
        return formulas.normalized(x, weight, bias, mean, rstd)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        found = formulas.gradients(dy, x, weight, mean, rstd, ctx.groups, _written_out)
        wanted = zip(found, ctx.needs_input_grad, strict=False)
        return *(each if is_wanted else None for each, is_wanted in wanted), None, None


def group_norm(
    x: Tensor, weight: Any, bias: Any, groups: int, eps: float, dtype: torch.dtype
) -> Tensor:
    y: Tensor = _GroupNorm.apply(x, weight, bias, groups, eps)  # type: ignore[no-untyped-call]
    return y.to(dtype)
