"""Compiles cuDNN's run-time engines in worker processes, since threads scale badly at it.

Workers are fresh interpreters that run `worker.py`. Nothing is forked or pickled and the caller's
main module is not imported, so this is safe from a notebook or from a script without a guard.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import selectors
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..candidates.base import Builder, Candidate, trial_scalars
from ..candidates.engine import CudnnEngine
from ..candidates.recipe import innermost, unwrap
from ..lowlevel import library_path
from ..problem import Problem
from ..runtime import memory
from ..runtime.context import current_context
from .entry import problem_to_json

OUT_OF_TIME = "there was no time left to compile it", "compiling it took too long"
_MOST_WORKERS = 16
_WORKER_MEMORY = 2**30  # of the GPU, for its CUDA context


class Outcome(NamedTuple):
    answer: dict[str, Any] | None
    failure: str | None


class _Worker:
    def __init__(self, command: Sequence[str]) -> None:
        path = os.pathsep.join(folder or os.getcwd() for folder in sys.path)
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path},
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the caller to handle
        )
        assert self.process.stdin
        assert self.process.stdout
        self.requests, self.answers = self.process.stdin, self.process.stdout
        self.received = b""

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.requests.close()
        self.answers.close()


class Pool:
    """Workers that take one JSON request a line and answer in kind. Idle ones exit."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._idle: list[_Worker] = []
        self._owner = os.getpid()

    def __len__(self) -> int:
        return len(self._idle)

    def close(self) -> None:
        while self._idle and os.getpid() == self._owner:
            self._idle.pop().stop()

    def _worker(self) -> _Worker:
        while self._idle:
            worker = self._idle.pop()
            if worker.process.poll() is None:
                return worker
            worker.stop()
        return _Worker(self._command)

    def map(self, requests: Sequence[object], workers: int, seconds: float) -> list[Outcome]:
        """A worker that crashes, or is still busy after `seconds`, costs only its own request."""
        outcomes = [Outcome(None, OUT_OF_TIME[0])] * len(requests)
        waiting, deadline = list(enumerate(requests))[::-1], time.monotonic() + seconds
        with selectors.DefaultSelector() as busy:
            try:
                while (waiting or busy.get_map()) and (left := deadline - time.monotonic()) > 0:
                    while waiting and len(busy.get_map()) < workers:
                        (index, request), worker = waiting.pop(), self._worker()
                        busy.register(worker.answers, selectors.EVENT_READ, (index, worker))
                        outcomes[index] = Outcome(None, OUT_OF_TIME[1])
                        with contextlib.suppress(BrokenPipeError):
                            worker.requests.write(json.dumps(request).encode() + b"\n")
                    for key, _ in busy.select(left):
                        index, worker = key.data
                        worker.received += (chunk := os.read(key.fd, 2**20))
                        if chunk and not chunk.endswith(b"\n"):
                            continue
                        busy.unregister(key.fileobj)
                        outcomes[index] = self._collect(worker, alive=bool(chunk))
            finally:
                for key in list(busy.get_map().values()):
                    key.data[1].stop()
        return outcomes

    def _collect(self, worker: _Worker, alive: bool) -> Outcome:
        if not alive:
            worker.stop()
            return Outcome(None, f"its compiler ended with status {worker.process.returncode}")
        answer, worker.received = json.loads(worker.received), b""
        self._idle.append(worker)
        return Outcome(answer, answer.get("error"))


_pool = Pool([sys.executable, "-P", "-m", "cudnn_select.tuning.worker"])
atexit.register(_pool.close)


def compile_elsewhere(
    candidates: Sequence[Candidate], problem: Problem, builder: Builder, seconds: float
) -> Iterator[tuple[Candidate, str | None]]:
    """Each candidate with why it failed, or with None once its plan is in `builder.compiled`."""
    requests, keys = [], []
    for candidate in candidates:
        chain, leaf = unwrap(candidate)
        assert isinstance(leaf, CudnnEngine)
        inner = innermost(chain, problem)
        keys.append(leaf.plan_key(inner, builder, *trial_scalars(inner)))
        where = {"library": str(library_path()), "device": current_context().device}
        requests.append({"problem": problem_to_json(inner), "engine": leaf.name, **where})
    room = len(_pool) + memory.free_and_total()[0] // (2 * _WORKER_MEMORY)
    workers = max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)), room))
    outcomes = _pool.map(requests, workers, seconds)
    for candidate, key, (answer, failure) in zip(candidates, keys, outcomes, strict=True):
        if answer and not failure:
            builder.compiled[key] = answer["plan"]
        yield candidate, failure
