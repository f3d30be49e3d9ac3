"""The six functions under torch.compile, which cannot look into our calls: one opaque operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ....tuning.algo import AlgoArgument
from ....tuning.cache import Cache
from .. import precision, private
from ..autograd import gradients
from ..calls import Arguments, pytorchs, restate
from ..eager.routes import FUNCTIONS_SEEN, get_ready
from ..runner import runner_for
from ..task import BIASED, Settings, Spec, Task, Tensor, algo_text, dtype_name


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
    algo: str,
    time_budget: float,
    cache: str,
) -> Tensor:
    spec, (tf32, deterministic) = _spec(sizes, groups, transposed, channels_last), private.flags()
    flags = tf32 and a.dtype == torch.float32, deterministic, Settings(algo, time_budget, cache)
    task = Task(pass_, spec, dtype_name(a.dtype), a.get_device(), *flags, BIASED[bias is not None])
    runner = runner_for(precision.like_pytorch(task))
    if not private.is_pytorchs_to_run() and get_ready(runner, FUNCTIONS_SEEN):
        runner.if_due(1, runner.tune)
    return runner.run(a, b, bias)


@_operator.register_fake
def _(a: Tensor, b: Tensor, bias: Tensor | None, pass_: str, *described: Any) -> Tensor:
    spec = _spec(*described[:4])
    shape = spec.shape_of_gradient(pass_)
    if pass_ == "forward":
        shape = torch.convolution(a, b, None, *spec.geometry).shape
    return torch.empty(shape, dtype=a.dtype, device=a.device, memory_format=spec.memory_format)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.biased, ctx.pass_, ctx.described = inputs[2] is not None, inputs[3], inputs[4:]


def _backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    def apply(pass_: str, a: Tensor, b: Tensor) -> Tensor:
        result: Tensor = _operator(a, b, None, pass_, *ctx.described)
        return result

    (a, b), needed = ctx.saved_tensors, (*ctx.needs_input_grad[:2], ctx.biased)
    return *gradients(apply, ctx.pass_, a, b, g, needed), *[None] * (1 + len(ctx.described))


_operator.register_autograd(_backward, setup_context=_remember)


def traced(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    arguments: Arguments,
    algo: AlgoArgument,
    time_budget: float,
    cache: Cache | None,
) -> Tensor:
    if (call := restate(x, w, bias, arguments)) is None:
        return pytorchs(x, w, bias, arguments)
    spec = call.spec
    sizes = [*spec.x_shape, *spec.w_shape, *spec.stride, *spec.padding, *spec.dilation]
    described = sizes + list(spec.output_padding), spec.groups, spec.transposed, spec.channels_last
    settings = algo_text(algo), float(time_budget), "" if cache is None else cache.label

    def convolve(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        result: Tensor = _operator(x, w, bias, "forward", *described, *settings)
        return result

    return call.around(convolve, x, w, bias)


def expose(module: GraphModule) -> None:
    """Turn calls with default settings into PyTorch's operator, which our back end can fuse."""
    ours = torch.ops.cudnn_select.convolve
    for node in module.graph.nodes:
        if node.target in (ours, ours.default) and tuple(node.args[8:]) == Settings()[:3]:
            node.target, node.args = (
                torch.convolution,
                (*node.args[:3], *_spec(*node.args[4:8]).geometry),
            )
            module.recompile()
