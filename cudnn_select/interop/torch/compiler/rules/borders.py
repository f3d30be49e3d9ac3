"""Zeros on one side before a convolution, and a slice after it, become its own uneven padding.

PyTorch's operator has no such padding, so this holds only for a forward pass that we run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.fx import Node

from .. import inductor
from ..nodes import aten, value
from .calls import are_ints

if TYPE_CHECKING:
    from ..sites import Site

NAME = "padding and cropping join the convolution"

_Sides = list[list[int]]


def _absorb_pad(site: Site, sides: _Sides) -> None:
    pad = site.x
    if pad.target is not aten.constant_pad_nd.default or len(pad.users) > 1 or pad.kwargs:
        return
    stated: Any = pad.args
    source, amounts, *fill = stated
    if any(fill) or not are_ints(amounts) or min(amounts) < 0 or any(amounts[2 * len(sides) :]):
        return
    for i, amount in enumerate(amounts[: 2 * len(sides)]):
        sides[-1 - i // 2][i % 2] += amount
    site.source = source


def _absorb_slice(site: Site, sides: _Sides) -> bool:
    """One whose bounds lie a fixed number of outputs from the ends, and cut off only padding."""
    assert site.task
    whole = site.crops[-1] if site.crops else site.node
    (part, *others) = whole.users or [whole]
    if others or part.target is not aten.slice.Tensor or part.kwargs:
        return False
    stated: Any = (*part.args, *(0, None, None, 1)[len(part.args) - 1 :])
    _, dim, start, _, step = stated
    axis, start = dim % value(whole).dim() - 2, start or 0
    if axis < 0 or step != 1 or isinstance(start, Node) or start < 0:
        return False
    lost = inductor.as_constant(value(whole).shape[dim] - value(part).shape[dim])
    if lost is None:
        return False
    stride = site.task.spec.stride[axis]
    before, after = sides[axis][0] - start * stride, sides[axis][1] - (lost - start) * stride
    if min(before, after) < 0:
        return False
    sides[axis] = [before, after]
    site.crops.append(part)
    return True


def widen(site: Site) -> None:
    assert site.task
    if site.task.spec.transposed:
        return
    sides: _Sides = [[each, each] for each in site.task.spec.padding]
    _absorb_pad(site, sides)
    while _absorb_slice(site, sides):
        pass
    if site.source or site.crops:
        site.padding = tuple((before, after) for before, after in sides)
