"""Runs one job. It stands where a layer does, so that its calls take the layers' short path."""

from __future__ import annotations

import functools
import threading
from typing import Any

import numpy as np

from ...calls import dispatch
from ...calls.request import Request, Shortcut
from ...errors import ArgumentTypeError
from ...fusion import PLAIN
from ...policy import Policy, parse_size
from ...problem import Shape
from ...program.kernels import is_small
from ...runtime.arrays import Array, Form
from ...tuning.modes import Tuner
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
    """Call it on an image and weights of the job's dtypes. `shape` is that of the result."""

    def __init__(self, job: Job, shape: Shape, tuner: Tuner) -> None:
        self._problem, self._result = job.problem, Form.dense(shape, np.dtype(job.dtypes[2]))
        self._token, self._last, self._changing = object(), LAST, set[str]()
        # Only our own kernels give SciPy's integers, and all of them the same ones.
        self._tuner = tuner.among_our_own() if job.is_exact else tuner
        #: Those kernels, and those that write out a border, index with 32 bits.
        self.is_able = job.fusion == PLAIN or is_small(self._problem.loaded)

    def __call__(self, x: Array, w: Array, out: Array | None = None) -> Array:
        return dispatch.run(self, "forward", x, w, None, None, out, 1, 0, None)

    def _varies(self, request: Request) -> bool:
        return False

    def _resolve(self, request: Request, calls: int) -> Shortcut:
        a, b = (Form.dense(each.shape, each.dtype) for each in (request.a, request.b))
        plan = self._tuner.choose("forward", self._problem, calls)
        smaller = functools.partial(self._tuner.choose_smaller, "forward", self._problem)
        return Shortcut(plan, (a, b, self._result, self._result), smaller)
