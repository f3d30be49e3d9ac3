"""How one kind of eager call is run, and the evidence for that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch

from ....errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ....table import Table
from ....tuning.plan import Countdown
from .. import autograd, precision, private
from ..calls import Arguments, Convolver, Restated, pytorchs, restate
from ..comparison import Baseline
from ..runner import NO_MEMORY, REVIEW_AFTER, Runner, runner_for
from ..task import BIASED, Settings, Task, Tensor, dtype_name
from ..verdicts import Case, Margin, Verdict
from .fused import fuse

MARGIN = Margin(0.07, 3e-6, tie=0.02, cheap_host=0.7)

#: Kinds of task that the six functions have met.
FUNCTIONS_SEEN: Table[object, bool] = Table(4096)


def is_first(task: Task, seen: Table[object, bool]) -> bool:
    """Whether no other size of this task has been met."""
    if seen.get(task.at_any_size) or private.is_capturing():
        return False
    return seen.put(task.at_any_size, True)


def get_ready(runner: Runner, seen: Table[object, bool]) -> bool:
    """Choose for a task that is ours whatever PyTorch's time; say if it is yet to be tuned."""
    with contextlib.suppress(*NO_MEMORY, UnsupportedError):
        if is_first(runner.task, seen) and runner.task.algo != "adaptive":
            runner.tune()
        return runner.is_untuned
    return False


class Route(Countdown):
    """`run` is None if the call is left to PyTorch. Call `review` when `uses_left` comes to 0."""

    def __init__(self, shape: tuple[int, ...], reason: str = "") -> None:
        self.shape, self.reason = shape, reason
        self.run: Convolver | None = None
        self.with_gradients = torch.is_grad_enabled()
        self.tasks: list[Task] = []
        self.verdicts: dict[str, Verdict] = {}
        self.theirs, self.postponed = frozenset[str](), False
        self._pending: list[tuple[Runner, Case | None]] = []

    def review(self) -> bool:
        """Whether the route should now be made afresh. If so, it is never used again."""
        tuned = [
            runner.if_due(REVIEW_AFTER, case.timed if case else runner.tune)
            for runner, case in self._pending
        ]
        spent = any(tuned) or self.postponed or not self._pending
        self.uses_left = 0 if spent else REVIEW_AFTER
        return spent


def route_for(
    tensors: tuple[Tensor, Tensor, Tensor | None],
    arguments: Arguments,
    settings: Settings,
    seen: Table[object, bool],
    compared: bool,
    later: list[Callable[[], None]] | None = None,
) -> Route | None:
    """None for a call that is not ours to run, as on the CPU. Unless `compared`, ours runs.

    Given `later`, a comparison is put on that list, and PyTorch runs this call.
    """
    x, w, bias = tensors
    if (call := restate(x, w, bias, arguments)) is None:
        return None
    tf32, deterministic = private.flags()
    if compared and deterministic:
        return Route(tuple(x.shape), "not measured, since determinism is asked for")
    tf32 &= call.dtype == torch.float32
    stated = call.spec, dtype_name(call.dtype), x.get_device(), tf32, deterministic, settings
    wanted = {"backward_data": x.requires_grad, "backward_filter": w.requires_grad}
    tasks = [Task("forward", *stated, BIASED[bias is not None])]
    tasks += [Task(name, *stated) for name in wanted if wanted[name] and torch.is_grad_enabled()]
    try:
        runner_for(tasks[0])
    except (ArgumentError, ArgumentTypeError):
        return None
    route, baseline = Route(tuple(x.shape)), Baseline(call.spec.channels_last)
    if later is not None and _waits(tasks[0], baseline, seen):
        later.append(lambda: _judge(route, _runners(tasks), baseline, seen))
        route.uses_left, route.postponed = 1, True
        return route
    runners = _runners(tasks)
    route.tasks = [each.task for each in runners.values()]
    if compared:
        _judge(route, runners, baseline, seen)
    else:
        route._pending = [(each, None) for each in runners.values() if get_ready(each, seen)]
    if not compared or not MARGIN.objection(route.verdicts.values()):
        _connect(route, tasks[0], runners, call, tensors, arguments)
    if private.is_capturing():  # nothing could be measured
        route.uses_left, route._pending = 1, []
    elif route._pending:
        route.uses_left = REVIEW_AFTER
    return route


def _runners(tasks: list[Task]) -> dict[str, Runner]:
    return {task.pass_: runner_for(precision.like_pytorch(task)) for task in tasks}


def _waits(task: Task, baseline: Baseline, seen: Table[object, bool]) -> bool:
    """Whether anything would be measured for it."""
    if precision.would_measure(task):
        return True
    case = Case(runner_for(precision.like_pytorch(task)), baseline)
    return case.waits(not seen.get(case.runner.task.at_any_size))


def _judge(
    route: Route, runners: dict[str, Runner], baseline: Baseline, seen: Table[object, bool]
) -> None:
    for name, runner in runners.items():
        case = Case(runner, baseline)
        route.verdicts[name] = case.verdict(is_first(case.runner.task, seen))
        if not route.verdicts[name].final and case.runner.task.algo != "instant":
            route._pending.append((case.runner, case))
    theirs = sum(each.theirs.device for each in route.verdicts.values())
    route.theirs = frozenset(
        name for name, v in route.verdicts.items() if not MARGIN.ties(v, theirs)
    )


def _connect(
    route: Route,
    task: Task,
    runners: dict[str, Runner],
    call: Restated,
    tensors: tuple[Tensor, Tensor, Tensor | None],
    arguments: Arguments,
) -> None:
    passes = autograd.Passes(task, route.theirs)
    convolve = functools.partial(autograd.eager, passes, "forward")

    def stepwise(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if private.is_transformed():
            return pytorchs(x, w, bias, arguments)
        return call.around(convolve, x, w, bias)

    route.run = stepwise
    with contextlib.suppress(*NO_MEMORY, UnsupportedError):
        # Choose now, since the backward pass may be captured.
        plans = {name: each.plan() for name, each in runners.items() if name not in route.theirs}
        if any(each.is_stopgap for each in plans.values()):
            route.uses_left = REVIEW_AFTER
        else:
            route.run = (
                fuse(runners["forward"], plans, route.theirs, *tensors, stepwise) or stepwise
            )
