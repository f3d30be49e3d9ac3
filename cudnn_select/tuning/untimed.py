"""The ways to choose that time nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from ..candidates import estimate, registry
from ..candidates.cudnn.ranking import as_cudnn_ranks
from ..candidates.guess import likeliest
from ..errors import CudnnError, UnsupportedError
from .plan import Plan
from .ranking import Effort
from .selector import Selector, untried
from .store.format1 import Entry

_FAR_BEHIND = 8  # times the best time


def remembered(
    selector: Selector, choose: Callable[[Selector], Plan], about: object = None
) -> Plan:
    """Share an answer that is not stored with other layers and threads."""
    key = about or choose, selector.problem, selector.policy, selector.context.hardware
    if choice := selector.cache.answers.get(key):
        with contextlib.suppress(UnsupportedError, CudnnError):
            candidate = registry.parse(choice.name)
            return selector.plan(choice, candidate, selector.executable(candidate))
    plan = choose(selector)
    if not (plan.is_stopgap or selector.capturing):  # a capture bars some candidates
        selector.cache.answers.put(key, plan.choice)
    return plan


def heuristic(selector: Selector) -> Plan:
    candidates = as_cudnn_ranks(selector.problem, selector.builder)
    return selector.first_fit(untried(candidates), "heuristic")


def stored(selector: Selector, effort: Effort) -> Plan | None:
    ranking = selector.cache.get(selector.key, effort)
    return selector.from_ranking(ranking, "stored") if ranking else None


def _borrowed(selector: Selector, lender: Entry) -> Plan:
    p, builder = selector.problem, selector.builder
    timed = [trial for trial in lender.ranking.trials if not trial.dropped]
    if lender.key.takes_transforms and not selector.key.takes_transforms:
        # Behind a transform that led, the search looked little further.
        most = _FAR_BEHIND * max(timed[0].cost, estimate.directly(lender.key.problem, builder))
        timed = [trial for trial in timed if trial.cost < most]
    theirs = (registry.known(trial.name) for trial in timed)
    at_once = (each for each in theirs if each and not each.compiles(p, builder))
    return selector.first_fit(untried(at_once), "borrowed")


def _estimated(selector: Selector) -> Plan:
    return selector.first_fit(untried(likeliest(selector.problem, selector.builder)), "estimated")


def instant(selector: Selector) -> Plan:
    """A stored choice, else that of the same layer at the nearest size, else our estimate's."""
    any_search = selector.effort(0)
    if plan := stored(selector, any_search):
        return plan
    if lender := selector.cache.lender(selector.key, any_search):
        with contextlib.suppress(UnsupportedError):
            borrow = functools.partial(_borrowed, lender=lender)
            return remembered(selector, borrow, lender.key)
    return remembered(selector, _estimated)
