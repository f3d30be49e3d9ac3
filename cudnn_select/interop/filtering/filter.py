"""Runs one job. It stands where a layer does, so that its calls take the layers' short path."""

from __future__ import annotations

import contextlib
import functools
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from ...calls import dispatch
from ...calls.routes import Request, Route
from ...candidates import registry
from ...candidates.direct import stencil
from ...candidates.direct.stencil import Stencil
from ...candidates.fft.solver import Fourier
from ...candidates.repairing import doubt_of, mended
from ...errors import ArgumentTypeError, UnsupportedError
from ...policy import Policy, parse_size
from ...problem import Shape, ceil_div
from ...program.edges import Edges
from ...program.epilogue import PLAIN
from ...program.executable import Executable
from ...program.kernels import THREADS, KernelCall, Source, divisor
from ...program.steps import Kernel, Program
from ...runtime.arrays import Array, Form
from ...runtime.cuda import cupy
from ...tuning.audition import Audition, Ready
from ...tuning.choice import Choice
from ...tuning.modes import Tuner
from .job import Job

#: This thread's last choice is its `forward`.
LAST = threading.local()

_DEFAULTS: dict[str, Any] = {"algo": "adaptive", "workspace_limit": None, "cache": None}
_DEFAULTS |= {name: value for name, value in vars(Policy()).items() if name not in _DEFAULTS}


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


def _stand_ins(size: int, before: int, after: int, border: str) -> Any:
    """The index that each cell of a bordered axis repeats."""
    mode: Any = {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect"}.get(border, border)
    return cupy().asarray(np.pad(np.arange(size), (before, after), mode))


class Filter:
    """Call it on an image and weights of the job's dtypes. `shape` is that of the result."""

    def __init__(self, job: Job, shape: Shape, tuner: Tuner) -> None:
        self._job, self._shape, self._tuner, self._problem = job, shape, tuner, job.problem
        self._token, self._last, self._changing = object(), LAST, set[str]()
        self._stencils = list(stencil.fitting(self._problem))
        self._edges = None if job.is_plain or not self._stencils else job.edges
        self._is_direct = job.is_plain or self._edges is not None
        #: False if we cannot give exactly SciPy's integers.
        self.is_able = self._is_direct or not job.is_exact

    def __call__(self, x: Array, w: Array, out: Array | None = None) -> Array:
        if self._is_direct:
            return dispatch.run(self, "forward", x, w, None, None, out, 1, 0, None)
        w = w.astype(self._job.working, copy=False)
        result = dispatch.run(self, "forward", self._bordered(x), w, None, None, None, 1, 0, None)
        if out is None:
            return result.astype(self._job.dtypes[2], copy=False)
        out[...] = result
        return out

    def _bordered(self, x: Array) -> Array:
        """The slow way, for what our kernels cannot do as they read."""
        job = self._job
        x = x.astype(job.working, copy=False).reshape(-1, *job.size)
        if job.border == "constant":
            whole = cupy().full((len(x), *self._problem.size), job.fill, x.dtype)
            inner = (
                slice(lead, lead + size)
                for (lead, _), size in zip(job.padding, job.size, strict=True)
            )
            whole[:, *inner] = x
            return whole
        for axis, (size, pair) in enumerate(zip(job.size, job.padding, strict=True), 1):
            if job.border != "zeros" and any(pair):
                x = x.take(_stand_ins(size, *pair, job.border), axis)
        return x

    def _varies(self, request: Request) -> bool:
        return False

    def _resolve(self, request: Request, calls: int) -> Route:
        dtype = np.dtype(self._job.dtypes[2] if self._is_direct else self._job.working)
        a, b = (Form.dense(each.shape, each.dtype) for each in (request.a, request.b))
        result = Form.dense(self._shape, dtype)
        if self._edges is None:
            ready = self._tuner.choose("forward", self._problem, PLAIN, calls)
            smaller = functools.partial(self._tuner.choose_smaller, "forward", self._problem, PLAIN)
            return Route(ready, (a, b, result, result), smaller)
        return Route(self._with_edges(self._edges, calls), (a, b, result, result))

    def _with_edges(self, edges: Edges, calls: int) -> Ready:
        """The best candidate that can do the edges, as ranked on the problem without them."""
        audition = self._tuner.audition("forward", self._problem, PLAIN)
        first = self._stencils[0]
        choice, review_after = Choice(first.name, 0, None, "estimated", ()), None
        if not edges.exact:  # which leaves nothing to choose
            ready = self._tuner.choose("forward", self._problem, PLAIN, calls)
            review_after = ready.review_after
            for trial in (each for each in ready.choice.ranking if not each.dropped):
                found = registry.known(trial.name)
                if found and not found.rewrites and isinstance(found.solver, Stencil | Fourier):
                    with contextlib.suppress(UnsupportedError):
                        executable = self._executable(found.solver, edges, audition)
                        workspace = executable.program.workspace
                        choice = replace(
                            ready.choice, name=trial.name, time=trial.time, workspace=workspace
                        )
                        return Ready(choice, executable, review_after)
        if edges.exact and self._job.paired:
            choice = replace(choice, name="line")
        return Ready(choice, self._executable(first, edges, audition), review_after)

    def _executable(
        self, solver: Stencil | Fourier, edges: Edges, audition: Audition
    ) -> Executable:
        """A review that changes nothing keeps it, and so its replays."""
        p, shared, key = self._problem, audition.context.executables, (self._token, solver)
        executable: Executable | None = shared.get(key)
        if executable is None:
            if edges.exact and self._job.paired:
                program = self._line(edges)
            else:
                program = solver.lower(p, PLAIN, audition.builder, edges)
            if doubt := doubt_of(program, p, audition.policy):
                program = mended(program, p, PLAIN, doubt, edges)
            executable = shared[key] = Executable(program, audition.context, replay=True)
        return executable

    def _line(self, edges: Edges) -> Program:
        job, source = self._job, Source.beside(__file__, "line.cu", "float64", **edges.macros)
        inner = job.size[1] if len(job.size) > 1 else 1
        fields = (
            job.elements,
            job.kernel[0],
            edges.lead[0],
            job.mirrored,
            divisor(inner),
            divisor(job.size[0]),
        )
        call = KernelCall(source, "line", (ceil_div(job.elements, THREADS),), fields)
        return Program((Kernel(call, epilogue=edges.carried(PLAIN)),))
