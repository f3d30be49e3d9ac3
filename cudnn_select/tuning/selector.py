"""A layer's way of choosing: its mode or pin for each pass, under its policy and with its cache."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from ..candidates import estimate, registry
from ..candidates.base import Builder
from ..candidates.bias import EmptyBatch
from ..errors import CudnnError, OutOfMemoryError, UnsupportedError, warn_once
from ..policy import Policy
from ..problem import Pass, Problem
from ..runtime import memory
from ..runtime.capture import is_capturing
from ..runtime.context import current_context
from . import algo as algos
from .cache import Cache, shared_cache
from .choice import Choice
from .pacing import PACER
from .progress import searching
from .ranking import Effort
from .selection import SEARCHING, Chooser, Selection

logger = logging.getLogger("cudnn_select")

#: An exhaustive search may take this many times `time_budget`.
EXHAUSTIVE_BUDGETS = 10
#: Calls that a makeshift serves before we see whether memory has come free.
RETRY_AFTER = 1000
_LEAST_CALL = 15e-6  # seconds, on the host


class Selector:
    def __init__(self, algo: algos.AlgoArgument, policy: Policy, cache: Cache | None) -> None:
        self.algos, self.policy, self._cache = algos.by_pass(algo), policy, cache
        self._once: dict[Pass, tuple[Problem, Choice]] = {}

    def chooser(self, problem: Problem, alpha: float, beta: float, policy: Policy) -> Chooser:
        context, cache = current_context(), self._cache or shared_cache()
        builder = Builder(context.handle, context.hardware, policy, cache.plans)
        return Chooser(problem, builder, cache, alpha, beta, not is_capturing(context.stream))

    def select(
        self, pass_: Pass, problem: Problem, alpha: float, beta: float, calls: int = 0
    ) -> Selection:
        """Choose for the layer's `pass_`. `calls` were served by the selection under review."""
        chooser, algo = self.chooser(problem, alpha, beta, self.policy), self.algos[pass_]
        if problem.n == 0:
            launch = chooser.prepare(EmptyBatch())
            return Selection(Choice(EmptyBatch.name, 0, None, "heuristic", ()), launch)
        if not isinstance(algo, str):
            selection = chooser.pinned(algo)
        elif algo.endswith("_once") and not self.policy.deterministic:
            selection = self._select_once(pass_, algos.THEANO[algo], chooser)
        else:
            selection = self._select(algos.THEANO.get(algo, algo), chooser, calls)
        if not calls or selection.choice.source == "timed":
            logger.info("%s: %r", problem, selection.choice)
        # What could not be timed or checked during a capture is chosen again after it.
        return selection if chooser.may_run else replace(selection, review_after=1)

    def _select(self, mode: str, chooser: Chooser, calls: int = 0) -> Selection:
        policy = self.policy
        if mode.startswith("classic"):
            if mode == "classic:get" or policy.deterministic:
                return _remembered("classic:get", chooser, chooser.classic_get)
            return _remembered(mode, chooser, lambda: _classic_find(chooser))
        if mode == "heuristic" or policy.deterministic:
            return _remembered("heuristic", chooser, chooser.heuristic)
        if mode == "adaptive":
            return _adaptive(chooser, calls)
        exhaustive = mode == "exhaustive"
        seconds = policy.time_budget * (EXHAUSTIVE_BUDGETS if exhaustive else 1)
        return _timed(chooser, Effort(seconds, policy.workspace_limit, exhaustive))

    def _select_once(self, pass_: Pass, mode: str, chooser: Chooser) -> Selection:
        """Keep the pass's first choice for every shape that it is right for."""
        problem, first = self._once.get(pass_, (None, None))
        if first and problem != chooser.problem:
            with contextlib.suppress(UnsupportedError, OutOfMemoryError):
                source = "stored" if first.source == "timed" else first.source
                return chooser.first_that_runs([registry.parse(first.name)], source, checked=True)
        selection = self._select(mode, chooser)
        if chooser.may_run and selection.review_after is None:
            self._once.setdefault(pass_, (chooser.problem, selection.choice))
        return selection

    def select_smaller(
        self, pass_: Pass, problem: Problem, alpha: float, beta: float, workspace: int
    ) -> Selection | None:
        """Something that needs less than `workspace`, unless the policy forbids a switch."""
        algo = self.algos[pass_]
        if self.policy.deterministic or not isinstance(algo, str) or not workspace:
            return None
        # Many candidates need nearly the same, and each failed allocation is slow.
        chooser = self.chooser(problem, alpha, beta, self.policy.within(workspace * 3 // 4))
        try:
            if algo.startswith("classic"):
                selection = chooser.classic_get()
            else:
                asked = Effort(0, self.policy.workspace_limit)
                stored = (
                    None if algos.THEANO.get(algo, algo) == "heuristic" else _stored(chooser, asked)
                )
                selection = stored or chooser.heuristic()
        except UnsupportedError:
            return None
        _warn_of_memory(problem, "running a slower candidate that needs less")
        logger.info("%s: %r, for lack of memory", problem, selection.choice)
        return replace(selection, review_after=RETRY_AFTER)


def _warn_of_memory(problem: Problem, remedy: str) -> None:
    warn_once("memory", f"the GPU is short of memory for the {problem}; {remedy}")


def _remembered(mode: str, chooser: Chooser, choose: Callable[[], Selection]) -> Selection:
    """Share the answer of a mode that does not search with other layers and threads."""
    key = mode, chooser.problem, chooser.builder.policy, chooser.builder.hardware
    if choice := chooser.cache.answers.get(key):
        with contextlib.suppress(UnsupportedError, CudnnError):
            return Selection(choice, chooser.prepare(registry.parse(choice.name)))
    selection = choose()
    if chooser.may_run and selection.review_after is None:
        chooser.cache.answers.put(key, selection.choice)
    return selection


def _classic_find(chooser: Chooser) -> Selection:
    if chooser.may_run:
        try:
            return chooser.classic_find()
        except OutOfMemoryError:
            _warn_of_memory(chooser.problem, "using Get in place of Find for now")
    return replace(chooser.classic_get(), review_after=RETRY_AFTER)


def _stored(chooser: Chooser, effort: Effort) -> Selection | None:
    ranking = chooser.cache.get(chooser.key, effort)
    if ranking is None:
        return None
    if selection := chooser.from_ranking(ranking, "stored"):
        return selection
    # A limit below all that was timed leaves only what could not win.
    fitting = (t for t in ranking.trials if chooser.builder.policy.fits(t.workspace or 0))
    return None if any(not trial.dropped for trial in fitting) else chooser.heuristic()


def _timed(chooser: Chooser, effort: Effort) -> Selection:
    if selection := _stored(chooser, effort):
        return selection
    if not chooser.may_run:
        return _stored(chooser, replace(effort, seconds=0, exhaustive=False)) or chooser.heuristic()
    with SEARCHING:
        if selection := _stored(chooser, effort):  # another thread may have been first
            return selection
        try:
            with searching(chooser.problem, effort):
                ranking, had_memory = chooser.search(effort)
            selection = chooser.from_ranking(ranking, "timed")
        except OutOfMemoryError:
            had_memory = False
        if not had_memory:
            memory.release_spare()
            _warn_of_memory(chooser.problem, "it is not fully tuned, and is not stored")
            return replace(selection or chooser.heuristic(), review_after=RETRY_AFTER)
        if selection is None:
            return chooser.heuristic(checked=True)
        chooser.cache.put(chooser.key, ranking)
        return selection


def _adaptive(chooser: Chooser, calls: int) -> Selection:
    key, policy = chooser.key, chooser.builder.policy
    any_search = Effort(0, policy.workspace_limit)
    stored = chooser.cache.get(key, any_search)
    if stored and stored.effort.covers(replace(any_search, seconds=policy.time_budget)):
        return _stored(chooser, any_search) or chooser.heuristic()
    seconds_a_call = max(_LEAST_CALL, estimate.solving(chooser.problem, chooser.builder))
    PACER.note_calls(key, calls * seconds_a_call)
    searched = stored.effort.seconds if stored else 0
    if chooser.may_run and (seconds := PACER.grant(key, policy.time_budget, searched)):
        began = time.monotonic()
        try:
            selection = _timed(chooser, replace(any_search, seconds=round(seconds, 3)))
        finally:
            PACER.settle(seconds, time.monotonic() - began)
    else:
        found = _stored(chooser, any_search) if stored else None
        selection = found or _remembered("heuristic", chooser, chooser.heuristic)
    review_after = selection.review_after or PACER.calls_until_review(key, seconds_a_call)
    return replace(selection, review_after=review_after)
