"""How one kind of eager call is run, and the evidence for that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch

from ....errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ....table import Table
from ....tuning.plan import Countdown
from .. import autograd, payback, precision, private
from ..budget import Budget
from ..calls import Arguments, Convolver, Restated, pytorchs, restate
from ..comparison import Baseline
from ..runner import NO_MEMORY, REVIEW_AFTER, Runner, is_set_up, runner_for
from ..task import BIASED, Pace, Settings, Task, Tensor, dtype_name
from ..verdicts import Case, Margin, Verdict
from .fused import fuse

MARGIN = Margin(0.07, 3e-6, tie=0.02, cheap_host=0.7)

#: Kinds of task that the six functions have met.
FUNCTIONS_SEEN: Table[object, bool] = Table(4096)

_CROWDING = 2**25  # bytes
_NOT_REPAID = "this size has not yet come often enough to repay setting it up"

#: Of each pass at any size: its latest in each octave of elements.
_paces: Table[Task, dict[int, Pace]] = Table(4096)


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
        self.waits_to_repay = False
        self._pending: list[tuple[Runner, Case | None]] = []

    def waiting(self, calls: int) -> Route:
        self.reason, self.waits_to_repay = _NOT_REPAID, True
        return self.lasting(calls)

    def review(self) -> bool:
        """Whether the route should now be made afresh. If so, it is never used again."""
        tuned = [
            runner.if_due(REVIEW_AFTER, case.timed if case else runner.tune)
            for runner, case in self._pending
        ]
        spent = any(tuned) or self.postponed or not self._pending
        self.uses_left = 0 if spent else REVIEW_AFTER
        return spent


class Unmeasured(NamedTuple):
    """A route that PyTorch runs until the model's call has returned."""

    route: Route
    seen: Table[object, bool]
    budget: Budget


class Terms(NamedTuple):
    """For a call that is ours only if we win. Measuring may be put on the list for `later`."""

    budget: Budget
    later: list[Unmeasured] | None
    is_new: bool  # else it has had a route before


def route_for(
    tensors: tuple[Tensor, Tensor, Tensor | None],
    arguments: Arguments,
    settings: Settings,
    seen: Table[object, bool],
    terms: Terms | None = None,
) -> Route | None:
    """None for a call that is not ours to run, as on the CPU. Without `terms`, ours runs."""
    x, w, bias = tensors
    if (call := restate(x, w, bias, arguments)) is None:
        return None
    tf32, deterministic = private.flags()
    if terms and deterministic:
        return Route(tuple(x.shape), f"not measured, since {private.DETERMINISM}")
    tf32 &= call.dtype == torch.float32
    stated = call.spec, dtype_name(call.dtype), x.get_device(), tf32, deterministic, settings
    wanted = {"backward_data": x.requires_grad, "backward_filter": w.requires_grad}
    tasks = [Task("forward", *stated, BIASED[bias is not None])]
    tasks += [Task(name, *stated) for name in wanted if wanted[name] and torch.is_grad_enabled()]
    route = Route(tuple(x.shape))
    if terms and terms.is_new and (calls := _calls_to_repay(tasks, seen)):
        return route.waiting(calls)
    try:
        runner_for(tasks[0])
    except (ArgumentError, ArgumentTypeError):
        return None
    route.tasks = tasks
    if terms and any(_waits(task, seen, terms.budget) for task in tasks):
        unmeasured = Unmeasured(route, seen, terms.budget)
        if terms.later is not None and _is_better_later(tasks[0], x):
            terms.later.append(unmeasured)
            route.postponed = True
            return route
        _spend([unmeasured])
    runners = _runners(tasks)
    if terms:
        _judge(route, seen, terms.budget)
    else:
        route._pending = [(each, None) for each in runners.values() if get_ready(each, seen)]
    if not terms or not MARGIN.objection(route.verdicts.values()):
        _connect(route, tasks[0], runners, call, tensors, arguments)
    if private.is_capturing():  # nothing could be measured
        route.uses_left, route._pending = 1, []
    elif route._pending:
        route.uses_left = REVIEW_AFTER
    return route


def _calls_to_repay(tasks: list[Task], seen: Table[object, bool]) -> int:
    """It must be quick, since sizes that never come back pay for it."""
    if not payback.may_wait(tasks[0]) or private.is_capturing() or is_set_up(tasks[0]):
        return 0
    paces, octave = [], prod(tasks[0].spec.x_shape).bit_length()
    for task in tasks:
        if not (known := seen.get(kind := task.at_any_size) and _paces.get(kind)):
            return 0
        paces.append((known[min(known, key=lambda each: abs(each - octave))], task))
    return payback.calls_to_repay(paces)


def _is_better_later(task: Task, x: Tensor) -> bool:
    """Searches go in the order of their promise, which needs all layers to be known.

    And a comparison's copy of a large input would raise the peak of a call without gradients.
    """
    is_large = x.nbytes > _CROWDING and not torch.is_grad_enabled()
    return task.searches or (is_large and 4 * x.nbytes > torch.cuda.memory_allocated())


def _runners(tasks: list[Task]) -> dict[str, Runner]:
    return {task.pass_: runner_for(precision.like_pytorch(task)) for task in tasks}


def _case(task: Task) -> Case:
    return Case(runner_for(precision.like_pytorch(task)), Baseline(task.spec.channels_last))


def _waits(task: Task, seen: Table[object, bool], budget: Budget) -> bool:
    """Whether anything would be measured for it."""
    first = not seen.get(task.at_any_size)
    return precision.would_measure(task) or budget.waits(_case(task), first)


def _spend(unmeasured: list[Unmeasured]) -> None:
    """A postponed route has counted its calls down from -1."""
    for budget in dict.fromkeys(each.budget for each in unmeasured):
        with budget.spending():
            layers = [
                (max(1, -1 - route.uses_left), list(_cases_due(route, seen, budget)))
                for route, seen, its in unmeasured
                if its is budget
            ]
        budget.spend(layers)


def _cases_due(route: Route, seen: Table[object, bool], budget: Budget) -> Iterator[Case]:
    for task in route.tasks:
        if budget.waits(case := _case(task), not seen.get(task.at_any_size)):
            yield case


def measure(unmeasured: list[Unmeasured], completed: bool) -> None:
    """Each route is made afresh at its next call, whatever happens here."""
    try:
        if completed:
            _spend(unmeasured)
            for each in unmeasured:
                _judge(*each)
    finally:
        for each in unmeasured:
            each.route.uses_left = 0


def _judge(route: Route, seen: Table[object, bool], budget: Budget) -> None:
    for task in route.tasks:
        case = _case(task)
        verdict = route.verdicts[task.pass_] = budget.verdict(case, is_first(task, seen))
        kind, pace = task.at_any_size, verdict.pace(prod(task.spec.x_shape))
        _paces.put(kind, (_paces.get(kind) or {}) | {pace.elements.bit_length(): pace})
        is_open = verdict.origin in ("borrowed", "estimated", "disturbed", "failed")
        if is_open and task.algo != "instant":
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
