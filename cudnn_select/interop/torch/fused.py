"""One kind of call of a converted layer as a single autograd node, for the least host time.

Under autocast PyTorch spends more on casting the parameters and their gradients, an operator and
a node each, than on the convolution. Here each of those is only a launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...lowlevel.driver import relaxed_capture
from ...problem import ALIGNMENT, Shape, round_up
from ...program.bias import bias_gradient
from ...program.executable import Executable
from ...program.kernels import INDEX_LIMIT
from ...runtime.context import current_context, this_thread
from ...runtime.memory import WORKSPACE_ALIGNMENT
from . import casts
from .functional import Arguments, Statement, is_transformed, pytorchs
from .passes import (
    NO_MEMORY,
    Passes,
    Tensor,
    current_device,
    current_stream,
    dtype_name,
    free,
    is_pytorchs_to_run,
    reserve,
)

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Fused:
    """Takes for granted the shapes, strides, dtypes and device of the tensors it was made with."""

    def __init__(
        self,
        passes: Passes,
        needed: Sequence[str],
        x: Tensor,
        w: Tensor,
        biased: bool,
        a: Arguments,
    ) -> None:
        spec, dtype = passes.spec, passes.dtype
        self._spec, self._arguments, self._format = spec, a, spec.memory_format
        self._dtype, self._device, self._index = dtype, x.device, x.device.index
        self._casts_x, self._casts, self._parameter_dtype = (
            x.dtype != dtype,
            w.dtype != dtype,
            w.dtype,
        )
        self._x, self._y = self._dense(spec.x_shape), self._dense(passes.y_shape)
        self._w, self._channels = (spec.w_shape, w.stride()), passes.y_shape[1]
        self.prepared = {
            name: passes.prepared(name, biased and name == "forward") for name in needed
        }
        self._launches = {name: prepared.launch for name, prepared in self.prepared.items()}

        self._programs, count, name = {}, w.numel(), dtype_name(dtype)
        backward = [p.workspace for pass_, p in self.prepared.items() if pass_ != "forward"]
        if biased:
            program = bias_gradient(name, dtype_name(w.dtype), passes.y_shape, spec.channels_last)
            self._programs["sum"] = program
            backward.append(program.workspace)
        if self._casts:
            self._programs["narrow"] = casts.narrow_both(name, count, self._channels * biased)
            self._programs["widen"] = casts.widen(name, count)
        self._by_thread: dict[object, dict[str, Executable]] = {}
        self._w_bytes, self._copy_size = count * dtype.itemsize, count + self._channels * biased
        self._forward_room = self.prepared["forward"].workspace
        # The 16-bit filter gradient lies after the workspace.
        self._dw_offset = round_up(max(backward, default=0), WORKSPACE_ALIGNMENT)
        self._backward_room = self._dw_offset + self._w_bytes * self._casts

    def _helpers(self) -> dict[str, Executable]:
        """This thread's own."""
        if (found := self._by_thread.get(this_thread.state)) is None:
            context = current_context()
            with relaxed_capture():
                found = {name: Executable(each, context) for name, each in self._programs.items()}
            self._by_thread[this_thread.state] = found
        return found

    def _dense(self, shape: Shape) -> tuple[Shape, Shape]:
        return shape, torch.empty(shape, device="meta", memory_format=self._format).stride()

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if not is_transformed() and current_device() == self._index:
            x = (x.to(self._dtype) if self._casts_x else x).contiguous(memory_format=self._format)
            if _ordinary(x, w) and (bias is None or (bias.is_contiguous() and not bias.is_neg())):
                try:
                    if not torch.is_grad_enabled():
                        return self.forward(x, w, bias)[0]
                    return _apply(x, w, bias, self)
                except NO_MEMORY:
                    pass  # PyTorch looks for a plan that fits
        return pytorchs(x, w, bias, self._arguments)

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The result, and the weights that made it: `w` itself or a flat 16-bit copy."""
        stream = current_stream(self._index)
        w_at, bias_at = w.data_ptr(), 0 if bias is None else bias.data_ptr()
        if self._casts:
            w = x.new_empty(self._copy_size)
            copy_at = w.data_ptr()
            self._helpers()["narrow"].launch(stream, (w_at, bias_at, copy_at, 0, 0))
            w_at, bias_at = copy_at, bias_at and copy_at + self._w_bytes
        y = x.new_empty_strided(*self._y)
        room = self._forward_room and reserve(self._forward_room, stream)
        try:
            self._launches["forward"](
                x.data_ptr(), w_at, y.data_ptr(), bias=bias_at, workspace=room, stream=stream
            )
        finally:
            if room:
                free(room)
        return y, w

    def backward(self, g: Tensor, x: Tensor, w: Tensor, needed: Sequence[bool]) -> Gradients | None:
        """None if this is PyTorch's to run."""
        if type(g) is not Tensor or not torch._C._has_storage(g) or is_pytorchs_to_run():
            return None
        # Hooks on saved tensors may hand them back in another order.
        g, x = g.contiguous(memory_format=self._format), x.contiguous(memory_format=self._format)
        w = w.contiguous() if self._casts else w.contiguous(memory_format=self._format)
        if not (_ordinary(g, x) and _ordinary(w, w)):
            return None
        stream, helpers, g_at = current_stream(self._index), self._helpers(), g.data_ptr()
        dx = dw = db = None
        room = self._backward_room and reserve(self._backward_room, stream)
        try:
            if needed[2]:
                db = g.new_empty(self._channels, dtype=self._parameter_dtype)
                helpers["sum"].launch(stream, (g_at, 0, db.data_ptr(), 0, room))
            if needed[1]:
                dw = g.new_empty_strided(*self._w, dtype=self._parameter_dtype)
                dw_at = room + self._dw_offset if self._casts else dw.data_ptr()
                self._launches["backward_filter"](
                    x.data_ptr(), g_at, dw_at, bias=0, workspace=room, stream=stream
                )
                if self._casts:
                    helpers["widen"].launch(stream, (dw_at, 0, dw.data_ptr(), 0, 0))
            if needed[0]:
                dx = g.new_empty_strided(*self._x)
                self._launches["backward_data"](
                    g_at, w.data_ptr(), dx.data_ptr(), bias=0, workspace=room, stream=stream
                )
        finally:
            if room:
                free(room)
        return dx, dw, db

    def pytorchs_backward(
        self, g: Tensor, x: Tensor, w: Tensor, parameter: Tensor, needed: Sequence[bool]
    ) -> Gradients:
        """Differentiable. Autograd casts what it returns to the parameters' dtype."""
        if self._casts:  # the values of the copy, with the history of the parameter
            w = w.as_strided(*self._w) + (parameter - parameter.detach()).to(self._dtype)
        found = torch.ops.aten.convolution_backward(
            g, x, w, [self._channels], *self._spec.geometry, list(needed)
        )
        dx, dw, db = (each if wanted else None for each, wanted in zip(found, needed, strict=True))
        return dx, dw, db


