"""What NaN and Inf cost, as in a step under a loss scaler, where a repair step ends the pass.

python benchmarks/not_finite.py irregular depthwise
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import cupy
import typer

from cudnn_select import Cache
from cudnn_select.cli.exercise import Exercise, make_layer
from cudnn_select.program.steps import REPAIRED
from cudnn_select.text import aligned, format_time
from cudnn_select.tuning.search import timer
from cudnn_select.workloads import load


def one_pixel(array: Any) -> None:
    array[tuple(size // 2 for size in array.shape[:-1])] = math.nan


def overflowed(array: Any) -> None:
    array[...] = cupy.copysign(cupy.full_like(array, math.inf), array)


def scattered(array: Any) -> None:
    array[cupy.random.random(array.shape, "float32") < 1e-4] = math.inf


SPOILERS: dict[str, Callable[[Any], None]] = {
    "finite": lambda array: None,
    "all NaN": lambda array: array.fill(math.nan),
    "all Inf": overflowed,
    "one pixel NaN": one_pixel,
    "1 in 10,000 Inf": scattered,
}


def main(
    workloads: list[str],
    cache: Annotated[Path | None, typer.Option(help="Of choices; else tune afresh.")] = None,
) -> None:
    choices, rows = Cache(cache), dict[str, list[float]]()
    for workload in workloads:
        for layer in load.settled(load.read(workload), dtype="float16", layout="NHWC"):
            for pass_ in layer.passes:
                conv, exercise = make_layer(layer, cache=choices), Exercise(layer, pass_)
                (call := exercise.call(conv))()
                choice = conv.choice(pass_)
                if REPAIRED not in next(t.notes for t in choice.ranking if t.name == choice.name):
                    continue
                spoiled = exercise.b if pass_ == "backward_filter" else exercise.a  # dy, or x
                finite, times = spoiled.copy(), []
                for spoil in SPOILERS.values():
                    spoiled[...] = finite
                    spoil(spoiled)
                    times.append(timer.median(timer.compare({0: call}, 3)[0]).device)
                rows[f"{layer.name} {pass_}"] = times
    table = [("", *SPOILERS), *((name, *map(format_time, each)) for name, each in rows.items())]
    for name, summary in (("median", statistics.median), ("most", max)):
        table.append((name, *(format_time(summary(c)) for c in zip(*rows.values(), strict=True))))
    print(aligned(table, "<" + ">" * len(SPOILERS)))


if __name__ == "__main__":
    typer.run(main)
