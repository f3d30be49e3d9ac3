"""Group and instance norm on tensors with channels last, which PyTorch would copy out of it."""

from __future__ import annotations

import functools
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ....errors import UnsupportedError
from ....program import norm
from ....program.kernels import INDEX_LIMIT
from ....table import Table
from ....tuning.plan import Plan
from .. import group_norm as formulas
from .. import private, runner
from ..calls import is_plain
from ..task import DTYPES, Tensor, dtype_name

LAYERS = nn.GroupNorm, nn.InstanceNorm2d, nn.InstanceNorm3d

_ORDERS = {4: torch.channels_last, 5: torch.channels_last_3d}
_DWEIGHT = norm.BACKWARD_ROWS.index("dweight")


class _Kernels:
    def __init__(self, stated: norm.Norm, device: int) -> None:
        self.stated, self._device = stated, device
        self._dtype = getattr(torch, stated.dtype)
        self._sums = torch.promote_types(self._dtype, torch.float32)
        self._forward = self._plan(False)

    def _plan(self, backward: bool) -> Plan:
        with runner.as_host(self._device):
            return Plan.of("norm", self.stated.backward if backward else self.stated.forward)

    @functools.cached_property
    def _backward(self) -> Plan:
        return self._plan(True)

    def _run(self, plan: Plan, rows: int, out: Tensor, *inputs: Tensor | None) -> Tensor:
        table = out.new_empty((self.stated.samples, rows, self.stated.channels), dtype=self._sums)
        stream = private.current_stream(self._device)
        room = private.reserve(plan.workspace, stream)
        try:
            at = (0 if each is None else each.data_ptr() for each in (*inputs, table, out))
            plan.launch(stream, (*at, room))
        finally:
            private.free(room)
        return table

    def forward(self, x: Tensor, weight: Any, bias: Any) -> tuple[Tensor, Tensor]:
        y = torch.empty_like(x, dtype=self._sums if self.stated.wide else None)
        return y, self._run(self._forward, len(norm.FORWARD_ROWS), y, x, weight, bias)

    def backward(self, dy: Tensor, x: Tensor, saved: Tensor) -> tuple[Tensor, ...]:
        x, dy, saved = runner.dense(x, True), runner.dense(dy, True), runner.dense(saved, False)
        dx = torch.empty_like(x)
        table = self._run(self._backward, len(norm.BACKWARD_ROWS), dx, x, dy, saved)
        return dx, *table[:, _DWEIGHT:].sum(0)

    def takes(self, x: Tensor, dy: Tensor) -> bool:
        """A tensor that was saved for the backward pass may since have been given other data."""
        return x.shape == dy.shape and (x.dtype, x.get_device()) == (self._dtype, self._device)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, kernels: _Kernels) -> Tensor:
        y, table = kernels.forward(x, weight, bias)
        ctx.save_for_backward(x, weight, table)
        ctx.kernels = kernels
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, table), kernels = ctx.saved_tensors, ctx.kernels
        # Double backward and compiled autograd must see every operator.
        is_watched = torch.is_grad_enabled() or private.is_being_compiled()
        if is_watched or private.is_transformed() or not (is_plain(dy) and kernels.takes(x, dy)):
            groups = kernels.stated.groups
            statistics = formulas.statistics(x, groups, kernels.stated.eps)
            found = formulas.gradients(dy, x, weight, *statistics, groups)
        else:
            found = kernels.backward(dy, x, table)
        wanted = zip(found, ctx.needs_input_grad, strict=False)
        return *(each if is_wanted else None for each, is_wanted in wanted), None


_known: Table[tuple[norm.Norm, int], _Kernels] = Table(1024)


def _stated(function: Any, call: formulas.Norm) -> norm.Norm | None:
    """None for what PyTorch is to run, or to refuse in its own words."""
    x, weight, bias, groups, eps = call
    if not (isinstance(x, Tensor) and is_plain(x, weight, bias) and x.dim() in _ORDERS):
        return None
    if x.is_contiguous() or not x.is_contiguous(memory_format=_ORDERS[x.dim()]):
        return None
    device = x.get_device()
    if x.dtype not in DTYPES or x.device.type != private.DEVICE or not runner.is_addressable(x):
        return None
    samples, channels, *space = x.shape
    groups = channels if groups is None else groups
    if type(groups) is not int or groups < 1 or channels % groups or type(eps) is not float:
        return None
    is_narrow, autocasts = x.itemsize == 2, torch.is_autocast_enabled(private.DEVICE)
    wide = is_narrow and autocasts and function is F.group_norm
    may_mix = wide or (is_narrow and function is F.instance_norm)
    parameters = [each for each in (weight, bias) if each is not None]
    dtype = parameters[0].dtype if parameters else x.dtype
    for each in parameters:
        lies_right = each.shape == (channels,) and each.stride(0) == 1 and not each.is_neg()
        if not lies_right or (each.dtype, each.get_device()) != (dtype, device):
            return None
    if dtype != x.dtype and not (may_mix and dtype == torch.float32):
        return None
    if device != private.current_device() or max(prod(space), x.numel() // 8) >= INDEX_LIMIT:
        return None
    names = dtype_name(x.dtype), dtype_name(dtype)
    return norm.Norm(samples, channels, prod(space), groups, eps, *names, wide)


def run(function: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """The result of a call of one of PyTorch's norms, if it is ours to run."""
    call = formulas.FUNCTIONS[function](*args, **kwargs)
    if call is None or private.is_transformed() or (stated := _stated(function, call)) is None:
        return None
    key = stated, call.x.get_device()
    try:
        kernels = _known.get(key) or _known.put(key, _Kernels(*key))
    except (*runner.NO_MEMORY, UnsupportedError):
        return None
    if not torch.is_grad_enabled():
        return kernels.forward(*call[:3])[0]
    y: Tensor = _GroupNorm.apply(*call[:3], kernels)  # type: ignore[no-untyped-call]
    return y
