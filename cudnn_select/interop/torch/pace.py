"""Finds out from a model's own steps whether the host sets their pace, so that we cannot help.

A step lasts from one call of the model's first convolution to the next. Nothing here waits for
the GPU.
"""

from __future__ import annotations

import statistics
import threading
import time
from typing import Any, NamedTuple

import torch

from . import private
from .routes import keep

_STEPS = 2  # in one sample, since a checkpointed layer is called twice in a step
# The samples before the two sides take turns: w with us, r at rest. They are not compared, since
# PyTorch chooses its engines at the first rest, and our replays then need a few steps to settle.
_OPENING = "wwwwrww"
_MOST_PAIRS = 9
_LAGS = 1.1  # the GPU's time over the host's, from which the GPU plainly sets the pace
_CLEAR = 1.15  # a ratio that needs no more samples
_LEAST_GAIN = 1.01
_ASK_AGAIN = 2000  # steps of rest
_MOST_KINDS = 256


def mark() -> Any:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


clock = time.perf_counter


class _Step(NamedTuple):
    role: str
    host: float
    start: Any
    end: Any


class Question:
    """Whether steps of one kind are faster with us. While the GPU lags, they are."""

    def __init__(self) -> None:
        self._ask()

    def _ask(self) -> None:
        self.rests: bool | None = None
        self._noted, self._rested = 0, 0
        self._waiting: list[_Step] = []
        self._steps: dict[str, list[tuple[float, float]]] = {role: [] for role in "wrWR"}

    def next_role(self) -> str:
        """Of the step that begins, or nothing once there is an answer."""
        self._rested += bool(self.rests)
        if self._rested > _ASK_AGAIN:
            self._ask()
        while self.rests is None and self._waiting and self._waiting[0].end.query():
            step = self._waiting.pop(0)
            self._steps[step.role].append((step.start.elapsed_time(step.end) / 1e3, step.host))
            self._answer(step.role)
        sample = self._noted // _STEPS
        if self.rests is None and len(self._waiting) > _STEPS and sample <= _OPENING.index("r"):
            self.rests = False  # the GPU is whole steps behind
        if self.rests is not None:
            return ""
        return _OPENING[sample] if sample < len(_OPENING) else "WR"[(sample - len(_OPENING)) % 2]

    def note(self, step: _Step) -> None:
        if self.rests is None:
            self._waiting.append(step)
            self._noted += 1

    def samples(self, role: str) -> list[tuple[float, ...]]:
        """The time on the GPU's clock and on the host's."""
        steps = self._steps[role]
        starts = range(0, len(steps) - _STEPS + 1, _STEPS)
        return [tuple(map(sum, zip(*steps[i : i + _STEPS], strict=True))) for i in starts]

    def _answer(self, role: str) -> None:
        if role == "w":
            lags = [device > _LAGS * host for device, host in self.samples(role)[-2:]]
            self.rests = False if lags == [True, True] else None
        ours, theirs = (list(map(max, self.samples(each))) for each in "WR")
        if len(theirs) >= _MOST_PAIRS or (len(theirs) > 2 and min(theirs) > _CLEAR * max(ours)):
            self.rests = statistics.median(theirs) < _LEAST_GAIN * statistics.median(ours)


class Pace:
    """While `resting`, only the `leader` does anything but call PyTorch."""

    def __init__(self) -> None:
        self.leader: object = None
        self.resting = False
        #: What `trial` has settled, by whether gradients are on.
        self.settled: dict[bool, bool] = {}
        self.forced: bool | None = None
        self._tried: set[bool] = set()
        self._questions: dict[object, Question] = {}
        self._open: tuple[Question, str, float, Any] | None = None
        self._lock = threading.Lock()

    def disturb(self) -> None:
        """This step does work that others will not."""
        self._open = None

    def conclude(self, rests: bool | None) -> None:
        """End a trial, which settles the kinds of step that it ran unless `rests` is None."""
        if rests is not None:
            self.settled |= dict.fromkeys(self._tried, rests)
        self.forced, self.resting, self._tried = None, bool(rests and self._tried), set()

    def begin_step(self, x: object) -> None:
        """The leader calls this with its input."""
        shape = x.shape if type(x) is torch.Tensor and not x.is_nested else None
        training = torch.is_grad_enabled()
        if private.is_capturing():  # a graph's replay costs the host nothing
            self.resting, self._open = bool(self.forced), None
        elif self.forced is not None:
            self.resting, self._open = self.forced, None
            self._tried.add(training)
        elif training in self.settled:
            self.resting = self.settled[training]
        elif not private.is_transformed() and self._lock.acquire(blocking=False):
            try:
                self._time((shape, private.current_device(), training))
            finally:
                self._lock.release()

    def _time(self, kind: tuple[Any, ...]) -> None:
        question = self._questions.get(kind) or keep(self._questions, kind, Question(), _MOST_KINDS)
        (ended, self._open), event, now = (self._open, None), None, clock()
        if ended and ended[3].device == (event := mark()).device:
            ended[0].note(_Step(ended[1], now - ended[2], ended[3], event))
        if role := question.next_role():
            self._open = question, role, now, event or mark()
        self.resting = role.lower() == "r" if role else bool(question.rests)
