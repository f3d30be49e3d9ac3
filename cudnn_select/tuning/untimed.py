"""The ways to choose that time nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from ..candidates import estimate, registry
from ..candidates.cudnn.engine import compiles
from ..candidates.families import as_cudnn_ranks
from ..candidates.guess import likeliest
from ..errors import CudnnError, UnsupportedError
from .audition import Audition, Ready, untried
from .ranking import Effort
from .store.format1 import Entry

_FAR_BEHIND = 8  # times the best time


def remembered(
    audition: Audition, choose: Callable[[Audition], Ready], about: object = None
) -> Ready:
    """Share an answer that is not stored with other layers and threads."""
    key = about or choose, audition.problem, audition.policy, audition.context.hardware
    if choice := audition.cache.answers.get(key):
        with contextlib.suppress(UnsupportedError, CudnnError):
            return Ready(choice, audition.executable(registry.parse(choice.name)))
    ready = choose(audition)
    if ready.review_after is None and not audition.capturing:  # a capture bars some candidates
        audition.cache.answers.put(key, ready.choice)
    return ready


def heuristic(audition: Audition) -> Ready:
    candidates = as_cudnn_ranks(audition.problem, audition.builder)
    return audition.first_fit(untried(candidates), "heuristic")


def stored(audition: Audition, effort: Effort) -> Ready | None:
    ranking = audition.cache.get(audition.key, effort)
    return audition.from_ranking(ranking, "stored") if ranking else None


def _borrowed(audition: Audition, lender: Entry) -> Ready:
    p, builder = audition.problem, audition.builder
    timed = [trial for trial in lender.ranking.for_today() if not trial.dropped]
    if lender.key.takes_transforms and not audition.key.takes_transforms:
        # Behind a transform that led, the search looked little further.
        most = _FAR_BEHIND * max(timed[0].cost, estimate.directly(lender.key.problem, builder))
        timed = [trial for trial in timed if trial.cost < most]
    theirs = (registry.known(trial.name) for trial in timed)
    at_once = (each for each in theirs if each and not compiles(each, p, builder))
    return audition.first_fit(untried(at_once), "borrowed")


def _estimated(audition: Audition) -> Ready:
    return audition.first_fit(untried(likeliest(audition.problem, audition.builder)), "estimated")


def instant(audition: Audition) -> Ready:
    """A stored choice, else that of the same layer at the nearest size, else our estimate's."""
    any_search = Effort(0, audition.policy.workspace_limit)
    if ready := stored(audition, any_search):
        return ready
    if lender := audition.cache.lender(audition.key, any_search):
        with contextlib.suppress(UnsupportedError):
            borrow = functools.partial(_borrowed, lender=lender)
            return remembered(audition, borrow, lender.key)
    return remembered(audition, _estimated)
