"""One kind of call as a single autograd node and a single program, for the least host time.

Under autocast PyTorch spends more on casting the parameters and their gradients, an operator and
a node each, than on the convolution. Here each of those is a step, and the steps are replayed.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ....fusion import Bias, ConvertInput, Fusion
from ....problem import dense_strides, round_up
from ....program.bias import bias_gradient
from ....program.executable import Addresses
from ....program.finish import pointwise
from ....program.kernels import INDEX_LIMIT
from ....program.steps import WORKSPACE, Kernel, Program, Ref, Step
from ....runtime.memory import WORKSPACE_ALIGNMENT
from ....tuning.plan import Plan
from .. import private
from ..calls import Convolver
from ..runner import NO_MEMORY, Runner, is_addressable
from ..task import Tensor, dtype_name

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
_Needed = tuple[bool, ...]  # of the three gradients; empty for the forward pass

# The forward pass has the first five: it reads `bias`, and writes 16-bit weights to `dw`.
_OPERANDS = "x", "w", "y", "bias", "dw", "dx"
_X, _W, _Y, _DB, _DW, _DX = map(Ref, _OPERANDS)
_SIGHTINGS = 3  # a layer's addresses that have come back twice will keep doing so


def _cast(source: str, target: str, count: int, a: Ref, out: Ref) -> Step:
    fusion = Fusion(load=(ConvertInput(source),))
    return Kernel(pointwise(target, (1, 1, count)), a=a, b=a, out=out, sums=out, fusion=fusion)


class Fused:
    """Takes for granted the shapes, strides, dtypes and device of the tensors it was made with."""

    def __init__(
        self,
        forward: Runner,
        plans: dict[str, Plan],
        theirs: frozenset[str],
        x: Tensor,
        w: Tensor,
        other: Convolver,
    ) -> None:
        task, dtype, y_shape = forward.task, forward.dtype, forward.shapes[2]
        spec, self._biased, self._index = task.spec, Bias in task.fusion, task.device
        self._spec, self._format, self._other = spec, spec.memory_format, other
        self.passes = plans
        self._copies_x = x.dtype != dtype or not x.is_contiguous(memory_format=self._format)
        self._dtype, self._casts, self._count = dtype, w.dtype != dtype, w.numel()
        # What `private.empty` takes.
        self._x = spec.x_shape, dense_strides(spec.x_shape, spec.channels_last), dtype
        self._y, self._bias = (y_shape, forward.strides, dtype), (y_shape[1:2], (1,), w.dtype)
        self._w, self._narrow_w = ((spec.w_shape, w.stride(), each) for each in (w.dtype, dtype))
        self._saved = spec.x_shape, spec.w_shape, dtype, dtype, self._index, self._index
        self._theirs = tuple(name in theirs for name in ("backward_data", "backward_filter"))
        self._plans: dict[_Needed, Plan] = {}

    def _pass(self, name: str, a: Ref, b: Ref, out: Ref, bias: Ref = _DB) -> tuple[Step, ...]:
        return self.passes[name].executable().program.placed(a, b, out, WORKSPACE, bias)

    def _forward_program(self) -> Program:
        room = self.passes["forward"].workspace
        if not self._casts:
            return Program(self._pass("forward", _X, _W, _Y), room)
        bias = WORKSPACE.plus(round_up(room, WORKSPACE_ALIGNMENT))
        channels, name = self._y[0][1], dtype_name(self._dtype)
        steps = [_cast("float32", name, self._count, _W, _DW)]
        if self._biased:
            steps.append(_cast("float32", name, channels, _DB, bias))
        steps += self._pass("forward", _X, _DW, _Y, bias)
        return Program(tuple(steps), bias.offset + channels * self._dtype.itemsize)

    def _backward_program(self, needed: _Needed) -> Program:
        name, steps = dtype_name(self._dtype), list[Step]()
        room = max(
            (p.workspace for pass_, p in self.passes.items() if pass_ != "forward"), default=0
        )
        if needed[2]:
            sums = bias_gradient(name, dtype_name(self._w[2]), self._y[0], self._spec.channels_last)
            steps += sums.placed(_Y, _Y, _DB, WORKSPACE)
            room = max(room, sums.workspace)
        if needed[1] and self._casts:
            narrow = WORKSPACE.plus(round_up(room, WORKSPACE_ALIGNMENT))
            steps += self._pass("backward_filter", _X, _Y, narrow)
            steps.append(_cast(name, "float32", self._count, narrow, _DW))
            room = narrow.offset + self._count * self._dtype.itemsize
        elif needed[1]:
            steps += self._pass("backward_filter", _X, _Y, _DW)
        if needed[0]:
            steps += self._pass("backward_data", _Y, _W, _DX)
        return Program(tuple(steps), room)

    def _program(self, needed: _Needed) -> Program:
        program = self._backward_program(needed) if needed else self._forward_program()
        return replace(program, operands=("workspace", *_OPERANDS))

    def _queue(self, needed: _Needed, at: Addresses) -> None:
        if (plan := self._plans.get(needed)) is None:
            owner: Any = weakref.proxy(self)  # no cycle, so a dropped model is freed at once
            plan = self._plans[needed] = Plan.of(
                "fused", lambda: owner._program(needed), _SIGHTINGS
            )
        stream = private.current_stream(self._index)
        room = plan.workspace and private.reserve(plan.workspace, stream)
        try:
            plan.launch(stream, (room, *at))
        finally:
            if room:
                private.free(room)

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if not private.is_transformed() and private.current_device() == self._index:
            if self._copies_x:
                x = x.to(self._dtype).contiguous(memory_format=self._format)
            if is_addressable(x) and is_addressable(w) and (bias is None or _ordinary_bias(bias)):
                try:
                    if not torch.is_grad_enabled():
                        return self.forward(x, w, bias)[0]
                    return _apply(x, w, bias, self)
                except NO_MEMORY:
                    pass
        return self._other(x, w, bias)

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The result, and the weights that made it: `w` itself or a 16-bit copy."""
        y, used = private.empty(*self._y), private.empty(*self._narrow_w) if self._casts else w
        bias_at = 0 if bias is None else bias.data_ptr()
        self._queue((), (x.data_ptr(), w.data_ptr(), y.data_ptr(), bias_at, used.data_ptr()))
        return y, used

    def backward(self, g: Tensor, x: Tensor, w: Tensor, needed: _Needed) -> Gradients | None:
        """None if this is PyTorch's to run."""
        if type(g) is not Tensor or not private.has_storage(g) or private.is_pytorchs_to_run():
            return None
        # Since they were saved, they may have been given other data, or put in another order.
        if (x.shape, w.shape, x.dtype, w.dtype, x.get_device(), w.get_device()) != self._saved:
            return None
        if (g.stride(), x.stride(), w.stride()) != (self._y[1], self._x[1], self._w[1]):
            g, x, w = (each.contiguous(memory_format=self._format) for each in (g, x, w))
        if not (is_addressable(g) and is_addressable(x) and is_addressable(w)):
            return None
        dx = dw = None
        if any(self._theirs):  # autograd casts such a filter gradient
            left = [
                wanted and theirs
                for wanted, theirs in zip(needed, (*self._theirs, False), strict=True)
            ]
            dx, dw, _ = self._aten(g, x, w, left)
            needed = tuple(
                wanted and not theirs for wanted, theirs in zip(needed, left, strict=True)
            )
        dx = private.empty(*self._x) if needed[0] else dx
        dw = private.empty(*self._w) if needed[1] else dw
        db = private.empty(*self._bias) if needed[2] else None
        if any(needed):
            written = [0 if each is None else each.data_ptr() for each in (db, dw, dx)]
            self._queue(needed, (x.data_ptr(), w.data_ptr(), g.data_ptr(), *written))
        return dx, dw, db

    def pytorchs_backward(
        self, g: Tensor, x: Tensor, w: Tensor, parameter: Tensor, needed: Sequence[bool]
    ) -> Gradients:
        """Differentiable. Autograd casts what it returns to the parameters' dtype."""
        if self._casts:  # the values of the copy, with the history of the parameter
            w = w + (parameter - parameter.detach()).to(self._dtype)
        return self._aten(g, x, w, needed)

    def _aten(self, g: Tensor, x: Tensor, w: Tensor, needed: Sequence[bool]) -> Gradients:
        found = torch.ops.aten.convolution_backward.default(
            g, x, w, self._bias[0], *self._spec.geometry, list(needed)
        )
        dx, dw, db = (each if wanted else None for each, wanted in zip(found, needed, strict=True))
        return dx, dw, db