def _ordinary(a: Tensor, b: Tensor) -> bool:
    return not ((a.data_ptr() | b.data_ptr()) % ALIGNMENT or a.is_neg() or b.is_neg())


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, fused: Fused) -> Tensor:
        y, used = fused.forward(x, w, bias)
        ctx.save_for_backward(x, used)
        ctx.fused, ctx.parameter = fused, None if used is w else w
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, w), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        try:
            found = None if torch.is_grad_enabled() else ctx.fused.backward(g, x, w, needed)
        except NO_MEMORY:
            found = None
        return *(found or ctx.fused.pytorchs_backward(g, x, w, ctx.parameter, needed)), None


# The C function itself: what `Function.apply` adds is for transforms, which never get here.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Node).apply


def fuse(
    passes: Passes,
    needed: Sequence[str],
    given: tuple[Tensor, Tensor, Tensor | None],
    stated: Statement,
    arguments: Arguments,
) -> Fused | None:
    """None if the call needs more than this can do, or if a choice is only a stopgap."""
    x, w, bias = given
    fits = (
        stated.x.shape == x.shape
        and w.is_contiguous(memory_format=passes.spec.memory_format)
        and w.dtype in (passes.dtype, torch.float32)
        and 2 * w.numel() < INDEX_LIMIT
        and (bias is None or bias.dtype == w.dtype)
    )
    fused = Fused(passes, needed, x, w, bias is not None, arguments) if fits else None
    return fused if fused and all(each.settled for each in fused.prepared.values()) else None
