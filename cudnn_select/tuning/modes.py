"""A layer's way of choosing: its mode or pin for each pass, under its policy and with its cache."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import replace

from ..candidates import registry
from ..candidates.cudnn.ranking import as_classic_ranks
from ..candidates.lowering import empty_batch
from ..errors import OutOfMemoryError, UnsupportedError
from ..policy import Policy
from ..problem import Pass, Problem
from . import algo as algos
from .adaptive import adaptive
from .cache import Cache, require_cache, shared_cache
from .choice import Choice
from .plan import Plan
from .ranking import Effort, Ranking
from .search.bench import find_algorithms
from .selector import Selector, untried, warn_of_memory
from .timed import SEARCHING, timed
from .untimed import heuristic, instant, remembered

logger = logging.getLogger("cudnn_select")

#: An exhaustive search may take this many times `time_budget`.
EXHAUSTIVE_BUDGETS = 10


class Tuner:
    def __init__(self, algo: algos.AlgoArgument, policy: Policy, cache: Cache | None) -> None:
        require_cache(cache)
        self.algos, self.policy, self._cache = algos.by_pass(algo), policy, cache
        self._once: dict[Pass, tuple[Problem, Choice]] = {}

    def among_our_own(self) -> Tuner:
        """For problems that cuDNN cannot run: what does not search becomes "instant"."""
        searches = self.algos["forward"] in algos.SEARCHING and not self.policy.deterministic
        return (
            self
            if searches
            else Tuner("instant", replace(self.policy, deterministic=False), self._cache)
        )

    def selector(self, pass_: Pass, problem: Problem, room: int | None = None) -> Selector:
        policy = algos.policy_under(self.algos[pass_], self.policy)
        policy = policy if room is None else policy.within(room)
        return Selector(problem, policy, self._cache or shared_cache())

    def choose(self, pass_: Pass, problem: Problem, calls: int = 0) -> Plan:
        """Choose for the layer's `pass_`. `calls` were served by the choice under review."""
        selector, algo = self.selector(pass_, problem), self.algos[pass_]
        if problem.n == 0:
            return Plan.of("empty", lambda: empty_batch(problem))
        if not isinstance(algo, str):
            plan = selector.pinned(algo)
        elif algo.endswith("_once") and not self.policy.deterministic:
            plan = self._once_for_all(pass_, algos.THEANO[algo], selector)
        else:
            plan = _by_mode(algos.THEANO.get(algo, algo), selector, calls)
        if not calls or plan.choice.source == "timed":
            logger.info("%s: %r", problem, plan.choice)
        # What could not be timed during a capture is chosen again after it.
        return plan.for_now(1) if selector.capturing else plan

    def _once_for_all(self, pass_: Pass, mode: str, selector: Selector) -> Plan:
        """Keep the pass's first choice for every shape that it is right for."""
        problem, first = self._once.get(pass_, (None, None))
        if first and problem != selector.problem:
            with contextlib.suppress(UnsupportedError, OutOfMemoryError):
                origin = "stored" if first.source == "timed" else first.source
                return selector.first_fit(untried([registry.parse(first.name)]), origin)
        plan = _by_mode(mode, selector)
        if not selector.capturing and not plan.is_stopgap:
            self._once.setdefault(pass_, (selector.problem, plan.choice))
        return plan

    def choose_smaller(self, pass_: Pass, problem: Problem, workspace: int) -> Plan | None:
        """Something that needs less than `workspace`, unless the policy forbids a switch."""
        algo = self.algos[pass_]
        if self.policy.deterministic or not isinstance(algo, str) or not workspace:
            return None
        # Many candidates need nearly the same, and each failed allocation is slow.
        selector = self.selector(pass_, problem, workspace * 3 // 4)
        mode = algos.THEANO.get(algo, algo)
        try:
            if mode.startswith("classic"):
                plan = _classic_get(selector)
            else:
                plan = heuristic(selector) if mode == "heuristic" else instant(selector)
        except UnsupportedError:
            return None
        warn_of_memory(problem, "running a slower candidate that needs less")
        logger.info("%s: %r, for lack of memory", problem, plan.choice)
        return plan.for_now()


def _by_mode(mode: str, selector: Selector, calls: int = 0) -> Plan:
    policy = selector.policy
    if mode.startswith("classic"):
        find = mode == "classic:find" and not policy.deterministic
        return remembered(selector, _classic_find if find else _classic_get)
    if mode == "heuristic" or policy.deterministic:
        return remembered(selector, heuristic)
    if mode == "adaptive":
        return adaptive(selector, calls)
    if mode == "instant":
        return instant(selector)
    exhaustive = mode == "exhaustive"
    seconds = policy.time_budget * (EXHAUSTIVE_BUDGETS if exhaustive else 1)
    return timed(selector, selector.effort(seconds, exhaustive))


def _classic_get(selector: Selector) -> Plan:
    candidates = as_classic_ranks(selector.problem, selector.builder)
    return selector.first_fit(untried(candidates), "heuristic")


def _classic_find(selector: Selector) -> Plan:
    if selector.problem.number.complex:  # Find knows nothing of its real form
        return _classic_get(selector)
    if not selector.capturing:
        try:
            with SEARCHING:
                trials = find_algorithms(selector.problem, selector.builder)
            ranking = Ranking(trials, Effort(0))
            return selector.from_ranking(ranking, "timed") or _classic_get(selector)
        except OutOfMemoryError:
            warn_of_memory(selector.problem, "using Get in place of Find for now")
    return _classic_get(selector).for_now()
