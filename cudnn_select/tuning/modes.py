"""A layer's way of choosing: its mode or pin for each pass, under its policy and with its cache."""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import replace

from ..candidates import estimate, registry
from ..candidates.families import as_classic_ranks
from ..candidates.lowering import empty_batch
from ..errors import OutOfMemoryError, UnsupportedError
from ..policy import Policy
from ..problem import Pass, Problem
from ..program.epilogue import Epilogue
from ..program.executable import Executable
from . import algo as algos
from .audition import RETRY_AFTER, Audition, Ready, untried, warn_of_memory
from .cache import Cache, require_cache, shared_cache
from .choice import Choice
from .pacing import PACER
from .ranking import Effort, Ranking
from .search.bench import find_algorithms
from .timed import SEARCHING, timed
from .untimed import heuristic, instant, remembered

logger = logging.getLogger("cudnn_select")

#: An exhaustive search may take this many times `time_budget`.
EXHAUSTIVE_BUDGETS = 10
_LONGEST = 7 * 24 * 3600.0  # seconds; timeouts overflow not far beyond
_LEAST_CALL = 15e-6  # seconds, on the host


class Tuner:
    def __init__(self, algo: algos.AlgoArgument, policy: Policy, cache: Cache | None) -> None:
        require_cache(cache)
        self.algos, self.policy, self._cache = algos.by_pass(algo), policy, cache
        self._once: dict[Pass, tuple[Problem, Choice]] = {}

    def audition(
        self, pass_: Pass, problem: Problem, epilogue: Epilogue, room: int | None = None
    ) -> Audition:
        policy = algos.policy_under(self.algos[pass_], self.policy)
        policy = policy if room is None else policy.within(room)
        return Audition(problem, epilogue, policy, self._cache or shared_cache())

    def choose(self, pass_: Pass, problem: Problem, epilogue: Epilogue, calls: int = 0) -> Ready:
        """Choose for the layer's `pass_`. `calls` were served by the choice under review."""
        audition, algo = self.audition(pass_, problem, epilogue), self.algos[pass_]
        if problem.n == 0:
            executable = Executable(empty_batch(problem, epilogue), audition.context)
            return Ready(Choice("empty", 0, None, "heuristic", ()), executable)
        if not isinstance(algo, str):
            ready = audition.pinned(algo)
        elif algo.endswith("_once") and not self.policy.deterministic:
            ready = self._once_for_all(pass_, algos.THEANO[algo], audition)
        else:
            ready = _by_mode(algos.THEANO.get(algo, algo), audition, calls)
        if not calls or ready.choice.source == "timed":
            logger.info("%s: %r", problem, ready.choice)
        # What could not be timed during a capture is chosen again after it.
        return replace(ready, review_after=1) if audition.capturing else ready

    def _once_for_all(self, pass_: Pass, mode: str, audition: Audition) -> Ready:
        """Keep the pass's first choice for every shape that it is right for."""
        problem, first = self._once.get(pass_, (None, None))
        if first and problem != audition.problem:
            with contextlib.suppress(UnsupportedError, OutOfMemoryError):
                origin = "stored" if first.source == "timed" else first.source
                return audition.first_fit(untried([registry.parse(first.name)]), origin)
        ready = _by_mode(mode, audition)
        if not audition.capturing and ready.review_after is None:
            self._once.setdefault(pass_, (audition.problem, ready.choice))
        return ready

    def choose_smaller(
        self, pass_: Pass, problem: Problem, epilogue: Epilogue, workspace: int
    ) -> Ready | None:
        """Something that needs less than `workspace`, unless the policy forbids a switch."""
        algo = self.algos[pass_]
        if self.policy.deterministic or not isinstance(algo, str) or not workspace:
            return None
        # Many candidates need nearly the same, and each failed allocation is slow.
        audition = self.audition(pass_, problem, epilogue, workspace * 3 // 4)
        mode = algos.THEANO.get(algo, algo)
        try:
            if mode.startswith("classic"):
                ready = _classic_get(audition)
            else:
                ready = heuristic(audition) if mode == "heuristic" else instant(audition)
        except UnsupportedError:
            return None
        warn_of_memory(problem, "running a slower candidate that needs less")
        logger.info("%s: %r, for lack of memory", problem, ready.choice)
        return replace(ready, review_after=RETRY_AFTER)


def _by_mode(mode: str, audition: Audition, calls: int = 0) -> Ready:
    policy = audition.policy
    if mode.startswith("classic"):
        find = mode == "classic:find" and not policy.deterministic
        return remembered(audition, _classic_find if find else _classic_get)
    if mode == "heuristic" or policy.deterministic:
        return remembered(audition, heuristic)
    if mode == "adaptive":
        return _adaptive(audition, calls)
    if mode == "instant":
        return instant(audition)
    exhaustive = mode == "exhaustive"
    seconds = policy.time_budget * (EXHAUSTIVE_BUDGETS if exhaustive else 1)
    return timed(audition, Effort(min(seconds, _LONGEST), policy.workspace_limit, exhaustive))


def _classic_get(audition: Audition) -> Ready:
    candidates = as_classic_ranks(audition.problem, audition.builder)
    return audition.first_fit(untried(candidates), "heuristic")


def _classic_find(audition: Audition) -> Ready:
    if audition.problem.number.complex:  # Find knows nothing of its real form
        return _classic_get(audition)
    if not audition.capturing:
        try:
            with SEARCHING:
                trials = find_algorithms(audition.problem, audition.builder)
            ranking = Ranking(trials, Effort(0))
            return audition.from_ranking(ranking, "timed") or _classic_get(audition)
        except OutOfMemoryError:
            warn_of_memory(audition.problem, "using Get in place of Find for now")
    return replace(_classic_get(audition), review_after=RETRY_AFTER)


def _adaptive(audition: Audition, calls: int) -> Ready:
    key, policy = audition.key, audition.policy
    whole = Effort(min(policy.time_budget, _LONGEST), policy.workspace_limit)
    stored = audition.cache.get(key, replace(whole, seconds=0))
    current = stored and not registry.new_kinds(stored.known, key.strict_nan)
    if stored and current and stored.covers(whole):
        return instant(audition)
    seconds_a_call = max(_LEAST_CALL, estimate.solving(audition.problem, audition.builder))
    PACER.note_calls(key, calls * seconds_a_call)
    searched = stored.effort.seconds if stored and current else 0
    if not audition.capturing and (seconds := PACER.grant(key, policy.time_budget, searched)):
        began = time.monotonic()
        try:
            ready = timed(audition, replace(whole, seconds=round(seconds, 3)))
        finally:
            PACER.settle(seconds, time.monotonic() - began)
    else:
        ready = instant(audition)
    review_after = ready.review_after or PACER.calls_until_review(key, seconds_a_call)
    return replace(ready, review_after=review_after)
