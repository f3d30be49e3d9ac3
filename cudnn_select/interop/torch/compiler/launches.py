"""What compiled code calls: a task whose sizes and flags are known only when it runs."""

from __future__ import annotations

import contextlib
import functools
import operator

import torch

from ....errors import UnsupportedError
from ....fusion import Bias
from ....problem import ALIGNMENT, OPERANDS, as_pass
from ....table import Table
from ....tuning.plan import Countdown, Plan
from .. import payback, private
from ..runner import (
    NO_MEMORY,
    REVIEW_AFTER,
    Runner,
    dense,
    is_set_up,
    launch,
    pytorchs_result,
    runner_for,
)
from ..task import Pace, Task, Tensor


class _Launch(Countdown):
    def __init__(self, task: Task, ours: bool) -> None:
        self.task, self.ours, self.device = task, ours, task.device
        self.biased, self.waits_to_repay = Bias in task.fusion, False
        self.plan: Plan | None = None

    @functools.cached_property
    def runner(self) -> Runner:
        return runner_for(self.task)

    def connect(self, is_dense: bool) -> None:
        """Choose. Only what is dense, and has no stopgap, takes the short path."""
        self.plan, self.uses_left, self.waits_to_repay = None, REVIEW_AFTER, False
        with contextlib.suppress(*NO_MEMORY, UnsupportedError):
            if self.ours and not (plan := self.runner.plan()).is_stopgap:
                self.plan = plan if is_dense else None
                self.uses_left = REVIEW_AFTER if self.runner.is_untuned else -1


_known: Table[object, _Launch] = Table(1024)
_parsed = functools.lru_cache(1024)(Task.parse)


def _calls_to_repay(pace: Pace, task: Task) -> int:
    """Only a graph for changing sizes has a pace."""
    if not (pace.elements and payback.may_wait(task)) or private.is_capturing() or is_set_up(task):
        return 0
    return payback.calls_to_repay([(pace, task)])


def _find(key: object, text: str, tensors: tuple[Tensor, ...], out: Tensor) -> _Launch:
    if found := _known.get(key):
        if found.plan and not found.runner.if_due(REVIEW_AFTER, found.runner.tune):
            found.uses_left = REVIEW_AFTER
            return found
    else:
        stated, (tf32, deterministic) = _parsed(text), private.flags()
        shapes = (tuple(each.shape) for each in (*tensors[:2], out))
        shape = dict(zip(OPERANDS[as_pass(stated.pass_)], shapes, strict=True))
        task = stated.with_spec(x_shape=shape["x"], w_shape=shape["w"])
        task = task._replace(tf32=tf32 and task.tf32, pace=Pace())
        found = _known.put(key, _Launch(task, not deterministic))
        if calls := _calls_to_repay(stated.pace, task):
            found.uses_left, found.waits_to_repay = calls, True
            return found
    last, own = found.runner.task.spec.channels_last, 2 + found.biased
    copies = [dense(each, last and each.dim() > 1) for each in tensors[1:own]]
    copies += found.runner.dense_operands(tensors[own:])
    are_dense = all(map(operator.is_, copies, tensors[1:]))
    found.connect(are_dense and found.runner.readable(tensors[0]) is tensors[0])
    return found


def run(a: Tensor, b: Tensor, *rest: Tensor | str, out: Tensor) -> None:
    """`rest` is any bias, the fusion's other operands, and the task's text."""
    text: str = rest[-1]  # type: ignore[assignment]
    more: tuple[Tensor, ...] = rest[:-1]  # type: ignore[assignment]
    key = text, a.shape, a.stride(), b.shape, b.stride(), out.shape, private.flags()
    found = _known.get(key)
    if found is None or not found.uses_left or (found.waits_to_repay and private.is_capturing()):
        found = _find(key, text, (a, b, *more), out)
    found.uses_left -= 1
    bias, more = (more[0], more[1:]) if found.biased else (None, more)
    a_at, b_at = a.data_ptr(), b.data_ptr()  # 0 for a zero tensor of autograd's
    at = a_at | b_at | out.data_ptr()
    for each in more:
        at |= each.data_ptr()
    # A dispatch mode is no reason to stand back: PyTorch wraps each graph's first run in one.
    if found.plan and a_at and b_at and not at % ALIGNMENT and private.cudnn_is_on():
        try:
            return launch(found.plan, found.device, a, b, out, bias, more)
        except NO_MEMORY:
            pass
    with torch.no_grad():
        if found.ours and not found.waits_to_repay:
            out.copy_(found.runner.run(a, b, bias, *more))
        else:
            out.copy_(pytorchs_result(found.task, a, b, bias, more))
