"""Forward passes with their epilogues, beside PyTorch's and our bare convolutions, in one run.

python benchmarks/epilogues.py layers resnet50 --residual
python benchmarks/epilogues.py layers depthwise --activation silu
python benchmarks/epilogues.py descent
"""

from __future__ import annotations

import itertools
import statistics
from dataclasses import replace
from pathlib import Path

import cupy
import peer
import torch
import typer
from first_calls import HALF, Config, first_call, passes_of
from host_time import seconds_a_call

from cudnn_select import Cache, Conv2d
from cudnn_select.cli.exercise import Exercise
from cudnn_select.tuning.search import timer

app = typer.Typer()


@app.command()
def layers(
    workload: str,
    config: Config = HALF,
    activation: str = "relu",
    residual: bool = False,
    cache: Path | None = None,
) -> None:
    """Device time in microseconds. --residual adds a pair against PyTorch's one fused call."""
    peer.configure(config.startswith("tf32"))
    choices, rows = Cache(cache), []
    for layer, pass_ in passes_of(workload, config):
        if pass_ != "forward":
            continue
        fused = replace(layer, bias=True, activation=activation)
        stated = {"bare": layer, "ours": fused}
        if residual:
            stated["ours, residual"] = replace(fused, residual=True)
        exercises = {name: Exercise(each, pass_) for name, each in stated.items()}
        firsts = {name: first_call(each, "timed", choices) for name, each in exercises.items()}
        calls = {name: first.call for name, first in firsts.items()}
        calls["PyTorch"] = peer.torch_call(exercises["ours"])
        if residual:
            calls["PyTorch, residual"] = peer.add_relu_call(exercises["ours, residual"])
        for call in list(calls.values()) * 12:  # until addresses that recur are replayed
            call()
        runs = timer.compare(calls, 5)
        times = {name: timer.median(each).device * 1e6 for name, each in runs.items()}
        rows.append((layer.count, times))
        names = (first.choice.name.partition(":")[0] for first in firsts.values())
        print(f"{layer.name:18}", *(f"{each:8.1f}" for each in times.values()), *names, flush=True)
    print(f"{workload}, {config}, bias and {activation}: {torch.cuda.get_device_name()}")
    for name in rows[0][1]:
        total = sum(count * times[name] for count, times in rows)
        mean = statistics.geometric_mean(times[name] / times["bare"] for _, times in rows)
        print(f"{name:18} summed {total:7.0f} us; {mean:.3f} of bare as a geometric mean")


@app.command()
def descent() -> None:
    """A step of gradient descent at a fixed and at a decaying rate, on the host and the device."""
    for n, c, k, side, dtype, layout in (
        (8, 16, 32, 32, "float32", "NCHW"),  # the manual's
        (32, 64, 64, 56, "float16", "NHWC"),
        (1, 8, 8, 8, "float16", "NHWC"),
    ):
        shapes = (n, c, side, side), (n, k, side, side), (k, c, 3, 3)
        axes = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
        x, dy, w = (cupy.random.randn(*(s[i] for i in axes)).astype(dtype) for s in shapes)
        calls = {}
        for name, rates in (
            ("fixed", itertools.repeat(1e-4)),
            ("decaying", (1e-4 * 0.9999**step for step in itertools.count())),
        ):
            step = Conv2d(padding=1, layout=layout).backward_filter
            calls[name] = lambda step=step, rates=rates, x=x, dy=dy, w=w: step(
                x, dy, w.shape, out=w, alpha=-next(rates), beta=1
            )
        hosts = [[seconds_a_call(call) for call in calls.values()] for _ in range(7)]
        runs = timer.compare(calls).values()
        for name, host, each in zip(calls, zip(*hosts, strict=True), runs, strict=True):
            times = statistics.median(host[1:]) * 1e6, timer.median(each).device * 1e6
            print(f"x {x.shape}, {name}: host {times[0]:.1f} us, device {times[1]:.1f} us")


if __name__ == "__main__":
    app()
