"""Bounds a candidate's time before it is launched, since a launch cannot be stopped.

Some engines run some problems on a single thread. So an engine starts on a slice that is small
along every axis, and moves to a larger one only when the last shows that to be safe.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from math import prod

from ...candidates.builder import Builder
from ...candidates.kind import Candidate, Solver, Trait, innermost, repeats
from ...errors import CudnnError, UnsupportedError, require
from ...problem import OPERANDS, Problem, ceil_div, round_up
from ...program.executable import Executable
from ...program.steps import TRANSFORMS, Program
from ...runtime import memory, streams
from ...runtime.context import current_context
from ...runtime.memory import WORKSPACE_ALIGNMENT
from . import timer

# Multiply-adds a second that are taken for granted.
_SERIAL_RATE = 4e6
_PARALLEL_RATE = 1e10  # of engines that are matrix products or transforms

_KNOB_SPREAD = 128  # how much slower one setting of an engine may be than another
_MANY_OUTPUTS = 2**18  # fill any GPU
# A pause of the host or the GPU would rule a good engine out, so slices between these are retimed.
_CLEAN, _LONGEST_PAUSE, _RETIMINGS = 1e-4, 0.05, 2


def _work(p: Problem) -> float:
    return p.flops / 2


def _halved(axis: str, extent: int) -> int:
    """Channels keep their alignment and kernels stay odd, which is what engines ask about."""
    if axis in ("c", "k", "groups"):
        return extent // 16 * 8 + extent % 8 if extent >= 16 else extent
    return (
        min(extent, max(3, extent // 2 | 1)) if axis.startswith("kernel") else ceil_div(extent, 2)
    )


def _sliced(p: Problem, axes: dict[str, int]) -> Problem:
    kernel, size, padding = tuple(axes[f"kernel{d}"] for d in range(p.rank)), [], []
    for d, (before, after) in enumerate(p.padding):
        span = p.dilation[d] * (kernel[d] - 1) + 1
        reach = (axes[f"out{d}"] - 1) * p.stride[d] + span
        pads = before * span // p.span[d], after * span // p.span[d]
        padding.append(pads if sum(pads) < reach else (0, 0))
        size.append(reach - sum(padding[-1]))
    groups = axes["groups"]
    channels = {"c": groups * axes["c"], "k": groups * axes["k"], "groups": groups}
    return p.replace(
        n=axes["n"], size=tuple(size), kernel=kernel, padding=tuple(padding), **channels
    )


@functools.lru_cache(maxsize=64)
def slices(p: Problem) -> list[Problem]:
    """Ever smaller problems of the same kind, each about an eighth of the last.

    Sums are cut before the outputs grow few, since time follows the work while the GPU is full.
    """
    axes = {"n": p.n, "c": p.c // p.groups, "k": p.k // p.groups, "groups": p.groups}
    axes |= {f"kernel{d}": extent for d, extent in enumerate(p.kernel)}
    axes |= {f"out{d}": extent for d, extent in enumerate(p.out_size)}
    summed = {"y": ("c", "kernel"), "x": ("k", "kernel"), "w": ("n", "out")}[p.written]
    found, last = [], prod(axes.values())
    while able := [axis for axis, extent in axes.items() if _halved(axis, extent) < extent]:
        is_summed = {axis: axis.rstrip("012") in summed for axis in axes}
        full = prod(extent for axis, extent in axes.items() if not is_summed[axis]) > _MANY_OUTPUTS
        long = prod(extent for axis, extent in axes.items() if is_summed[axis]) > 1024
        wanted = [axis for axis in able if is_summed[axis] == (long and not full)] or able
        axis = max(wanted, key=lambda axis: axes[axis] / (8 if axis in ("c", "k") else 1))
        axes[axis] = _halved(axis, axes[axis])
        if 6 * prod(axes.values()) <= last:
            found.append(_sliced(p, axes))
            last = prod(axes.values())
    return [*found, _sliced(p, axes)] if prod(axes.values()) < last else found


class Bounds:
    def __init__(self, problem: Problem, builder: Builder, longest_slice: float) -> None:
        self._problem, self._builder, self._longest = problem, builder, longest_slice
        self._known: dict[object, float] = {}  # seconds, of some setting of an engine

    def learn(self, candidate: Candidate, seconds: float) -> None:
        key = candidate.rewrites, candidate.solver.untuned
        self._known[key] = max(seconds, self._known.get(key, 0))

    def of(self, candidate: Candidate, program: Program, enough: float, best: float) -> float:
        """Seconds that it will not exceed. Slices stop once that is `enough`, or it is beaten."""
        (chain, solver), builder, notes = candidate, self._builder, set(program.notes)
        p, count = innermost(chain, self._problem), repeats(chain, self._problem)
        whole = count * _work(p)
        if (bound := solver.bound(p, notes, builder)) is not None:
            return count * bound
        pace = 1 / (_PARALLEL_RATE if notes & {"TENSOR_CORE", *TRANSFORMS} else _SERIAL_RATE)
        pace = min(
            pace,
            _KNOB_SPREAD * self._known.get((chain, solver.untuned), math.inf) / whole,
        )
        left, ran = slices(p)[::-1], False
        while left and pace * whole > enough:
            # An engine that takes none of the small slices gets a longer one, but not any length.
            safe = [each for each in left if pace * _work(each) <= self._longest]
            if not safe and (ran or pace * _work(left[0]) > 25 * self._longest):
                break
            part = safe[-1] if safe else left[0]
            left = left[left.index(part) + 1 :]
            with contextlib.suppress(CudnnError, UnsupportedError):
                seconds, ran = self._seconds(solver, part), True
                pace = seconds / _work(part)
                if seconds > 2 * best + 1e-4:
                    break
        return pace * whole

    def _seconds(self, solver: Solver, p: Problem) -> float:
        p = p.core if Trait.FUSED in solver.traits else p.bare
        program = solver.lower(p, self._builder).taking(p.fusion)
        require(not program.suspect, "it may misbehave")
        sizes = [*map(p.nbytes, OPERANDS[p.pass_]), 8 * max(p.c, p.k), program.workspace]
        starts = list(
            itertools.accumulate((round_up(size, WORKSPACE_ALIGNMENT) for size in sizes), initial=0)
        )
        require(program.workspace < 2**30, "it is too hungry")
        block = memory.allocate(starts.pop(), "a slice")
        a, b, out, bias, workspace = (block.ptr + start for start in starts)
        launch = Executable(program, current_context()).launch
        work = functools.partial(launch, streams.current(), (a, b, out, bias, workspace, out))
        seconds = sum(timer.first_call(work))
        for _ in range(_RETIMINGS):
            if _CLEAN < seconds < _LONGEST_PAUSE:
                seconds = min(seconds, sum(timer.first_call(work)))
        return seconds
