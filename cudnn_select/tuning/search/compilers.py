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

from ...candidates.builder import Builder
from ...candidates.cudnn.variations import plan_key
from ...candidates.kind import Candidate
from ...lowlevel import library_path
from ...problem import Problem
from ...runtime import memory, once
from ...runtime.context import current_context
from ..store.format1 import problem_to_json

OUT_OF_TIME = "there was no time left to compile it", "compiling it took too long"
BROKEN = "its compiler ended"
_MOST_WORKERS = 16
_START_UP = 60  # seconds that a worker may take to load CUDA and cuDNN
_LEAST_PATIENCE = 5  # seconds for one plan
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


class _Job(NamedTuple):
    place: int
    worker: _Worker
    deadline: float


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

    def map(
        self, requests: Sequence[object], workers: int, seconds: float, patience: float
    ) -> list[Outcome]:
        """Hand out requests for `seconds`, and wait `patience` for each.

        A worker that crashes or overruns costs only its own request. One that is merely busy at
        the end may finish, since starting another takes longer.
        """
        outcomes = [Outcome(None, OUT_OF_TIME[0])] * len(requests)
        waiting, closing = list(enumerate(requests))[::-1], time.monotonic() + seconds
        with selectors.DefaultSelector() as busy:
            try:
                while True:
                    while waiting and len(busy.get_map()) < workers and time.monotonic() < closing:
                        (index, request), worker = waiting.pop(), self._worker()
                        job = _Job(index, worker, time.monotonic() + patience)
                        busy.register(worker.answers, selectors.EVENT_READ, job)
                        with contextlib.suppress(BrokenPipeError):
                            worker.requests.write(json.dumps(request).encode() + b"\n")
                    if not busy.get_map():
                        return outcomes
                    for index, outcome in self._wait(busy):
                        outcomes[index] = outcome
            finally:
                for key in list(busy.get_map().values()):
                    key.data.worker.stop()

    def _wait(self, busy: selectors.BaseSelector) -> Iterator[tuple[int, Outcome]]:
        """Read what has come, or end the job that is most overdue."""
        oldest = min((key.data for key in busy.get_map().values()), key=lambda job: job.deadline)
        ready = busy.select(max(0, oldest.deadline - time.monotonic()))
        for key, _ in ready:
            index, worker, _ = key.data
            worker.received += (chunk := os.read(key.fd, 2**20))
            if not chunk or chunk.endswith(b"\n"):
                busy.unregister(key.fileobj)
                yield index, self._collect(worker, alive=bool(chunk))
        if not ready:
            busy.unregister(oldest.worker.answers)
            oldest.worker.stop()
            yield oldest.place, Outcome(None, OUT_OF_TIME[1])

    def _collect(self, worker: _Worker, alive: bool) -> Outcome:
        if not alive:
            worker.stop()
            return Outcome(None, f"{BROKEN} with status {worker.process.returncode}")
        answer, worker.received = json.loads(worker.received), b""
        self._idle.append(worker)
        return Outcome(answer, answer.get("error"))


_pool = Pool([sys.executable, "-P", "-m", "cudnn_select.tuning.search.worker"])
atexit.register(_pool.close)


def compile_elsewhere(
    candidates: Sequence[Candidate], problem: Problem, builder: Builder, seconds: float
) -> Iterator[tuple[Candidate, str | None]]:
    """Each candidate with why it failed, or with None once its plan is in `builder.compiled`."""
    requests, keys = [], []
    where = {"library": str(library_path()), "device": current_context().device}
    for candidate in candidates:
        keys.append(key := plan_key(candidate, problem, builder))
        requests.append({"problem": problem_to_json(key.problem), "engine": key.engine, **where})
    room = len(_pool) + memory.free_and_total()[0] // (2 * _WORKER_MEMORY)
    workers = max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)), room))
    if seconds > 0:
        with once.setting_up():
            _pool.map([where] * min(workers, len(requests)), workers, _START_UP, _START_UP)
    outcomes = _pool.map(requests, workers, seconds, max(_LEAST_PATIENCE, seconds))
    for candidate, key, (answer, failure) in zip(candidates, keys, outcomes, strict=True):
        if answer and not failure:
            builder.compiled[key] = answer["plan"]
        yield candidate, failure