def _ordinary_bias(bias: Tensor) -> bool:
    return bias.is_contiguous() and bool(bias.data_ptr()) and not bias.is_neg()


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, fused: Fused) -> Tensor:
        y, used = fused.forward(x, w, bias)
        # The two that PyTorch saves, since either of us may recompute the other's checkpoint.
        ctx.save_for_backward(x, used)
        ctx.fused, ctx.parameter = fused, None if used is w else w
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, w), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        found = None
        if not (torch.is_grad_enabled() or private.is_being_compiled()):
            try:  # noqa: SIM105 - `suppress` would cost every step a microsecond
                found = ctx.fused.backward(g, x, w, needed)
            except NO_MEMORY:
                pass
        return *(found or ctx.fused.pytorchs_backward(g, x, w, ctx.parameter, needed)), None


_apply = private.bare_apply(_Node)  # transforms never get here


def fuse(
    forward: Runner,
    plans: dict[str, Plan],
    theirs: frozenset[str],
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    other: Convolver,
) -> Fused | None:
    """None if the call needs more than this can do. `other` takes a call that it cannot."""
    task = forward.task
    fits = (
        task.spec.x_shape == x.shape
        and "forward" not in theirs
        and not task.deterministic  # a shortage of memory must not change the bits
        and w.is_contiguous(memory_format=task.spec.memory_format)
        and w.dtype in (forward.dtype, torch.float32)
        and 2 * w.numel() < INDEX_LIMIT
        and (bias is None or bias.dtype == w.dtype)
    )
    return Fused(forward, plans, theirs, x, w, other) if fits else None
