"""A call of one of ``torch.nn.functional``'s convolutions, restated in our terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import is_autocast_enabled, is_grad_enabled

from ...problem import Shape
from . import private
from .task import DTYPES, Spec, Tensor

Ints = int | Sequence[int]
Convolver = Callable[[Tensor, Tensor, Tensor | None], Tensor]

#: By whether it is transposed, and by rank.
PYTORCHS: tuple[tuple[Callable[..., Tensor], ...], ...] = (
    (F.conv1d, F.conv2d, F.conv3d),
    (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
)


class Arguments(NamedTuple):
    rank: int
    transposed: bool
    stride: Ints
    padding: Ints | str
    dilation: Ints
    groups: int
    output_padding: Ints = 0


def pytorchs(x: Tensor, w: Tensor, bias: Tensor | None, a: Arguments) -> Tensor:
    function = PYTORCHS[int(a.transposed)][a.rank - 1]
    if a.transposed:
        return function(x, w, bias, a.stride, a.padding, a.output_padding, a.groups, a.dilation)
    return function(x, w, bias, a.stride, a.padding, a.dilation, a.groups)


def ordinary_call(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: Any = 1,
) -> tuple[Any, ...]:  # fmt: skip
    return input, weight, bias, stride, padding, dilation, groups, 0


def _transposed_call(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: Any = 1, dilation: Any = 1,
) -> tuple[Any, ...]:  # fmt: skip
    return input, weight, bias, stride, padding, dilation, groups, output_padding


def arguments_of(rank: int, transposed: bool, args: Any, kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """Of a call of PyTorch's function: its three tensors, and the `Arguments` as a plain tuple."""
    x, w, bias, *rest = (_transposed_call if transposed else ordinary_call)(*args, **kwargs)
    return x, w, bias, (rank, transposed, *rest)


def kind_of(x: Tensor, w: Tensor, bias: Tensor | None, rest: object) -> object:
    """All that a route takes for granted, in one flat tuple, which is the quickest to hash."""
    return (
        rest, private.flags(),
        type(x), x.shape, x.stride(), x.dtype, x.get_device(),
        type(w), w.shape, w.stride(), w.dtype, w.get_device(),
        bias is not None and (type(bias), bias.shape, bias.dtype, bias.get_device()),
        is_grad_enabled() and (x.requires_grad, w.requires_grad),
        is_autocast_enabled(private.DEVICE) and torch.get_autocast_dtype(private.DEVICE),
    )  # fmt: skip


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors on one GPU, that nothing is transforming."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not all(isinstance(tensor, Tensor) for tensor in present):
        return False
    if not all(t.device.type == private.DEVICE and t.device == present[0].device for t in present):
        return False
    if torch.compiler.is_compiling():
        return not private.is_exporting()
    return (
        all(type(t) in (Tensor, torch.nn.Parameter) and not t.is_nested for t in present)
        and all(tensor.layout == torch.strided for tensor in present)
        and not private.is_transformed()
    )


def refusal(*tensors: Any) -> str:
    """Why a call on a GPU is not plain, where its user may not expect that."""
    present = [each for each in tensors if isinstance(each, Tensor)]
    if not present or present[0].device.type != private.DEVICE or private.is_exporting():
        return ""
    kinds = (type(each) for each in present if type(each) not in (Tensor, torch.nn.Parameter))
    subclass = next(
        (f"{each.__name__} is a tensor subclass that sees each operator" for each in kinds), ""
    )
    return private.why_not_ours() or subclass


def _cast_to(tensor: Tensor) -> torch.dtype:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    autocast = eligible and is_autocast_enabled(private.DEVICE)
    return torch.get_autocast_dtype(private.DEVICE) if autocast else tensor.dtype


def per_axis(value: Ints, rank: int) -> Shape:
    # Older releases of Dynamo cannot trace a union in isinstance.
    values = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    return values * rank if len(values) == 1 else values


def _plain_ints(values: Shape) -> Shape:
    """NumPy's integers become Python's. Anything else is left for the layer to refuse."""
    return tuple(int(each) if isinstance(each, np.integer) else each for each in values)


def suggests_channels_last(tensor: Tensor) -> bool:
    """As PyTorch judges it: the strides rise from the channels, through the axes, to the batch."""
    if tensor.dim() < 4 or tensor.stride(1) == 0:
        return False
    least = 0
    for axis in (1, *range(tensor.dim() - 1, 1, -1), 0):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        if stride < least or (axis == 0 and least == tensor.stride(1)):
            return False
        least = stride * size
    return True


class Restated(NamedTuple):
    """A call's convolution, and what must be done to its tensors first."""

    spec: Spec
    dtype: torch.dtype
    extra: Shape  # cells of padding after each axis, that "same" needs for an even kernel

    def around(self, convolve: Convolver, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        batch = x.to(self.dtype) if x.dim() == w.dim() else x.to(self.dtype).unsqueeze(0)
        if any(self.extra):
            batch = F.pad(batch, [side for cells in reversed(self.extra) for side in (0, cells)])
        y = convolve(batch, w.to(self.dtype), None if bias is None else bias.to(self.dtype))
        return y if x.dim() == w.dim() else y.squeeze(0)


def restate(x: Tensor, w: Tensor, bias: Tensor | None, a: Arguments) -> Restated | None:
    """None if the call is PyTorch's to run, or to refuse in its own words."""
    if not is_plain(x, w, bias) or w.dim() != a.rank + 2 or x.dim() not in (a.rank + 1, a.rank + 2):
        return None
    dtype, outputs = _cast_to(x), w.shape[1] * a.groups if a.transposed else w.shape[0]
    if bias is not None and (_cast_to(bias) != dtype or bias.shape != (outputs,)):
        return None
    if dtype not in DTYPES or _cast_to(w) != dtype or x.numel() == 0:
        return None
    x = x if x.dim() == w.dim() else x.unsqueeze(0)
    stride, dilation, extra = (
        per_axis(a.stride, a.rank),
        per_axis(a.dilation, a.rank),
        (0,) * a.rank,
    )
    if not isinstance(a.padding, str):
        padding = per_axis(a.padding, a.rank)
    elif a.padding == "valid" and not a.transposed:
        padding = (0,) * a.rank
    elif a.padding == "same" and not a.transposed and max(stride) == 1 and len(dilation) == a.rank:
        totals = [d * (r - 1) for d, r in zip(dilation, w.shape[2:], strict=True)]
        padding, extra = tuple(each // 2 for each in totals), tuple(each % 2 for each in totals)
    else:
        return None
    if len(stride) != a.rank:
        return None
    shape = (*x.shape[:2], *(size + more for size, more in zip(x.shape[2:], extra, strict=True)))
    more = per_axis(a.output_padding, a.rank)
    geometry = _plain_ints(stride), _plain_ints(padding), _plain_ints(dilation), _plain_ints(more)
    (groups,) = _plain_ints((a.groups,))
    # With cuDNN, PyTorch gives float64 results channels first.
    last = dtype != torch.float64 and (suggests_channels_last(x) or suggests_channels_last(w))
    spec = Spec(shape, tuple(w.shape), *geometry, groups, a.transposed, last)
    return Restated(spec, dtype, extra)
