"""How one kind of eager call is run, and the evidence for that."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...bounded import Bounded
from ...errors import ArgumentError, ArgumentTypeError, UnsupportedError
from . import autograd, precision, private
from .calls import Arguments, Convolver, Form, form_of, pytorchs
from .contest import Rival
from .fused import fuse
from .runner import NO_MEMORY, Runner, runner_for
from .task import Settings, Task, Tensor, dtype_name
from .verdicts import Case, Verdict, total

#: Calls between two looks at whether a borrowed result has recurred enough to be tuned.
REVIEW_AFTER = 64

_LEAST_GAIN = 0.07  # of a layer's time on the GPU
_LEAST_SAVING = 3e-6  # seconds for each pass
_TIE = 0.02  # of a layer's time; a pass that loses less is not worth a call of PyTorch's
_CHEAP = 0.7  # of PyTorch's time on the host

_room = threading.Lock()
#: Kinds of task that the six functions have met.
FUNCTIONS_SEEN: Bounded[object, bool] = Bounded(4096)


def keep(known: dict[Any, Any], key: object, value: Any, most: int) -> Any:
    """Add to a plain dict, which is the quickest to read, and drop its oldest item if need be."""
    with _room:
        if key not in known and len(known) >= most:
            del known[next(iter(known))]
        known[key] = value
    return value


def is_first(task: Task, seen: Bounded[object, bool]) -> bool:
    """Whether no other size of this task has been met."""
    if seen.get(task.at_any_size) or private.is_capturing():
        return False
    return seen.put(task.at_any_size, True)


def is_untuned(runner: Runner) -> bool:
    return runner.task.searches and runner.prepared().choice.source in ("borrowed", "estimated")


def get_ready(runner: Runner, seen: Bounded[object, bool]) -> bool:
    """Choose for a task that is ours whatever PyTorch's time; say if it is yet to be tuned."""
    with contextlib.suppress(*NO_MEMORY, UnsupportedError):
        if is_first(runner.task, seen) and runner.task.algo != "adaptive":
            runner.tune()
        return is_untuned(runner)
    return False


def is_worthwhile(verdicts: Iterable[Verdict]) -> bool:
    """Whether ours saves time on the GPU, or on the host where PyTorch's call is bound by that."""
    verdicts = list(verdicts)
    theirs, ours = total(each.theirs for each in verdicts), total(each.ours for each in verdicts)
    saving = sum(max(0, each.saving) for each in verdicts)
    if saving > max(_LEAST_GAIN * theirs.device, _LEAST_SAVING * len(verdicts)):
        return True
    keeps_up = all(
        each.origin != "failed" and -each.saving <= _TIE * theirs.device for each in verdicts
    )
    return keeps_up and theirs.device < theirs.host and ours.host < _CHEAP * theirs.host


class Route:
    """`run` is None if the call is left to PyTorch. Call `review` when `uses_left` comes to 0."""

    def __init__(self, shape: tuple[int, ...], reason: str = "") -> None:
        self.shape, self.reason, self.uses_left = shape, reason, -1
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
    seen: Bounded[object, bool],
    contested: bool,
    later: list[Callable[[], None]] | None = None,
) -> Route | None:
    """None for a call that is not ours to run, as on the CPU. Unless `contested`, ours runs.

    Given `later`, a contest is put on that list, and PyTorch runs this call.
    """
    x, w, bias = tensors
    if (form := form_of(x, w, bias, arguments)) is None:
        return None
    tf32, deterministic = private.flags()
    if contested and deterministic:
        return Route(tuple(x.shape), "not measured, since determinism is asked for")
    tf32 &= form.dtype == torch.float32
    stated = form.spec, dtype_name(form.dtype), x.get_device(), tf32, deterministic, settings
    wanted = {"backward_data": x.requires_grad, "backward_filter": w.requires_grad}
    tasks = [Task("forward", *stated, bias is not None)]
    tasks += [Task(name, *stated) for name in wanted if wanted[name] and torch.is_grad_enabled()]
    try:
        runner_for(tasks[0])
    except (ArgumentError, ArgumentTypeError):
        return None
    route, rival = Route(tuple(x.shape)), Rival(form.spec.channels_last)
    if later is not None and _waits(tasks[0], rival, seen):
        later.append(lambda: _judge(route, _runners(tasks), rival, seen))
        route.uses_left, route.postponed = 1, True
        return route
    runners = _runners(tasks)
    route.tasks = [each.task for each in runners.values()]
    if contested:
        _judge(route, runners, rival, seen)
    else:
        route._pending = [(each, None) for each in runners.values() if get_ready(each, seen)]
    if not contested or is_worthwhile(route.verdicts.values()):
        _connect(route, tasks[0], runners, form, tensors, arguments)
    if private.is_capturing():  # nothing could be measured
        route.uses_left, route._pending = 1, []
    elif route._pending:
        route.uses_left = REVIEW_AFTER
    return route


def _runners(tasks: list[Task]) -> dict[str, Runner]:
    return {task.pass_: runner_for(precision.like_pytorch(task)) for task in tasks}


def _waits(task: Task, rival: Rival, seen: Bounded[object, bool]) -> bool:
    """Whether anything would be measured for it."""
    if precision.would_measure(task):
        return True
    case = Case(runner_for(precision.like_pytorch(task)), rival)
    return case.waits(not seen.get(case.runner.task.at_any_size))


def _judge(
    route: Route, runners: dict[str, Runner], rival: Rival, seen: Bounded[object, bool]
) -> None:
    for name, runner in runners.items():
        case = Case(runner, rival)
        route.verdicts[name] = case.verdict(is_first(case.runner.task, seen))
        if not route.verdicts[name].final and case.runner.task.algo != "instant":
            route._pending.append((case.runner, case))
    tie = _TIE * sum(each.theirs.device for each in route.verdicts.values())
    lost = (name for name, v in route.verdicts.items() if v.origin == "failed" or -v.saving > tie)
    route.theirs = frozenset(lost)


def _connect(
    route: Route,
    task: Task,
    runners: dict[str, Runner],
    form: Form,
    tensors: tuple[Tensor, Tensor, Tensor | None],
    arguments: Arguments,
) -> None:
    passes = autograd.Passes(task, route.theirs)
    convolve = functools.partial(autograd.eager, passes, "forward")

    def stepwise(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if private.is_transformed():
            return pytorchs(x, w, bias, arguments)
        return form.around(convolve, x, w, bias)

    route.run = stepwise
    with contextlib.suppress(*NO_MEMORY, UnsupportedError):
        # Choose now, since the backward pass may be captured.
        ready = {
            name: each.prepared() for name, each in runners.items() if name not in route.theirs
        }
        if not all(each.settled for each in ready.values()):
            route.uses_left = REVIEW_AFTER
        else:
            route.run = (
                fuse(runners["forward"], ready, route.theirs, *tensors, stepwise) or stepwise
            )
