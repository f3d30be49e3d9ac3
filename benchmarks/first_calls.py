"""What a first call costs, and how good its choice is. These are commands of production.py."""

from __future__ import annotations

import itertools
import os
import random
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated, NamedTuple

import cupy
import typer

from cudnn_select import Cache, Choice
from cudnn_select.cli.exercise import Exercise, make_layer
from cudnn_select.dtypes import tolerance
from cudnn_select.policy import Policy
from cudnn_select.problem import Pass
from cudnn_select.runtime import compiler, memory, once
from cudnn_select.runtime.context import current_context
from cudnn_select.tuning.search import timer
from cudnn_select.workloads import load
from cudnn_select.workloads.layer import Layer

app = typer.Typer()
Config = Annotated[str, typer.Option(help="DTYPE:LAYOUT of rows with no dtype; tf32 is one.")]
HALF = "float16:NHWC"


def passes_of(workload: str, config: str) -> list[tuple[Layer, Pass]]:
    dtype, _, layout = config.partition(":")
    tf32, dtype = dtype == "tf32", dtype.replace("tf32", "float32")
    rows = [
        row if row.dtype else replace(row, dtype=dtype, layout=layout, allow_tf32=tf32)
        for row in load.read(workload)
    ]
    return [(row, pass_) for row in load.settled(rows) for pass_ in row.passes]


class First(NamedTuple):
    seconds: float
    working: float  # without compiling and loading kernels
    choice: Choice
    call: timer.Work


def first_call(exercise: Exercise, algo: str, cache: Cache) -> First:
    """By the wall clock, until the result is there. Raises if that is wrong."""
    conv = make_layer(exercise.layer, algo=algo, cache=cache)
    call = exercise.call(conv)
    current_context().executables.clear()  # or an earlier mode's plans would serve this one
    exercise.reset()
    cupy.cuda.Device().synchronize()
    began, clock = time.perf_counter(), once.clock()
    result = call()
    cupy.cuda.Device().synchronize()
    seconds, working = time.perf_counter() - began, once.clock() - clock
    choice = conv.choice(exercise.pass_)
    allowed = tolerance(exercise.problem.dtype, bool(exercise.layer.allow_tf32))
    if not exercise.error(result) < allowed:
        raise SystemExit(f"{choice.name} is wrong for the {exercise.problem}")
    return First(seconds, working, choice, call)


def device_times(firsts: Sequence[First]) -> list[float]:
    """Equal choices are timed once."""
    runs = timer.compare({first.choice.name: first.call for first in firsts}, 3)
    return [timer.median(runs[first.choice.name]).device for first in firsts]


def copy_searches(source: Cache, target: Cache) -> None:
    for entry in source.entries():
        target.put(entry.key, entry.ranking)


def show(exercise: Exercise, firsts: Sequence[First], times: Sequence[float]) -> None:
    layer = exercise.layer
    cells = (
        f"{first.seconds * 1e3:.1f} ms, then {seconds * 1e6:.1f} us, {first.choice.name}"
        for first, seconds in zip(firsts, times, strict=True)
    )
    print(f"{layer.name} {layer.n}x{layer.size} {exercise.pass_}", *cells, sep=" | ", flush=True)


@app.command()
def checking(workload: str = "resnet50", config: Config = HALF) -> None:
    """What the check adds to a first call under "heuristic", with kernels loaded."""
    costs = []
    for layer, pass_ in passes_of(workload, config):
        exercise, cache = Exercise(layer, pass_), Cache(None)
        first_call(exercise, "heuristic", Cache(None))
        checked = first_call(exercise, "heuristic", cache)
        cache.answers.clear()  # which leaves the verdict
        costs.append(checked.seconds - first_call(exercise, "heuristic", cache).seconds)
    print(f"the check: median {median(costs) * 1e3:.1f} ms, at most {max(costs) * 1e3:.1f}")


