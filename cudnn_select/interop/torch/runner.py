"""Runs one task on tensors, with PyTorch's stream and allocator, or has PyTorch run it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

import torch
import torch.nn.functional as F

from ...calls.binding import Binding
from ...errors import CudnnError, OutOfMemoryError, UnsupportedError
from ...fusion import Gain, History, Pitch
from ...geometry import Geometry
from ...policy import Policy
from ...problem import ALIGNMENT, Shape, as_pass, dense_strides
from ...runtime.host import hosted
from ...table import Table
from ...tuning.adaptive import seconds_a_call, tune_if_due
from ...tuning.cache import labelled
from ...tuning.modes import Tuner
from ...tuning.plan import Plan
from ...tuning.selector import Selector
from . import private
from .epilogue import finished, loaded
from .task import BIASED, Spec, Task, Tensor

NO_MEMORY = torch.cuda.OutOfMemoryError, OutOfMemoryError

#: Calls between two looks at whether a borrowed result has recurred enough to be tuned.
REVIEW_AFTER = 64

_LIKE_X = "element", "history"


def _allocate(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cuda")
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


@contextlib.contextmanager
def as_host(device: int) -> Iterator[None]:
    stream = private.current_stream(device)
    with torch.cuda.device(device), hosted(stream=stream, allocator=_allocate):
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
        self.cache, pass_ = labelled(task.settings.cache), as_pass(task.pass_)
        names = "stride", "padding", "dilation", "output_padding", "groups", "transposed"
        geometry = Geometry.of(len(spec.stride), **{name: getattr(spec, name) for name in names})
        tuner = self._tuner("instant" if task.searches else task.algo, task.settings.time_budget)
        self.binding = Binding.of(
            geometry, tuner, pass_, spec[:2], task.dtype, spec.channels_last, task.fusion
        )
        #: Of its two inputs and its result.
        self.shapes: list[Shape] = [form.shape for form in self.binding.forms[:3]]
        p = self.binding.problem
        self.strides = dense_strides(p.shape_in_memory(p.written), spec.channels_last)
        self._plan: Plan | None = None
        self._unsupported = False

    def _tuner(self, algo: str, seconds: float) -> Tuner:
        task, settings = self.task, self.task.settings
        policy = Policy(
            None,
            task.tf32,
            task.deterministic,
            settings.strict_nan,
            seconds,
            bool(settings.allow_transforms),
            frugal=True,
        )
        return Tuner({task.pass_: algo}, policy, self.cache)

    def _choose(self, binding: Binding) -> Plan:
        with as_host(self.task.device):
            self._plan = plan = binding.choose()
        return plan

    def plan(self) -> Plan:
        """The best that is known, with no search."""
        plan = self._plan
        if plan is None or not plan.uses_left:
            plan = self._choose(self.binding)
        plan.uses_left -= 1
        return plan

    @property
    def is_untuned(self) -> bool:
        return self.task.searches and self.plan().choice.source in ("borrowed", "estimated")

    def tune(self, seconds: float | None = None) -> Plan:
        """Search, unless a stored search or the settings make that needless."""
        if not self.task.searches:
            return self.plan()
        mode = "exhaustive" if self.task.algo == "exhaustive" and seconds is None else "timed"
        tuner = self._tuner(mode, self.task.settings.time_budget if seconds is None else seconds)
        return self._choose(replace(self.binding, tuner=tuner))

    def selector(self) -> Selector:
        with as_host(self.task.device):
            return self.binding.tuner.selector(self.binding.pass_, self.binding.problem)

    @cached_property
    def _seconds_a_call(self) -> float:
        return seconds_a_call(self.selector())

    def if_due(self, calls: int, tune: Callable[[float], object]) -> bool:
        """Count calls of an untuned task, and `tune` it once "adaptive" would."""
        may_tune = not (private.is_capturing() or private.is_transformed())
        budget = self.task.settings.time_budget if may_tune else 0
        try:
            ran = calls * self._seconds_a_call
            return bool(tune_if_due(self.task, ran, budget, self.selector, tune))
        except (*NO_MEMORY, UnsupportedError, CudnnError):
            return True

    def run(self, a: Tensor, b: Tensor, bias: Tensor | None = None, *more: Tensor) -> Tensor:
        """Ours, unless it has no engine or no room. `more` are the fusion's other operands."""
        if self._takes(a, b) and not (self._unsupported or private.is_pytorchs_to_run()):
            try:
                return self.run_ours(a, b, bias, *more)
            except NO_MEMORY:
                if self.task.deterministic:
                    raise
            except UnsupportedError:  # as with bfloat16 before Ampere
                self._unsupported = True
        return self.run_theirs(a, b, bias, *more)  # which looks for a plan that fits

    def _takes(self, a: Tensor, b: Tensor) -> bool:
        """A tensor that was saved for the backward pass may since have been given other data."""
        stated = self.dtype, self.task.device
        return all(
            (each.dtype, each.get_device()) == stated and each.shape == shape
            for each, shape in zip((a, b), self.shapes, strict=False)
        )

    def readable(self, a: Tensor) -> Tensor:
        """The first input if a launch can take its address, and else a copy."""
        p = self.binding.problem
        if Pitch not in p.fusion:
            return dense(a, p.channels_last)
        whole, strides = p.shape_in_memory("x"), p.strides("x")
        room = a.untyped_storage().nbytes() // a.itemsize - a.storage_offset()
        axes = zip(a.shape, a.stride(), strides, strict=True)
        fits = all(size == 1 or its == ours for size, its, ours in axes) and room >= prod(whole)
        if fits and is_addressable(a):
            return a
        return a.new_empty_strided(whole, strides)[:, : p.c].copy_(a)

    def dense_operands(self, more: Sequence[Tensor]) -> list[Tensor]:
        """Each itself if a launch can take its address, and else a copy."""
        last, operands = self.task.spec.channels_last, self.task.fusion.operands
        return [
            each if operand.per == "statistic" else dense(each, last and operand.per in _LIKE_X)
            for operand, each in zip(operands, more, strict=True)
        ]

    def run_ours(self, a: Tensor, b: Tensor, bias: Tensor | None = None, *more: Tensor) -> Tensor:
        device, last = self.task.device, self.task.spec.channels_last
        if device != private.current_device():
            with torch.cuda.device(device):
                return self.run_ours(a, b, bias, *more)
        a, b = self.readable(a), dense(b, last)
        out = a.new_empty_strided(self.shapes[2], self.strides)
        bias = None if bias is None else dense(bias, False)
        launch(self.plan(), device, a, b, out, bias, self.dense_operands(more) if more else ())
        return out

    def run_theirs(self, a: Tensor, b: Tensor, bias: Tensor | None = None, *more: Tensor) -> Tensor:
        return dense(pytorchs_result(self.task, a, b, bias, more), self.task.spec.channels_last)

    def theirs(
        self, a: Tensor, b: Tensor, bias: Tensor | None, like: Tensor | None = None
    ) -> Callable[[], Tensor]:
        """PyTorch's own operator. That of a gradient needs a tensor `like` its result."""
        return _operator_for(self.task, a, b, bias, like)


