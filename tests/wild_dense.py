"""Seeded problems that the dense kernels take, each with a tile that need not suit it."""

import contextlib
import random
from dataclasses import replace

from on_gpu import offline_builder
from reference import flags, having

from cudnn_select import UnsupportedError
from cudnn_select.activations import FUNCTIONS
from cudnn_select.candidates.direct.dense.solver import Dense
from cudnn_select.problem import PASSES, Problem


def _problem(pick, pass_, dtype):
    rank, is_pointwise = pick((1, 2, 2, 2, 3)), pick((True,) + (False,) * 7)

    def axis():
        kernel, dilation = pick((1, 2, 3, 3, 3, 4, 5)), pick((1, 1, 1, 1, 2, 3, 9))
        padding, stride = (pick((0, 1, 1, 2, 5)), pick((0, 1, 1, 3))), pick((1, 1, 1, 2, 2, 3))
        if is_pointwise:
            kernel, padding, stride = 1, (0, 0), 1
        more = pick({1: (0, 30, 255, 700), 2: (0, 6, 15, 31, 44), 3: (0, 3, 7, 17)}[rank])
        size = max(1, dilation * (kernel - 1) + 1 - sum(padding)) + more
        return size, kernel, stride, padding, dilation

    c, k = (pick((8, 16, 24, 32, 48, 64, 96, 136)) for _ in range(2))
    geometry = zip(*(axis() for _ in range(rank)), strict=True)
    more = {name: pick((True, False, False)) for name in ("mirrored", "scaled", "variable")}
    more["accumulates"] = pick((True, False, False, False))
    more["channels_last"] = dtype != "float32" or pick((True, False))
    p = having(Problem(pass_, pick((1, 2, 3)), c, k, *geometry, 1, dtype), **more)
    mixed = p.number.narrow and pick((True, False, False))
    if pass_ != "forward":
        return having(p, wide=mixed and p.written == "w")
    p = having(p, bias=pick((True, False)), residual=pick((True, False)))
    return having(p, activation=pick(("", "", *FUNCTIONS)), wide_bias=mixed and flags(p).bias)


def _solver(pick, p):
    places, rows = (16, pick((1, 4, 7, 16))) if p.written == "w" else (64, pick((1, 2, 3, 4, 8)))
    width = pick((8, 16, 32, 64, places * rows))
    columns, depth = pick((16, 32, 32, 48, 64, 64, 96, 128, 256)), pick((8, 16, 32, 48, 64, 128))
    return Dense((width, max(1, places * rows // width)), columns, depth)


def wild_case(seed):
    """A problem, its solver, and a builder. Few processors give each block many tiles."""
    pick, builder = random.Random(seed).choice, offline_builder(allow_tf32=True)
    builder.hardware = replace(builder.hardware, processors=pick((3, 16, 32, 132)))
    pass_ = PASSES[seed % 3]
    dtype = pick(("float16", "bfloat16", "float32"))
    while True:
        p = _problem(pick, pass_, dtype)
        for _ in range(20):
            with contextlib.suppress(UnsupportedError):
                (solver := _solver(pick, p)).lower(p, builder)
                return p, solver, builder
