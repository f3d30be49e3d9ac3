"""PyTorch's own convolution on the same arrays as ours, and the hardware's measured limits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from cudnn_select.cli.exercise import Exercise
from cudnn_select.errors import UnsupportedError
from cudnn_select.fusion import Accumulate, Activation, Residual, Scale
from cudnn_select.problem import Problem, dense_strides
from cudnn_select.tuning.search import timer


def configure(allow_tf32: bool) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = allow_tf32


def as_tensor(exercise: Exercise, array: Any) -> Any:
    """A view with PyTorch's axes. A sequence gets a height of 1, so it can be channels-last."""
    shape = exercise.layer.geometry.inward(array.shape)
    if len(shape) == 3:
        shape = (*shape[:2], 1, shape[2])
    strides = dense_strides(shape, exercise.problem.channels_last)
    return from_dlpack(array).as_strided(shape, strides)


def _epilogue(exercise: Exercise) -> Callable[[Any], Any]:
    """In place where PyTorch offers that, as models do."""
    stated = exercise.problem.fusion.activation
    added = None if exercise.residual is None else as_tensor(exercise, exercise.residual)
    options: dict[str, Any] = {"negative_slope": stated.slope} if stated.slope else {}
    if stated.name in ("relu", "relu6", "silu", "leaky_relu"):
        options["inplace"] = True
    function = getattr(torch.nn.functional, stated.name, lambda y: y)
    return lambda y: function(y if added is None else y.add_(added), **options)


def add_relu_call(exercise: Exercise) -> Callable[[], Any]:
    """PyTorch's one fused call: convolution, residual, bias and ReLU."""
    p, bias = exercise.problem, from_dlpack(exercise.bias)
    x, w, z = (as_tensor(exercise, each) for each in (exercise.a, exercise.b, exercise.residual))
    geometry = p.stride, [before for before, _ in p.padding], p.dilation, p.groups
    return lambda: torch.cudnn_convolution_add_relu(x, w, z, 1, bias, *geometry)


def torch_call(exercise: Exercise, dtype: Any = None) -> Callable[[], Any]:
    """The function that a user calls for the forward pass, and the one that autograd calls."""
    p, layer = exercise.problem, exercise.layer
    if (
        layer.transposed
        or p.mirrored
        or Scale in p.fusion
        or Accumulate in p.fusion
        or not p.evenly_padded
        or layer.mixed
    ):
        raise UnsupportedError("PyTorch has no single call for it")
    arrays = exercise.a, exercise.b, exercise.out
    a, b, out = (as_tensor(exercise, array).to(dtype=dtype) for array in arrays)
    flat = p.rank == 1
    stride, dilation = (1,) * flat + p.stride, (1,) * flat + p.dilation
    padding, groups = (0,) * flat + tuple(before for before, _ in p.padding), p.groups
    if p.pass_ == "forward":
        function = torch.nn.functional.conv3d if p.rank == 3 else torch.nn.functional.conv2d
        bias = None if exercise.bias is None else from_dlpack(exercise.bias).to(dtype=dtype)
        if not (Residual in p.fusion or Activation in p.fusion):
            return lambda: function(a, b, bias, stride, padding, dilation, groups)
        finish = _epilogue(exercise)
        return lambda: finish(function(a, b, bias, stride, padding, dilation, groups))
    backward, data = torch.ops.aten.convolution_backward.default, p.pass_ == "backward_data"
    tensors = (a, out, b) if data else (b, a, out)
    rest = (
        None,
        stride,
        padding,
        dilation,
        False,
        [0] * len(stride),
        groups,
        [data, not data, False],
    )
    return lambda: backward(*tensors, *rest)[0 if data else 1]


def difference(ours: Any, theirs: Any) -> float:
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


def error_over_pytorchs(exercise: Exercise, ours: Any) -> float:
    """Each against PyTorch's result in the next wider dtype."""
    wider = torch.float32 if exercise.problem.number.narrow else torch.float64
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        exact = torch_call(exercise, wider)()
    return difference(as_tensor(exercise, ours), exact) / difference(torch_call(exercise)(), exact)


def _seconds(call: Callable[[], object]) -> float:
    return timer.median(timer.compare({0: call}, 3)[0]).device


def _product_rate(dtype: Any, tf32: bool, size: int) -> float:
    torch.backends.cuda.matmul.allow_tf32 = tf32
    matrix = torch.randn(size, size, device="cuda", dtype=dtype)
    return 2 * size**3 / _seconds(lambda: matrix @ matrix)


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes read plus bytes written, a second
    matrix_rate: float  # operations a second
    plain_rate: float

    @classmethod
    def measure(cls, dtype: str, allow_tf32: bool) -> Limits:
        source = torch.randn(2**27, device="cuda")
        target = torch.empty_like(source)
        return cls(
            2 * source.nbytes / _seconds(lambda: target.copy_(source)),
            _product_rate(getattr(torch, dtype), allow_tf32, 4096),
            _product_rate(torch.float32, False, 4096),
        )

    def floor(self, p: Problem) -> float:
        """Seconds that the direct sum needs at least, from main memory. A warm L2 can beat it."""
        depthwise = p.groups == p.c > 1 and p.dtype != "float64"
        rate = self.plain_rate if depthwise else self.matrix_rate
        return max(p.flops / rate, p.traffic / self.bandwidth)