def _operator_for(
    task: Task, a: Tensor, b: Tensor, bias: Tensor | None, like: Tensor | None
) -> Callable[[], Tensor]:
    spec = task.spec
    if like is None and task.pass_ != "forward":
        shape = spec.shape_of_gradient(task.pass_)
        like = a.new_empty_strided(shape, dense_strides(shape, spec.channels_last))
    if history := task.fusion.get(History):  # `a` has it already
        (before, after), *others = spec.padding
        spec = spec._replace(padding=((before - history.frames, after), *others))
    return operator_of(task.pass_, spec, a, b, bias, like)


def pytorchs_result(
    task: Task, a: Tensor, b: Tensor, bias: Tensor | None, more: Sequence[Tensor]
) -> Tensor:
    """The whole task in PyTorch's operators, in whatever memory order they give."""
    if torch.is_autocast_enabled(private.DEVICE):
        with torch.autocast(private.DEVICE, enabled=False):
            return pytorchs_result(task, a, b, bias, more)
    if (fusion := task.fusion) == BIASED[bias is not None]:  # each new size comes this way
        return _operator_for(task, a, b, bias, None)()
    given = {each.name: tensor for each, tensor in zip(fusion.operands, more, strict=True)}
    early, late = (None, bias) if Gain in fusion else (bias, None)
    sums = _operator_for(task, loaded(a, fusion, given), b, early, None)()
    return finished(sums, fusion, late, given)


def operator_of(
    pass_: str, spec: Spec, a: Tensor, b: Tensor, bias: Tensor | None, like: Tensor | None
) -> Callable[[], Tensor]:
    if spec.is_uneven:
        a = F.pad(a, [side for pair in reversed(spec.padding) for side in pair])
        spec = spec._replace(padding=(0,) * len(spec.padding))
    geometry = spec.geometry
    if pass_ == "forward":
        return lambda: torch.convolution(a, b, bias, *geometry)
    data = pass_ == "backward_data"
    tensors, wanted = (a, like, b) if data else (b, a, like), [data, not data, False]
    backward: Callable[..., list[Tensor]] = torch.ops.aten.convolution_backward.default
    return lambda: backward(*tensors, None, *geometry, wanted)[not data]


def launch(
    plan: Plan,
    device: int,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None,
    more: Sequence[Tensor],
) -> None:
    stream = private.current_stream(device)
    room = plan.workspace and private.reserve(plan.workspace, stream)
    try:
        at = a.data_ptr(), b.data_ptr(), out.data_ptr(), 0 if bias is None else bias.data_ptr()
        plan.launch(stream, (*at, room, *map(Tensor.data_ptr, more)) if more else (*at, room))
    finally:
        if room:
            private.free(room)


_runners: Table[Task, Runner] = Table(1024)


def is_set_up(task: Task) -> bool:
    runner = _runners.get(task)
    return runner is not None and runner._plan is not None


def runner_for(task: Task) -> Runner:
    """Equal layers share one."""
    return _runners.get(task) or _runners.put(task, Runner(task))
