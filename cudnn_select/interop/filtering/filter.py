"""Runs one filter. It stands where a layer does, so that its calls take the layers' short path."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ...calls import dispatch
from ...calls.request import Request, Shortcut
from ...errors import ArgumentTypeError
from ...fusion import PLAIN
from ...policy import Policy, parse_size
from ...problem import Shape
from ...program.kernels import is_small
from ...runtime.arrays import Array, Form, overlaps
from ...tuning.modes import Tuner
from ...tuning.plan import Plan
from .job import Job

#: This thread's last choice is its `forward`.
LAST = threading.local()

_DEFAULTS: dict[str, Any] = {"algo": "adaptive", "workspace_limit": None, "cache": None}
_DEFAULTS |= {name: value for name, value in Policy().arguments.items() if name not in _DEFAULTS}


def tuner_for(given: dict[str, Any], **defaults: Any) -> Tuner:
    """From the policy arguments that follow SciPy's."""
    if unknown := given.keys() - _DEFAULTS.keys():
        known = ", ".join(_DEFAULTS)
        raise ArgumentTypeError(
            f"unknown argument {min(unknown)!r}; beside SciPy's there are {known}"
        )
    policy = _DEFAULTS | defaults | given
    algo, cache, limit = (policy.pop(name) for name in ("algo", "cache", "workspace_limit"))
    return Tuner(algo, Policy(parse_size(limit), **policy), cache)


class Filter:
    """Call it on an image and weights of the dtypes that its plans take.

    `choose` takes the number of calls that its last plan has served.
    """

    def __init__(
        self,
        result: Form,
        choose: Callable[[int], Plan],
        smaller: Callable[[int], Plan | None] = lambda _: None,
    ) -> None:
        self._result, self._choose, self._smaller = result, choose, smaller
        self._token, self._last, self._changing = object(), LAST, set[str]()

    def __call__(self, x: Array, w: Array, out: Array | None = None) -> Array:
        if out is not None and (overlaps(out, x) or overlaps(out, w)):
            out[...] = self(x, w)
            return out
        return dispatch.run(self, "forward", x, w, None, None, out, 1, 0, None)

    def _varies(self, request: Request) -> bool:
        return False

    def _resolve(self, request: Request, calls: int) -> Shortcut:
        a, b = (Form.dense(each.shape, each.dtype) for each in (request.a, request.b))
        return Shortcut(self._choose(calls), (a, b, self._result, self._result), self._smaller)


def filter_for(job: Job, shape: Shape, tuner: Tuner) -> Filter | None:
    """`shape` is that of the result. None if the job is too large."""
    problem = job.problem
    # Our kernels for SciPy's integers, and those that write out a border, index with 32 bits.
    if job.fusion != PLAIN and not is_small(problem.loaded):
        return None
    # Only our own kernels give those integers, and all of them the same ones.
    tuner = tuner.among_our_own() if job.is_exact else tuner
    choose = functools.partial(tuner.choose, "forward", problem)
    smaller = functools.partial(tuner.choose_smaller, "forward", problem)
    return Filter(Form.dense(shape, np.dtype(job.dtypes[2])), choose, smaller)
