"""Puts back the NaNs that summed taps lose.

An Inf times taps of both signs, or times a zero, is NaN. Times the sum of those taps it is an Inf,
which a ReLU might then hide.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from .....problem import Shape, ceil_div, in_3d
from .....program.kernels import KernelCall, Source, Wide
from .....program.steps import OUT, A, B, Kernel, Program, Ref
from .....table import Table
from .....tuning.plan import Plan
from ... import private, runner
from ...task import Tensor, dtype_name

_PIXELS = 32  # of a block

_plans: Table[object, Plan] = Table(256)


def _program(y: Tensor, x: Tensor, mixed: Tensor, flags: Tensor, geometry: Shape) -> Program:
    rank = x.dim() - 2
    stride, crop, dilation = (geometry[i * rank :][:rank] for i in range(3))
    strides = [(*t.stride()[:2], *in_3d(t.stride()[2:], 0)) for t in (y, x, mixed, flags)]
    extents = [in_3d(tuple(t.shape[2:])) for t in (y, x, mixed)]
    groups = y.shape[1] // mixed.shape[1]
    pixels = x.shape[0] * prod(x.shape[2:])
    rows = *strides, *extents, in_3d(stride), in_3d(crop, 0), in_3d(dilation)
    counts = pixels, groups, x.shape[1] // groups, mixed.shape[1]
    fields = tuple(Wide(each) for row in (*rows, counts) for each in row)
    source = Source.beside(__file__, "infinities.cu", dtype_name(x.dtype), PIXELS=_PIXELS)
    call = KernelCall(source, "restore_nans", (ceil_div(pixels, _PIXELS),), fields)
    step = Kernel(call, a=A, b=B, out=OUT, sums=Ref("flags"))
    return Program((step,), operands=("out", "a", "b", "flags"))


def _restore(y: Tensor, x: Tensor, mixed: Tensor, flags: Tensor, geometry: Sequence[int]) -> None:
    tensors, device = (y, x, mixed, flags), y.get_device()
    key = device, y.dtype, tuple(geometry), *((each.shape, each.stride()) for each in tensors)
    if (plan := _plans.get(key)) is None:
        program = _program(*tensors, tuple(geometry))
        with runner.as_host(device):
            plan = _plans.put(key, Plan.of("restore_nans", lambda: program))
    plan.launch(private.current_stream(device), tuple(each.data_ptr() for each in tensors))


_library: Any = torch.library.Library("cudnn_select", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "restore_nans(Tensor(a!) y, Tensor x, Tensor mixed, Tensor flags, int[] geometry) -> ()",
    tags=[torch.Tag.flexible_layout],
)
_library.impl("restore_nans", _restore, "CompositeExplicitAutograd")
torch.library.register_fake("cudnn_select::restore_nans", lambda *_: None, lib=_library)


class _Restored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, mixed: Tensor, geometry: Shape) -> Tensor:
        y = y.clone()  # Inductor drops the copy
        torch.ops.cudnn_select.restore_nans(y, x, mixed, x.isinf().any(1, keepdim=True), geometry)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy, None, None, None


def with_nans_restored(y: Tensor, x: Tensor, mixed: Tensor, geometry: Shape) -> Tensor:
    """y is a transposed convolution of x, and `mixed` marks the weights that lose a NaN.

    `geometry` has its stride, padding and dilation, one after the other.
    """
    restored: Tensor = _Restored.apply(y, x, mixed, geometry)  # type: ignore[no-untyped-call]
    return restored
