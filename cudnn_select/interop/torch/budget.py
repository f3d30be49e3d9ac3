"""Spends a model's time for tuning on the layers that can gain most."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from numbers import Real

from ...candidates import estimate
from ...candidates.winograd.solver import is_wide
from ...errors import ArgumentError, ArgumentTypeError
from ...runtime.compiler import compile_aside, compilers
from ...tuning import progress
from ...tuning.modes import EXHAUSTIVE_BUDGETS
from ...tuning.search.bench import in_haste
from ...tuning.search.strategy import kernels_to_come
from ...tuning.search.timer import Timing
from .verdicts import CANNOT_RUN, NEAR_THE_LIMIT, OUT_OF_TIME, Case, Verdict

_BRIEFEST, _OVERHEAD, _USUAL_SEARCH = 0.02, 0.1, 0.4  # seconds
_MOST_COMPILED = 24  # passes, beside those that matter
_MATTERS = 0.025  # of a model's likely gain
_LEAST_ROOM = 0.1  # of PyTorch's time
_USUAL = 1.5  # times the limit, which our kernels for thin layers reach
_BY_A_TRANSFORM = 0.4  # of the limit
_UNLIKELY = 0.1  # the weight of a gain beyond the estimates


@dataclass(eq=False)
class _Pass:
    case: Case
    theirs: Timing | None = None
    room: float = math.inf  # the most seconds that a call can gain
    promise: float = 0  # the seconds on the GPU that all calls are likely to gain
    matters: bool = True  # so it waits for its kernels, and gets a whole search
    compiling: list[Future[bytes | str]] | None = None

    @property
    def is_ready(self) -> bool:
        return self.compiling is not None and all(each.done() for each in self.compiling)

    def start_compiling(self, pool: ThreadPoolExecutor) -> None:
        runner, texts = self.case.runner, set[str]()
        selector = runner.selector()
        if runner.task.searches:
            with contextlib.suppress(*CANNOT_RUN):
                if not selector.cache.get(
                    selector.key, selector.effort(selector.policy.time_budget)
                ):
                    texts = kernels_to_come(selector.problem, selector.builder)
        self.compiling = compile_aside(pool, texts, selector.builder.hardware.capability)

    def survey(self, calls: int) -> None:
        self.theirs = theirs = self.case.theirs()
        selector = self.case.runner.selector()
        p, builder = selector.problem, selector.builder
        limit = estimate.limit(p, builder)
        likely = min(estimate.solving(p, builder), _USUAL * limit)
        if builder.policy.takes_transforms and is_wide(p.replace(channels_last=True)):
            limit, likely = _BY_A_TRANSFORM * limit, _BY_A_TRANSFORM * likely
        room = max(0, theirs.device - limit)
        self.room = room + max(0, theirs.host - theirs.device) / 2
        self.promise = calls * (max(0, theirs.device - likely) + _UNLIKELY * room)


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
        self.is_endless = self.left == math.inf

    @contextlib.contextmanager
    def only(self, share: float) -> Iterator[None]:
        """Keeps the rest for later."""
        kept = 0 if self.is_endless else (1 - share) * self.left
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
        return self.left < _OVERHEAD

    def waits(self, case: Case, first: bool) -> bool:
        """Only an endless budget goes back over what another has settled in haste."""
        return case.waits(first, self.is_endless)

    def verdict(self, case: Case, first: bool) -> Verdict:
        if not self.waits(case, first):
            return case.verdict(False)
        return case.leave(OUT_OF_TIME) if self.is_spent else self._measure(case, self.left)

    def _measure(self, case: Case, seconds: float) -> Verdict:
        is_brief = seconds < case.runner.task.settings.time_budget and not self.is_endless
        with self.spending():
            return case.verdict(True, max(_BRIEFEST, round(seconds, 2)) if is_brief else None)

    def spend(self, stated: Iterable[tuple[int, Sequence[Case]]]) -> None:
        """Measure layers, each given with its number of calls and its unmeasured passes."""
        layers = _layers(stated)
        passes = _passes(layers) if self.is_endless else self._most_promising_first(layers)
        progress.display.expect(len(passes))
        pool = compilers()
        try:
            with self.spending():
                for place, each in enumerate(() if self.is_spent else passes):
                    if each.matters or place < _MOST_COMPILED:
                        each.start_compiling(pool)
            while passes and not self.is_spent:
                self._take_a_turn(passes)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        for each in passes:
            each.case.leave(OUT_OF_TIME, each.theirs)

    def _take_a_turn(self, passes: list[_Pass]) -> None:
        """The lesser passes fill the time in which the others' kernels compile."""
        major = [each for each in passes if each.matters]
        minor = [each for each in passes if not each.matters]
        spare = self.left - _USUAL_SEARCH * len(major)
        if ready := next((each for each in major if each.is_ready), None):
            passes.remove(ready)
            self._measure(ready.case, self.left)
        elif minor and spare > 0:
            passes.remove(chosen := next((each for each in minor if each.is_ready), minor[0]))
            with in_haste():
                self._measure(chosen.case, spare / len(minor) - _OVERHEAD)
        else:
            running = (future for each in major for future in each.compiling or ())
            with self.spending():
                wait([each for each in running if not each.done()], 0.5, FIRST_COMPLETED)

    def _most_promising_first(self, layers: list[_Layer]) -> list[_Pass]:
        """The survey costs little but PyTorch's own search, so it is not counted."""
        for layer in () if self.is_spent else layers:
            for each in layer.passes:
                with contextlib.suppress(*CANNOT_RUN):
                    each.survey(layer.calls)
            layer.spare_what_cannot_gain()
        layers.sort(key=lambda layer: -sum(each.promise for each in layer.passes))
        passes = _passes(layers)
        whole, is_ample = sum(each.promise for each in passes), len(passes) < self.left
        for each in passes:
            each.matters = is_ample or each.promise > _MATTERS * whole
        return passes


def _passes(layers: list[_Layer]) -> list[_Pass]:
    return [each for layer in layers for each in layer.passes]
