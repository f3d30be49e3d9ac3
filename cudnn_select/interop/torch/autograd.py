"""Differentiable passes. Each pass is bilinear, so its gradients are the other two passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from . import precision, private
from .runner import operator_of, runner_for
from .task import BIASED, Spec, Task, Tensor

T = TypeVar("T")


class Passes(NamedTuple):
    """The three passes of one convolution, each ours unless it is among `theirs`."""

    task: Task
    theirs: frozenset[str] = frozenset()

    def run(self, pass_: str, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        task = self.task._replace(pass_=pass_, fusion=BIASED[bias is not None])
        runner = runner_for(precision.like_pytorch(task))
        return (runner.run_theirs if pass_ in self.theirs else runner.run)(a, b, bias)


def gradients(
    apply: Callable[[str, Tensor, Tensor], Tensor],
    pass_: str,
    a: Tensor,
    b: Tensor,
    g: Tensor,
    needed: Sequence[bool],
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


def _pytorchs(spec: Spec, pass_: str, a: Tensor, b: Tensor) -> Tensor:
    like = None if pass_ == "forward" else a.new_empty(spec.shape_of_gradient(pass_))
    return operator_of(pass_, spec, a, b, None, like)()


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
        (a, b), apply = ctx.saved_tensors, functools.partial(eager, ctx.passes)
        if private.is_being_compiled():  # by compiled autograd, which must see every operator
            apply = functools.partial(_pytorchs, ctx.passes.task.spec)
        g = g.contiguous(memory_format=ctx.passes.task.spec.memory_format)
        return *gradients(apply, ctx.pass_, a, b, g, ctx.needs_input_grad), None, None


def eager(passes: Passes, pass_: str, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if not torch.is_grad_enabled():
        return passes.run(pass_, a, b, bias)
    result: Tensor = _Pass.apply(a, b, bias, passes, pass_)  # type: ignore[no-untyped-call]
    return result


def on_autograds_thread(function: Callable[[], T], device: int) -> T:
    """Calls it where the backward passes of that GPU run."""
    if private.compiles_autograd():
        return function()
    results: list[T] = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device=torch.device(private.DEVICE, max(0, device)))
        copy = leaf.requires_grad_().clone()
        copy.register_hook(lambda _: results.append(function()))  # type: ignore[no-untyped-call]
        torch.autograd.grad(copy, leaf)
    return results[0]
