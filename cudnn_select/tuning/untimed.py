"""The ways to choose that time nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ..candidates import registry
from ..candidates.families import as_cudnn_ranks
from ..errors import CudnnError, UnsupportedError
from .audition import Audition, Ready, untried
from .ranking import Effort


def remembered(audition: Audition, choose: Callable[[Audition], Ready], *about: object) -> Ready:
    """Share an answer that is not stored with other layers and threads."""
    key = choose, audition.problem, audition.policy, audition.context.hardware, about
    if choice := audition.cache.answers.get(key):
        with contextlib.suppress(UnsupportedError, CudnnError):
            return Ready(choice, audition.executable(registry.parse(choice.name)))
    ready = choose(audition)
    if ready.review_after is None:
        audition.cache.answers.put(key, ready.choice)
    return ready


def heuristic(audition: Audition) -> Ready:
    candidates = as_cudnn_ranks(audition.problem, audition.builder)
    return audition.first_fit(untried(candidates), "heuristic")


def stored(audition: Audition, effort: Effort) -> Ready | None:
    ranking = audition.cache.get(audition.key, effort)
    return audition.from_ranking(ranking, "stored") if ranking else None


def instant(audition: Audition) -> Ready:
    any_search = Effort(0, audition.policy.workspace_limit)
    return stored(audition, any_search) or remembered(audition, heuristic)
