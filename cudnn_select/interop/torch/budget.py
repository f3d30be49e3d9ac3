"""Spends a model's time for tuning on the layers that can gain most."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from numbers import Real

from ...candidates import estimate
from ...candidates.winograd.solver import is_wide
from ...errors import ArgumentError, ArgumentTypeError
from ...runtime.compiler import compile_aside, compilers
from ...tuning import progress
from ...tuning.modes import EXHAUSTIVE_BUDGETS
from ...tuning.search.strategy import kernels_to_come
from ...tuning.search.timer import Timing
from .verdicts import CANNOT_RUN, NEAR_THE_LIMIT, OUT_OF_TIME, Case, Verdict

_SHORTEST_SEARCH = 0.1  # seconds
_COMPILED_AHEAD = 8  # passes
_LEAST_ROOM = 0.1  # of PyTorch's time
_USUAL = 1.5  # times the limit, which our kernels for thin layers reach
_BY_A_TRANSFORM = 0.4  # of the limit
_UNLIKELY = 0.1  # the weight of a gain beyond the estimates


@dataclass(eq=False)
class _Pass:
    case: Case
    theirs: Timing | None = None
    room: float = math.inf  # the most seconds that a call can gain
    promise: float = 0  # the seconds that all calls are likely to gain

    def survey(self, calls: int) -> None:
        self.theirs = theirs = self.case.theirs()
        selector = self.case.runner.selector()
        p, builder = selector.problem, selector.builder
        limit = estimate.limit(p, builder)
        likely = min(estimate.solving(p, builder), _USUAL * limit)
        if builder.policy.takes_transforms and is_wide(p.replace(channels_last=True)):
            limit, likely = _BY_A_TRANSFORM * limit, _BY_A_TRANSFORM * likely
        of_the_host = max(0, theirs.host - theirs.device) / 2
        self.room = max(0, theirs.device - limit) + of_the_host
        gain = max(0, theirs.device - likely) + of_the_host
        self.promise = calls * (gain + _UNLIKELY * self.room)


@dataclass(eq=False)
class _Layer:
    calls: int = 0
    passes: list[_Pass] = field(default_factory=list)

    def spare_what_cannot_gain(self) -> None:
        """The forward pass goes with the others, since only then are they one autograd node."""
        tight = [
            each
            for each in self.passes
            if each.theirs and each.room < _LEAST_ROOM * each.theirs.device
        ]
        if len(tight) < len(self.passes):
            tight = [each for each in tight if each.case.runner.task.pass_ != "forward"]
        for each in tight:
            each.case.leave(NEAR_THE_LIMIT, each.theirs)
            self.passes.remove(each)


def _layers(stated: Iterable[tuple[int, Sequence[Case]]]) -> list[_Layer]:
    """Equal ones are one."""
    found: dict[object, _Layer] = {}
    for calls, cases in stated:
        layer = _Layer(0, [_Pass(each) for each in cases])
        found.setdefault(tuple(each.identity for each in cases), layer).calls += calls
    return list(found.values())


class Budget:
    """Its seconds are by the wall clock, compiling included. With None it has no end."""

    def __init__(self, seconds: float | None, algo: str = "") -> None:
        if seconds is not None:
            stated: object = seconds
            if isinstance(stated, bool) or not isinstance(stated, Real):
                raise ArgumentTypeError(
                    f"model_budget must be a number of seconds or None, not {seconds!r}"
                )
            if not seconds >= 0:
                raise ArgumentError(f"model_budget must not be negative or NaN, not {seconds}")
        self.left = math.inf if seconds is None else float(seconds)
        self.left *= EXHAUSTIVE_BUDGETS if "exhaustive" in algo else 1

    @contextlib.contextmanager
    def only(self, share: float) -> Iterator[None]:
        """Keeps the rest for later."""
        kept = (1 - share) * self.left if self.left < math.inf else 0
        self.left -= kept
        try:
            yield
        finally:
            self.left += kept

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.left -= time.monotonic() - began

    @property
    def is_spent(self) -> bool:
        return self.left < _SHORTEST_SEARCH

    def verdict(self, case: Case, first: bool, share: float = 1) -> Verdict:
        """A search for it takes that `share` of what is left."""
        if not case.waits(first):
            return case.verdict(first)
        if self.is_spent:
            return case.leave(OUT_OF_TIME)
        task, seconds = case.runner.task, max(_SHORTEST_SEARCH, round(share * self.left, 2))
        is_short = seconds < task.settings.time_budget and task.algo != "exhaustive"
        with self.spending():
            return case.verdict(first, seconds if is_short else None)

    def spend(self, stated: Iterable[tuple[int, Sequence[Case]]]) -> None:
        """Measure layers, each given with its number of calls and its unmeasured passes."""
        layers = _layers(stated)
        passes = self._most_promising_first(layers) if self.left < math.inf else _passes(layers)
        progress.display.expect(len(passes))
        pool = compilers()
        try:
            started = (compile_aside(pool, *_kernels(each.case)) for each in passes)
            compiling: list[list[Future[bytes | str]]] = []
            for place, each in enumerate(passes):
                if self.is_spent:
                    each.case.leave(OUT_OF_TIME, each.theirs)
                    continue
                with self.spending():
                    compiling += itertools.islice(started, 1 if place else _COMPILED_AHEAD)
                    wait(compiling[place], min(self.left, 600))
                promised = sum(other.promise for other in passes[place:])
                self.verdict(each.case, True, each.promise / promised if each.promise else 1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _most_promising_first(self, layers: list[_Layer]) -> list[_Pass]:
        for layer in layers:
            for each in () if self.is_spent else layer.passes:
                with self.spending(), contextlib.suppress(*CANNOT_RUN):
                    each.survey(layer.calls)
            layer.spare_what_cannot_gain()
        layers.sort(key=lambda layer: -sum(each.promise for each in layer.passes))
        return _passes(layers)


def _passes(layers: list[_Layer]) -> list[_Pass]:
    return [each for layer in layers for each in layer.passes]


def _kernels(case: Case) -> tuple[set[str], int]:
    """Those of its search, and the GPU's capability."""
    selector, texts = case.runner.selector(), set[str]()
    if case.runner.task.searches and not selector.cache.get(selector.key, selector.effort(0)):
        with contextlib.suppress(*CANNOT_RUN):
            texts = kernels_to_come(selector.problem, selector.builder)
    return texts, selector.builder.hardware.capability
