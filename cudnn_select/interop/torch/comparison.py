"""Times one task against what PyTorch or Inductor would run in its place."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from math import prod
from typing import NamedTuple, TypeVar

import torch

from ...fusion import PLAIN, Bias, Pitch
from ...problem import Shape, dense_strides
from ...tuning import progress
from ...tuning.search import timer
from ...tuning.search.disturbance import is_disturbed
from ...tuning.search.timer import Timing
from ...tuning.timed import SEARCHING
from . import private, runner
from .autograd import on_autograds_thread
from .runner import Runner, runner_for
from .task import Spec, Tensor


class Baseline(NamedTuple):
    """Eager PyTorch adds its bias itself. Inductor spends a `share` of a pass on the epilogue.

    If we absorb what is around its convolution, that has another `spec`, and `copies` passes more.
    """

    channels_last: bool
    share: float | None = None
    copies: float = 0
    spec: Spec | None = None


T = TypeVar("T")
Calls = Mapping[str, Callable[[], object]]

_REPEATS = 10


def _best(runs: list[timer.Burst]) -> Timing:
    """Whatever else uses the machine only adds time."""
    return Timing(*map(min, zip(*(run.timing for run in runs), strict=True)))


def race(calls: Calls) -> tuple[dict[str, Timing], bool]:
    """The time of each, and whether something disturbed them."""
    disturbed, runs = is_disturbed(), timer.compare(calls, 5, repeats=_REPEATS)
    disturbed = disturbed or is_disturbed(scattered=any(map(timer.is_scattered, runs.values())))
    return {name: _best(each) for name, each in runs.items()}, disturbed


def _random(ours: Runner, shape: Shape, dtype: str = "") -> Tensor:
    device = torch.device(private.DEVICE, max(0, ours.task.device))
    values = torch.empty(prod(shape), dtype=getattr(torch, dtype or ours.task.dtype), device=device)
    return values.normal_(0, 0.1, generator=torch.Generator(device))  # not the model's stream


def _viewed(values: Tensor, shape: Shape, channels_last: bool) -> Tensor:
    return values.as_strided(shape, dense_strides(shape, channels_last))


def _calls(ours: Runner, baseline: Baseline, with_ours: bool) -> Calls:
    """Each side allocates its result, so that no more is held than PyTorch's operator needs."""
    task, shapes, p = ours.task, ours.shapes, ours.binding.problem
    theirs = runner_for(task._replace(spec=baseline.spec, fusion=PLAIN)) if baseline.spec else ours
    whole = p.shape_in_memory("x") if Pitch in p.fusion else shapes[0]
    a, b = _random(ours, max(whole, theirs.shapes[0], key=prod)), _random(ours, shapes[1])
    their_a, their_b = (
        _viewed(*each, baseline.channels_last) for each in zip((a, b), theirs.shapes, strict=False)
    )
    bias = _random(ours, shapes[2][1:2]) if Bias in task.fusion else None
    more = {each: _random(ours, p.shape_of(each), each.dtype) for each in task.fusion.operands}
    added = next((values for each, values in more.items() if each.per == "element"), None)
    like, count, room = None, prod(shapes[2]), prod(p.shape_in_memory(p.written))
    if task.pass_ != "forward":  # only its shape and order are read
        roomy = next((each for each in (a, b) if len(each) >= count), None)
        like = _viewed(
            a.new_empty(count) if roomy is None else roomy, shapes[2], baseline.channels_last
        )
    calls: dict[str, Callable[[], object]] = {
        "theirs": theirs.theirs(their_a, their_b, bias if baseline.share is None else None, like)
    }
    if with_ours:
        plan, others = ours.plan(), list(more.values())
        calls["ours"] = lambda: runner.launch(
            plan, task.device, a, b, a.new_empty(room), bias, others
        )
    if baseline.share:
        calls["pass"] = lambda: (
            a.new_empty(count).relu_() if added is None else a.new_empty(count).add_(added)
        )
    if baseline.copies:  # at its whole size, since a part of it might stay in the L2 cache
        calls["copy"] = lambda: a.new_empty(math.ceil(baseline.copies * count)).relu_()
    return calls


def _theirs(times: Mapping[str, Timing], baseline: Baseline) -> Timing:
    (device, host), share = times["theirs"], baseline.share or 0
    one_pass, copy = (times.get(name, Timing(0, 0)) for name in ("pass", "copy"))
    device += share * one_pass.device + copy.device
    return Timing(device, host + share * one_pass.host + copy.host)


def _measured(ours: Runner, baseline: Baseline, timing: Callable[[], T]) -> T:
    """PyTorch keeps its own search's results for each thread, and autograd has its own."""

    def run() -> T:
        with (
            SEARCHING,
            runner.as_host(ours.task.device),
            torch.no_grad(),
            torch.autocast(private.DEVICE, enabled=False),
        ):
            return timing()

    is_eager_gradient = baseline.share is None and ours.task.pass_ != "forward"
    if is_eager_gradient and torch.backends.cudnn.benchmark:
        return on_autograds_thread(run, ours.task.device)
    return run()


def measure(ours: Runner, baseline: Baseline) -> tuple[Timing, Timing, bool]:
    """Their time and ours, on tensors of our own, and whether something disturbed them."""
    with progress.display.tuning(ours.binding.problem):
        times, disturbed = _measured(ours, baseline, lambda: race(_calls(ours, baseline, True)))
    return _theirs(times, baseline), times["ours"], disturbed


def glance(ours: Runner, baseline: Baseline) -> Timing:
    """Their time, roughly."""
    runs = _measured(
        ours, baseline, lambda: timer.compare(_calls(ours, baseline, False), 1, repeats=4)
    )
    return _theirs({name: _best(each) for name, each in runs.items()}, baseline)