def other_sizes(layer: Layer, count: int) -> Iterator[Layer]:
    """The batch and each side are 0.6 to 1.6 times the layer's."""
    scale, seen = random.Random(layer.name).uniform, {layer}
    while len(seen) <= count:
        n, *size = (max(1, round(each * scale(0.6, 1.6))) for each in (layer.n, *layer.size))
        if (other := replace(layer, n=n, size=tuple(size))) not in seen:
            seen.add(other)
            yield other


@app.command()
def borrow(workloads: list[str], config: Config = HALF, every: int = 10, sizes: int = 20) -> None:
    """Other sizes after one is tuned: "instant" and "timed" against a search of their own."""
    rows = []
    passes = itertools.chain(*(passes_of(workload, config) for workload in workloads))
    for layer, pass_ in itertools.islice(passes, 3, None, every):
        # Each mode has its own cache, so that none gains from another's checks or searches.
        caches = Cache(None), Cache(None)
        first_call(Exercise(layer, pass_), "timed", caches[0])
        copy_searches(caches[0], caches[1])
        for other in other_sizes(layer, sizes):
            exercise = Exercise(other, pass_)
            firsts = [
                first_call(exercise, "instant", caches[0]),
                first_call(exercise, "timed", caches[1]),
                first_call(exercise, "timed", Cache(None)),
            ]
            show(exercise, firsts, times := device_times(firsts))
            rows.append([(f.seconds, t / times[-1]) for f, t in zip(firsts, times, strict=True)])
    for name, column in zip(("instant", "timed", "alone"), zip(*rows, strict=True), strict=True):
        seconds, ratios = zip(*column, strict=True)
        print(
            f"{name}, {len(rows)} sizes: first call {median(seconds) * 1e3:.1f} ms as the median, "
            f"{max(seconds):.2f} s at most; device time {geometric_mean(ratios):.3f} of a search "
            f"alone, {max(ratios):.2f} at most"
        )


@app.command()
def estimate(
    workloads: list[str], config: Config = HALF, against: str = "timed", cache: Path | None = None
) -> None:
    """An empty cache under "instant" against another mode, which may use `cache`."""
    for workload in workloads:
        ratios, seconds = [], []
        for layer, pass_ in passes_of(workload, config):
            exercise = Exercise(layer, pass_)
            firsts = [
                first_call(exercise, "instant", Cache(None)),
                first_call(exercise, against, Cache(cache)),
            ]
            show(exercise, firsts, times := device_times(firsts))
            ratios.append(times[0] / times[1])
            seconds.append(firsts[0].seconds)
        print(
            f"{workload}, {config}: instant takes {geometric_mean(ratios):.3f} of {against} as a "
            f"geometric mean, {max(ratios):.2f} at most; median first call "
            f"{median(seconds) * 1e3:.1f} ms"
        )


@app.command()
def budget(
    workloads: list[str],
    config: Config = HALF,
    cache: Annotated[Path | None, typer.Option(help="Also store the searches here.")] = None,
    cold: Annotated[bool, typer.Option(help="Compile our kernels anew for each row.")] = False,
) -> None:
    """Each search on its own, against three budgets and five runs of its winner."""
    if cold:
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    warnings.simplefilter("always")
    for workload in workloads:
        shares, seconds = [], []
        for layer, pass_ in passes_of(workload, config):
            if cold:
                for kept in (compiler._compiled, compiler._module, compiler.load):
                    kept.cache_clear()
            exercise, alone = Exercise(layer, pass_), Cache(None)
            first = first_call(exercise, "timed", alone)
            show(exercise, [first], [winner := first.choice.time or 0])
            shares.append(first.working / (3 * Policy().time_budget + 5 * winner))
            seconds.append(first.seconds)
            copy_searches(alone, Cache(cache))
            del exercise, first
            if cupy.get_default_memory_pool().total_bytes() > 2**33:
                memory.release_spare()
        print(
            f"{workload}, {config}: at most {max(shares):.2f} of the allowance; first call "
            f"{median(seconds):.2f} s as the median, {max(seconds):.2f} s at most, with compiling"
        )
