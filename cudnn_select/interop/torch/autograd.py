"""Differentiable passes. Each pass is bilinear, so its gradients are the other two passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .passes import Passes, Spec, Tensor, passes_for

_Apply = Callable[[str, Tensor, Tensor], Tensor]


def _gradients(
    apply: _Apply, pass_: str, a: Tensor, b: Tensor, g: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Of a pass's two inputs and its bias, given the gradient `g` of its result."""
    first, second = {
        "forward": (("backward_data", g, b), ("backward_filter", a, g)),
        "backward_data": (("forward", g, b), ("backward_filter", g, a)),
        "backward_filter": (("backward_data", b, g), ("forward", a, g)),
    }[pass_]
    return (
        apply(*first) if needed[0] else None,
        apply(*second) if needed[1] else None,
        g.sum((0, *range(2, g.dim()))) if needed[2] else None,
    )


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, passes: Passes, pass_: str
    ) -> Tensor:
        ctx.passes, ctx.pass_ = passes, pass_
        ctx.save_for_backward(a, b)
        return passes.run(pass_, a, b, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        def apply(pass_: str, a: Tensor, b: Tensor) -> Tensor:
            return eager(ctx.passes, pass_, a, b, None)

        (a, b), g = ctx.saved_tensors, g.contiguous(memory_format=ctx.passes.spec.memory_format)
        return *_gradients(apply, ctx.pass_, a, b, g, ctx.needs_input_grad), None, None


def eager(passes: Passes, pass_: str, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return passes.run(pass_, a, b, bias)
    result: Tensor = _Pass.apply(a, b, bias, passes, pass_)  # type: ignore[no-untyped-call]
    return result


# torch.compile cannot look into an autograd.Function that holds native objects, so there each pass
# is one opaque operator. Eager calls avoid it, since it costs more on the host.


def _spec(sizes: Sequence[int], groups: int, transposed: bool, channels_last: bool) -> Spec:
    rank = (len(sizes) - 4) // 6
    rest = iter(sizes)
    x, w, *per_axis = (tuple(next(rest) for _ in range(n)) for n in [rank + 2] * 2 + [rank] * 4)
    stride, padding, dilation, extra = per_axis
    return Spec(x, w, stride, padding, dilation, extra, groups, transposed, channels_last)


@torch.library.custom_op("cudnn_select::convolve", mutates_args=())
def _operator(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    pass_: str,
    sizes: Sequence[int],
    groups: int,
    transposed: bool,
    channels_last: bool,
    selective: bool,
) -> Tensor:
    spec = _spec(sizes, groups, transposed, channels_last)
    return passes_for(spec, a, selective).run(pass_, a, b, bias)


@_operator.register_fake
def _(a: Tensor, b: Tensor, bias: Tensor | None, pass_: str, *described: Any) -> Tensor:
    spec = _spec(*described[:4])
    shape = spec.x_shape if pass_ == "backward_data" else spec.w_shape
    if pass_ == "forward":
        shape = torch.convolution(a, b, None, *spec.geometry).shape
    return torch.empty(shape, dtype=a.dtype, device=a.device, memory_format=spec.memory_format)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.biased, ctx.pass_, ctx.described = inputs[2] is not None, inputs[3], inputs[4:]


def _operator_backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    def apply(pass_: str, a: Tensor, b: Tensor) -> Tensor:
        result: Tensor = _operator(a, b, None, pass_, *ctx.described)
        return result

    (a, b), needed = ctx.saved_tensors, (*ctx.needs_input_grad[:2], ctx.biased)
    return *_gradients(apply, ctx.pass_, a, b, g, needed), *[None] * 6


_operator.register_autograd(_operator_backward, setup_context=_remember)


def compiled(spec: Spec, x: Tensor, w: Tensor, bias: Tensor | None, selective: bool) -> Tensor:
    sizes = [*spec.x_shape, *spec.w_shape, *spec.stride, *spec.padding, *spec.dilation]
    sizes += spec.output_padding
    described = sizes, spec.groups, spec.transposed, spec.channels_last, selective
    result: Tensor = _operator(x, w, bias, "forward", *described)
    return result
