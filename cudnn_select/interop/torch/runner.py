"""Runs one task on tensors, with PyTorch's stream and allocator, or has PyTorch run it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
import torch.nn.functional as F

from ... import activations
from ...bounded import Bounded
from ...calls.binding import Binding
from ...calls.prepared import Prepared
from ...candidates import estimate
from ...conv import LAYERS, Conv
from ...errors import CudnnError, OutOfMemoryError, UnsupportedError
from ...problem import ALIGNMENT, OPERANDS, Shape, as_pass, dense_strides
from ...program.epilogue import Epilogue
from ...runtime.host import hosted
from ...tuning.audition import Audition
from ...tuning.cache import labelled
from ...tuning.pacing import PACER
from ...tuning.search.bench import FRUGAL
from . import private, progress
from .task import Spec, Task, Tensor

NO_MEMORY = torch.cuda.OutOfMemoryError, OutOfMemoryError

_LEAST_CALL = 15e-6  # seconds, on the host


def _allocate(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cuda")
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


@contextlib.contextmanager
def as_host(device: int) -> Iterator[None]:
    stream = private.current_stream(device)
    with (
        torch.cuda.device(device),
        hosted(stream=stream, allocator=_allocate),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(FRUGAL.reset, FRUGAL.set(True))
        yield


def is_addressable(tensor: Tensor) -> bool:
    """Whether its memory holds its values, aligned. A zero tensor of autograd's has none."""
    at = tensor.data_ptr()
    return bool(at) and not (at % ALIGNMENT or tensor.is_neg())


