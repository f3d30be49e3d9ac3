"""Times one task against what PyTorch or Inductor would run in its place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from math import prod
from typing import NamedTuple

import torch

from ...fusion import PLAIN, Bias, Pitch
from ...problem import Shape, dense_strides
from ...tuning import progress
from ...tuning.search import timer
from ...tuning.search.timer import Timing
from ...tuning.timed import SEARCHING
from . import private, runner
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


def race(calls: Mapping[str, Callable[[], object]], searched: float | None) -> dict[str, Timing]:
    """The best of each, since whatever else uses the machine only adds time.

    A verdict lasts, so a disturbed race must not put ours far above its `searched` time.
    """
    rounds = {name: [run.timing for run in runs] for name, runs in timer.compare(calls, 5).items()}
    rounds["ours"] += [Timing(1.1 * searched, math.inf)] if searched else []
    return {name: Timing(*map(min, zip(*times, strict=True))) for name, times in rounds.items()}


def _random(ours: Runner, shape: Shape, dtype: str = "") -> Tensor:
    device = torch.device(private.DEVICE, max(0, ours.task.device))
    values = torch.empty(prod(shape), dtype=getattr(torch, dtype or ours.task.dtype), device=device)
    return values.normal_(0, 0.1, generator=torch.Generator(device))  # not the model's stream


def _viewed(values: Tensor, shape: Shape, channels_last: bool) -> Tensor:
    return values.as_strided(shape, dense_strides(shape, channels_last))


def _times(ours: Runner, baseline: Baseline) -> tuple[Timing, Timing]:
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
    launch = functools.partial(runner.launch, ours.plan(), task.device, a, b)
    calls: dict[str, Callable[[], object]] = {
        "ours": lambda: launch(a.new_empty(room), bias, list(more.values())),
        "theirs": theirs.theirs(their_a, their_b, bias if baseline.share is None else None, like),
    }
    if baseline.share:
        calls["pass"] = lambda: (
            a.new_empty(count).relu_() if added is None else a.new_empty(count).add_(added)
        )
    if baseline.copies:  # at its whole size, since a part of it might stay in the L2 cache
        calls["copy"] = lambda: a.new_empty(math.ceil(baseline.copies * count)).relu_()
    times = race(calls, ours.plan().choice.time)
    (device, host), share = times["theirs"], baseline.share or 0
    one_pass, copy = (times.get(name, Timing(0, 0)) for name in ("pass", "copy"))
    device += share * one_pass.device + copy.device
    return Timing(device, host + share * one_pass.host + copy.host), times["ours"]


def measure(ours: Runner, baseline: Baseline) -> tuple[Timing, Timing]:
    """Their time and ours, on tensors of our own."""
    with (
        SEARCHING,
        progress.display.tuning(ours.binding.problem),
        runner.as_host(ours.task.device),
        torch.no_grad(),
        torch.autocast(private.DEVICE, enabled=False),
    ):
        return _times(ours, baseline)
