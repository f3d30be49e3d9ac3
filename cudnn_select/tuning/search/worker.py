"""A process that builds plans for `compilers.Pool` and hands them back as JSON."""

from __future__ import annotations

import ctypes
import json
import os
import select
import sys
from typing import Any

from ...candidates.builder import Builder
from ...candidates.cudnn.engine import CudnnEngine, FusedEngine, graph_of
from ...errors import CudnnSelectError, InstallationError, NoDeviceError
from ...lowlevel import Plan
from ...policy import Policy
from ...runtime.context import current_context
from ...runtime.cuda import on_device
from ..store.format1 import problem_from_json
from .compilers import BROKEN

_IDLE_SECONDS = 20  # then it exits, which gives its GPU memory back


def build(request: dict[str, Any]) -> str:
    ctypes.CDLL(request["library"])  # the parent's cuDNN, which need not be the first one found
    on_device(request["device"]).use()
    context = current_context()
    if "problem" not in request:  # it was only asked to start
        return ""
    problem = problem_from_json(request["problem"])
    builder = Builder(context.handle, context.hardware, Policy())
    leaf = FusedEngine.parse(request["engine"]) or CudnnEngine.parse(request["engine"])
    assert leaf
    return Plan(graph_of(problem, builder, fused=leaf.fused), leaf.config).to_json()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # cuDNN's own logging must not get among the answers
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        try:
            answer = {"plan": build(json.loads(line))}
        except (InstallationError, NoDeviceError, MemoryError) as error:
            answer = {"error": f"{BROKEN}: {error}"}
        except CudnnSelectError as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
