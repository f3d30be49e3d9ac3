"""The convolutions of ``torch.nn.functional``. What we do not run goes to PyTorch's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...errors import ArgumentError, ArgumentTypeError
from ...problem import Shape
from . import autograd
from .passes import Spec, Tensor, is_pytorchs_to_run, passes_for

Ints = int | Sequence[int]
Convolver = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_PYTORCHS: tuple[tuple[Callable[..., Tensor], ...], ...] = (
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


class Statement(NamedTuple):
    """A call with a batch axis, even padding and autocast applied."""

    spec: Spec
    x: Tensor
    w: Tensor
    bias: Tensor | None


def pytorchs(x: Tensor, w: Tensor, bias: Tensor | None, a: Arguments) -> Tensor:
    function = _PYTORCHS[int(a.transposed)][a.rank - 1]
    if a.transposed:
        return function(x, w, bias, a.stride, a.padding, a.output_padding, a.groups, a.dilation)
    return function(x, w, bias, a.stride, a.padding, a.dilation, a.groups)


def is_transformed() -> bool:
    """Whether PyTorch must see each operator, as under a trace, vmap or forward-mode gradients."""
    return (
        is_pytorchs_to_run()
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors on one GPU, that nothing is transforming."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not all(
        isinstance(t, Tensor) and t.is_cuda and t.device == present[0].device for t in present
    ):
        return False
    if torch.compiler.is_compiling():
        return not torch.compiler.is_exporting()
    return (
        all(type(t) in (Tensor, torch.nn.Parameter) and not t.is_nested for t in present)
        and all(tensor.layout == torch.strided for tensor in present)
        and not is_transformed()
    )


def _autocast(tensor: Tensor) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cuda")) if eligible else tensor


def _per_axis(value: Ints, rank: int) -> Shape:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * rank if len(values) == 1 else values


def _prefers_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and tensor.stride(1) == 1 and tensor.stride(2) > 1


def state(x: Tensor, w: Tensor, bias: Tensor | None, a: Arguments) -> Statement | None:
    """The call in our terms, or None if it is PyTorch's to run, or to refuse in its own words."""
    if not is_plain(x, w, bias) or w.dim() != a.rank + 2 or x.dim() not in (a.rank + 1, a.rank + 2):
        return None
    if torch.is_autocast_enabled("cuda"):
        x, w, bias = _autocast(x), _autocast(w), None if bias is None else _autocast(bias)
    outputs = w.shape[1] * a.groups if a.transposed else w.shape[0]
    if bias is not None and (bias.dtype != x.dtype or bias.shape != (outputs,)):
        return None
    if x.dtype not in _DTYPES or w.dtype != x.dtype or x.numel() == 0:
        return None
    if x.dim() < w.dim():
        x = x.unsqueeze(0)
    stride, dilation = _per_axis(a.stride, a.rank), _per_axis(a.dilation, a.rank)
    if not isinstance(a.padding, str):
        padding = _per_axis(a.padding, a.rank)
    elif a.padding == "valid" and not a.transposed:
        padding = (0,) * a.rank
    elif a.padding == "same" and not a.transposed and max(stride) == 1 and len(dilation) == a.rank:
        totals = [d * (r - 1) for d, r in zip(dilation, w.shape[2:], strict=True)]
        padding = tuple(total // 2 for total in totals)
        if any(total % 2 for total in totals):
            x = F.pad(x, [side for total in reversed(totals) for side in (0, total % 2)])
    else:
        return None
    geometry = stride, padding, dilation, _per_axis(a.output_padding, a.rank)
    channels_last = _prefers_channels_last(x) or _prefers_channels_last(w)
    spec = Spec(tuple(x.shape), tuple(w.shape), *geometry, a.groups, a.transposed, channels_last)
    return Statement(spec, x, w, bias)


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments, selective: bool = False
) -> Tensor:
    if (stated := state(x, w, bias, arguments)) is None:
        return pytorchs(x, w, bias, arguments)
    if torch.compiler.is_compiling():
        y = autograd.compiled(*stated, selective)
    else:
        try:
            passes = passes_for(stated.spec, stated.x, selective)
        except (ArgumentError, ArgumentTypeError):
            return pytorchs(x, w, bias, arguments)
        y = autograd.eager(passes, "forward", stated.x, stated.w, stated.bias)
    return y if x.dim() == w.dim() else y.squeeze(0)


def repeater(x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments) -> Convolver:
    """The selective `convolve` for more calls of this very kind, with less to do on the host."""
    stated = state(x, w, bias, arguments)
    if stated is None or stated.x.shape != x.shape:
        return lambda x, w, bias: convolve(x, w, bias, arguments, True)
    passes, dtype = passes_for(stated.spec, stated.x, True), stated.x.dtype

    def repeat(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if is_transformed():
            return pytorchs(x, w, bias, arguments)
        bias = None if bias is None else bias.to(dtype)
        return autograd.eager(passes, "forward", x.to(dtype), w.to(dtype), bias)

    return repeat


def _ordinary(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        return convolve(
            input, weight, bias, Arguments(rank, False, stride, padding, dilation, groups)
        )

    return _named(conv, f"conv{rank}d")


def _transposed(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        arguments = Arguments(rank, True, stride, padding, dilation, groups, output_padding)
        return convolve(input, weight, bias, arguments)

    return _named(conv, f"conv_transpose{rank}d")


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"``torch.nn.functional.{name}``, run the fastest way that a search finds."
    return function


conv1d, conv2d, conv3d = map(_ordinary, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