def dense(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor itself if a launch can take its address, and else a copy."""
    moved = tensor.movedim(1, -1) if channels_last else tensor
    if moved.is_contiguous() and is_addressable(tensor):
        return tensor
    strides = dense_strides(tensor.shape, channels_last)
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)


class Runner:
    """Making one raises ArgumentError if the shapes do not fit each other."""

    def __init__(self, task: Task) -> None:
        self.task, self.dtype, spec = task, getattr(torch, task.dtype), task.spec
        self.cache = labelled(task.settings.cache)
        self._untimed = self._layer("instant" if task.searches else task.algo)
        y_shape = self._untimed.output_shape(spec.x_shape, spec.w_shape)
        shapes = {"x": spec.x_shape, "w": spec.w_shape, "y": y_shape}
        #: Of its two inputs and its result.
        self.shapes: list[Shape] = [shapes[role] for role in OPERANDS[as_pass(task.pass_)]]
        self.strides = dense_strides(self.shapes[2], spec.channels_last)
        self._prepared: Prepared | None = None
        self._uses_left, self._unsupported = 0, False

    def _layer(self, algo: str, seconds: float | None = None) -> Conv:
        task, spec = self.task, self.task.spec
        return LAYERS[len(spec.stride), spec.transposed](
            stride=spec.stride,
            padding=spec.padding,
            dilation=spec.dilation,
            output_padding=spec.output_padding,
            groups=spec.groups,
            algo={task.pass_: algo},
            allow_tf32=task.tf32,
            deterministic=task.deterministic,
            strict_nan=task.settings.strict_nan,
            allow_transforms=task.settings.allow_transforms,
            time_budget=task.settings.time_budget if seconds is None else seconds,
            cache=self.cache,
        )

    def _prepare(self, layer: Conv) -> Prepared:
        task, spec = self.task, self.task.spec
        with as_host(task.device):
            self._prepared = found = layer.prepare(
                task.pass_,
                spec.x_shape,
                spec.w_shape,
                task.dtype,
                bias=task.bias,
                alpha=task.alpha,
                residual=task.residual,
                activation=task.activation,
                memory_order="NHWC" if spec.channels_last else "NCHW",
            )
        self._uses_left = found._review_after or 0
        return found

    def prepared(self) -> Prepared:
        """The best that is known, with no search. A stopgap is kept as long as a layer keeps it."""
        found = self._prepared
        if found is None or not (found.settled or self._uses_left > 0):
            found = self._prepare(self._untimed)
        self._uses_left -= 1
        return found

    def tune(self, seconds: float | None = None) -> Prepared:
        """Search, unless a stored search or the settings make that needless."""
        if not self.task.searches:
            return self.prepared()
        mode = "exhaustive" if self.task.algo == "exhaustive" and seconds is None else "timed"
        with progress.tuning(self.task):
            return self._prepare(self._layer(mode, seconds))

    def audition(self) -> Audition:
        task, layer = self.task, self._untimed
        epilogue = Epilogue.of(task.alpha, 0, task.bias, task.activation, residual=task.residual)
        stated = as_pass(task.pass_), task.spec[:2], task.dtype, task.spec.channels_last, epilogue
        binding = Binding.of(layer._geometry, layer._tuner, *stated, False)
        with as_host(task.device):
            return layer._tuner.audition(binding.pass_, binding.problem, epilogue)

    @cached_property
    def estimate(self) -> float:
        """A hopeful time for one call."""
        audition = self.audition()
        return estimate.solving(audition.problem, audition.builder)

    def if_due(self, calls: int, tune: Callable[[float], object]) -> bool:
        """Count calls of an untuned task, and `tune` it once "adaptive" would."""
        PACER.note_calls(self.task, calls * max(_LEAST_CALL, self.estimate))
        if private.is_capturing() or private.is_transformed():
            return False
        if seconds := PACER.grant(self.task, self.task.settings.time_budget):
            began = time.monotonic()
            try:
                with contextlib.suppress(*NO_MEMORY, UnsupportedError, CudnnError):
                    tune(round(seconds, 3))
            finally:
                PACER.settle(seconds, time.monotonic() - began)
        return bool(seconds)

    def run(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Ours, unless it has no engine or no room."""
        if self._takes(a, b) and not (self._unsupported or private.is_pytorchs_to_run()):
            try:
                return self.run_ours(a, b, bias, residual)
            except NO_MEMORY:
                if self.task.deterministic:
                    raise
            except UnsupportedError:  # as with bfloat16 before Ampere
                self._unsupported = True
        return self.run_theirs(a, b, bias, residual)  # which looks for a plan that fits

    def _takes(self, a: Tensor, b: Tensor) -> bool:
        """A tensor that was saved for the backward pass may since have been given other data."""
        stated = self.dtype, self.task.device
        return all(
            (each.dtype, each.get_device()) == stated and each.shape == shape
            for each, shape in zip((a, b), self.shapes, strict=False)
        )

    def run_ours(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        device, last = self.task.device, self.task.spec.channels_last
        if device != private.current_device():
            with torch.cuda.device(device):
                return self.run_ours(a, b, bias, residual)
        a, b = dense(a, last), dense(b, last)
        out = a.new_empty_strided(self.shapes[2], self.strides)
        bias = None if bias is None else dense(bias, False)
        residual = None if residual is None else dense(residual, last)
        launch(self.prepared(), device, a, b, out, bias, residual)
        return out

    def run_theirs(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        task, spec = self.task, self.task.spec
        with torch.autocast(private.DEVICE, enabled=False):
            result = self.theirs(a, b, bias)()
            result = result if task.alpha == 1 else result * task.alpha
            result = result if residual is None else result + residual
            name, slope = activations.parse(task.activation)
            if name:
                result = getattr(F, name)(result, *[slope] * (name == activations.LEAKY))
            return dense(result, spec.channels_last)

    def theirs(
        self, a: Tensor, b: Tensor, bias: Tensor | None, like: Tensor | None = None
    ) -> Callable[[], Tensor]:
        """PyTorch's own operator. That of a gradient needs a tensor `like` its result."""
        if like is None and self.task.pass_ != "forward":
            like = a.new_empty_strided(self.shapes[2], self.strides)
        return operator_of(self.task.pass_, self.task.spec, a, b, bias, like)


def operator_of(
    pass_: str, spec: Spec, a: Tensor, b: Tensor, bias: Tensor | None, like: Tensor | None
) -> Callable[[], Tensor]:
    geometry = spec.geometry
    if pass_ == "forward":
        return lambda: torch.convolution(a, b, bias, *geometry)
    data = pass_ == "backward_data"
    tensors, wanted = (a, like, b) if data else (b, a, like), [data, not data, False]
    backward: Callable[..., list[Tensor]] = torch.ops.aten.convolution_backward.default
    return lambda: backward(*tensors, None, *geometry, wanted)[not data]


def launch(
    prepared: Prepared,
    device: int,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> None:
    stream = private.current_stream(device)
    room = prepared.workspace and private.reserve(prepared.workspace, stream)
    try:
        prepared.launch(
            a.data_ptr(),
            b.data_ptr(),
            out.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
            residual=None if residual is None else residual.data_ptr(),
            workspace=room,
            stream=stream,
        )
    finally:
        if room:
            private.free(room)


_runners: Bounded[Task, Runner] = Bounded(1024)


def runner_for(task: Task) -> Runner:
    """Equal layers share one."""
    return _runners.get(task) or _runners.put(task, Runner(task))
