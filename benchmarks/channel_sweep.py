"""A 1x1 convolution with n channels in and out, as n rises and the image shrinks to match."""

from __future__ import annotations

import csv
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cudnn_select import Cache
from cudnn_select.cli.exercise import Exercise, make_layer
from cudnn_select.cli.output import require_writable
from cudnn_select.cli.plot import new_figure
from cudnn_select.runtime.context import current_context
from cudnn_select.tuning.search import timer
from cudnn_select.workloads.fields import parse_layer

#: Each curve's label, and the `algo` behind it. "gemm" is one plain cuBLAS call.
CURVES = {"heuristic": "heuristic", "timed": "timed", "matrix product": "gemm"}
STYLES = ({"color": "#0072b2"}, {"color": "#d55e00"}, {"color": "#777777", "linestyle": ":"})


class Aggregate(StrEnum):
    min = "min"
    mean = "mean"
    median = "median"


AGGREGATES: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "mean": statistics.mean,
    "median": statistics.median,
}


def channel_counts(first: int, last: int, steps_an_octave: int) -> list[int]:
    steps = math.floor(steps_an_octave * math.log2(last / first) + 1e-9)
    return sorted({round(first * 2 ** (step / steps_an_octave)) for step in range(steps + 1)})


def draw(rows: Sequence[dict[str, float]], title: str, path: Path) -> None:
    figure = new_figure(path)
    axes, counts = figure.subplots(), [row["n"] for row in rows]
    for label, style in zip(CURVES, STYLES, strict=True):
        axes.plot(counts, [row[label] for row in rows], marker=".", label=label, **style)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="channels in and out", ylabel="TFLOP/s", title=title, ylim=(0, None))
    axes.grid(color="#eeeeee")
    axes.legend(frameon=False)
    figure.savefig(path)


def main(
    first: Annotated[int, typer.Option(min=1, help="The fewest channels.")] = 16,
    last: Annotated[int, typer.Option(min=1, help="The most channels.")] = 2048,
    steps: Annotated[int, typer.Option(min=1, help="Steps in an octave.")] = 8,
    elements: Annotated[int, typer.Option(min=1, help="In the input, roughly.")] = 2**25,
    dtype: str = "float16",
    allow_tf32: bool = False,
    agg: Annotated[Aggregate, typer.Option(help="Over the rounds' times.")] = Aggregate.median,
    time_budget: float = 1.0,
    output: Annotated[Path, typer.Option(help="The CSV; the plot goes beside it.")] = Path(
        "channel_sweep.csv"
    ),
) -> None:
    if last < first:
        raise typer.BadParameter("--last must be at least --first")
    require_writable(output)
    new_figure(output.with_suffix(".png"))
    options = {"allow_tf32": allow_tf32, "time_budget": time_budget, "cache": Cache(None)}
    rows = []
    with output.open("w", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, ["n", "side", *CURVES])
        writer.writeheader()
        for n in channel_counts(first, last, steps):
            side = max(1, round(math.sqrt(elements / n)))
            cells = {"c": str(n), "k": str(n), "size": f"{side}x{side}", "kernel": "1"}
            layer = parse_layer(cells | {"dtype": dtype, "layout": "NHWC"})
            exercise, make = Exercise(layer, "forward"), functools.partial(make_layer, layer, None)
            calls = {
                label: exercise.call(make(algo=algo, **options)) for label, algo in CURVES.items()
            }
            row: dict[str, float] = {"n": n, "side": side}
            for label, runs in timer.compare(calls).items():
                seconds = AGGREGATES[agg]([run.timing.device for run in runs])
                row[label] = round(exercise.problem.flops / seconds / 1e12, 3)
            rows.append(row)
            writer.writerow(row)
    title = f"1x1 convolution, {dtype} NHWC, {current_context().hardware.name}"
    draw(rows, title, output.with_suffix(".png"))
    print(f"wrote TFLOP/s to {output} and {output.with_suffix('.png')}")


if __name__ == "__main__":
    typer.run(main)
