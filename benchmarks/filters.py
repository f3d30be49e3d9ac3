"""Filters through `interop.signal` and `interop.ndimage`, beside each function of cupyx.scipy."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import cupy
import typer
from cupyx.scipy import ndimage as their_ndimage
from cupyx.scipy import signal as their_signal

from cudnn_select.cli.exercise import make_layer
from cudnn_select.conv import LAYERS
from cudnn_select.interop import ndimage, signal
from cudnn_select.interop.filtering.filter import LAST
from cudnn_select.text import aligned, format_time
from cudnn_select.tuning.search import timer
from cudnn_select.workloads import load
from cudnn_select.workloads.layer import Layer

Call = Callable[[], Any]

_MOST_PRODUCTS = 5e9  # that a direct function of cupyx is asked for; it is far behind by then

app = typer.Typer(add_completion=False, help=__doc__)


def random(shape: tuple[int, ...], dtype: str) -> Any:
    values = cupy.random.standard_normal((2, *shape))
    return (values[0] + 1j * values[1] if "complex" in dtype else values[0]).astype(dtype)


def calls_for(row: Layer) -> dict[str, Call]:
    """Each gives the same values. Channels are summed, which only our layers do themselves."""
    x, w = (random(shape, row.dtype or "float32") for shape in (row.x_shape, row.w_shape))
    rank = len(row.size)
    axes, padding = tuple(range(-rank, 0)), tuple((r // 2, (r - 1) // 2) for r in row.kernel)
    if row.c > 1:
        layer = LAYERS[rank, False](padding=padding, mode="convolution", allow_transforms=True)
        window = (
            ...,
            *(
                slice((r - 1) // 2, (r - 1) // 2 + size)
                for r, size in zip(row.kernel, row.size, strict=True)
            ),
        )

        def summed(function: Callable[..., Any]) -> Any:
            return function(x[:, None], w[None], axes=axes)[window].sum(2)

        transforms = {
            name: functools.partial(summed, getattr(their_signal, name))
            for name in ("fftconvolve", "oaconvolve")
        }
        return {"ours": lambda: layer(x, w), **transforms}
    x, w = x[:, 0], w[:, 0]
    x, w = (x[0], w[0]) if row.n == row.k == 1 else (x, w)
    # "same" would keep only one result of a bank, so that row takes the full ones, on both sides.
    options: dict[str, Any] = {"mode": "same" if row.k == 1 else "full", "axes": axes}
    calls: dict[str, Call] = {"ours": lambda: signal.convolve(x, w, options["mode"], algo="timed")}
    for name in ("fftconvolve", "oaconvolve"):
        calls[name] = functools.partial(getattr(their_signal, name), x, w, **options)
    if x.size * w.size < _MOST_PRODUCTS:
        origin = [r % 2 - 1 for r in w.shape]
        if row.k == 1:
            calls["ndimage.convolve"] = lambda: their_ndimage.convolve(
                x, w, mode="constant", origin=origin
            )
        else:
            calls["convolve"] = lambda: their_signal.convolve(x, w, method="direct")
        if row.k == 1 and w.size in w.shape:
            axis = w.shape.index(w.size)
            calls["ndimage.convolve1d"] = lambda: their_ndimage.convolve1d(
                x, w.ravel(), axis, mode="constant", origin=origin[axis]
            )
    return calls


def device_times(calls: dict[str, Call]) -> dict[str, float]:
    ours = calls["ours"]()
    for name, call in calls.items():
        if (
            not float(cupy.linalg.norm((call() - ours).ravel()) / cupy.linalg.norm(ours.ravel()))
            < 1e-4
        ):
            raise SystemExit(f"{name} gives another result")
    return {name: timer.median(runs).device for name, runs in timer.compare(calls, 5).items()}


def wall_time(call: Call, repeats: int = 200) -> float:
    def once() -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        cupy.cuda.get_current_stream().synchronize()
        return (time.perf_counter() - began) / repeats

    return statistics.median(once() for _ in range(7))


@app.command()
def rows(workload: Annotated[str, typer.Argument()] = "filters") -> None:
    """Device time, once tuned, against the fastest function of cupyx."""
    table, gains = [("", "ours", "cupyx", "gain", "", "")], []
    for row in load.settled(load.read(workload)):
        times = device_times(calls_for(row))
        ours, best = times.pop("ours"), min(times, key=times.__getitem__)
        gains.append(times[best] / ours)
        choice = LAST.forward.name.partition(":")[0] if row.c == 1 else "Conv2d"
        table.append(
            (
                row.name,
                format_time(ours),
                format_time(times[best]),
                f"{gains[-1]:.2f}",
                choice,
                best,
            )
        )
    print(aligned(table, "<>>><<"))
    print(f"{statistics.geometric_mean(gains):.2f} as a geometric mean, {min(gains):.2f} at worst")


@app.command()
def calls() -> None:
    """Repeated calls by the wall clock, with the default arguments."""
    small, frame = (
        random((256, 256), "float32"),
        cupy.random.randint(0, 2**14, (2048, 2048)).astype("uint16"),
    )
    w5, w31, blur = (
        random((5, 5), "float32"),
        random((31, 31), "float32"),
        cupy.full((5, 5), 1 / 25),
    )
    pairs = (ndimage, their_ndimage), (signal, their_signal)
    for what, modules, name, arguments in (
        ("256x256, 5x5", pairs[0], "convolve", (small, w5)),
        ("256x256, 5x5", pairs[1], "convolve2d", (small, w5, "same")),
        ("256x256, 31x31", pairs[1], "fftconvolve", (small, w31, "same")),
        ("256x256, sigma 2", pairs[0], "gaussian_filter", (small, 2)),
        ("2048x2048 uint16, 5x5", pairs[0], "convolve", (frame, blur)),
        ("2048x2048 uint16, sigma 2", pairs[0], "gaussian_filter", (frame, 2)),
    ):
        ours, theirs = (
            wall_time(functools.partial(getattr(each, name), *arguments)) for each in modules
        )
        print(
            f"{name} of {what}: {format_time(ours)}, "
            f"cupyx {format_time(theirs)}, {theirs / ours:.2f}x"
        )


@app.command()
def direct() -> None:
    """Device time of the rows that an FFT wins, with transforms barred on both sides."""
    for row in load.settled(load.read("filters")):
        if row.name in ("image_31", "image_63", "fir_1023", "fir_16383"):
            x, w = (random(shape, "float32")[:, 0] for shape in (row.x_shape, row.w_shape))
            times = device_times(
                {
                    "ours": functools.partial(
                        signal.convolve, x, w, "same", "direct", algo="timed"
                    ),
                    "cupyx": functools.partial(their_signal.convolve, x, w, "same", "direct"),
                }
            )
            print(row.name, *(f"{name} {format_time(each)}" for name, each in times.items()))


@app.command()
def fixed() -> None:
    """Device time of prepared calls, with and without the kernel's spectrum kept."""
    for row in load.settled(load.read("filters")):
        if row.name in ("image_63", "stack_31", "fir_16383"):
            x, w = (random(shape, "float32") for shape in (row.x_shape, row.w_shape))
            prepare = functools.partial(
                make_layer(row, allow_transforms=True).prepare, "forward", x.shape, w.shape, x.dtype
            )
            ways = {"free": prepare(), "fixed": prepare(fixed_w=w)}
            times = timer.compare(
                {name: functools.partial(run, x, w) for name, run in ways.items()}
            )
            print(
                row.name, *(f"{k} {format_time(timer.median(v).device)}" for k, v in times.items())
            )


@app.command()
def plot(output: Path = Path("filters.png")) -> None:
    """Device time against the kernel's size, on a 2048x2048 float32 image."""
    from matplotlib.figure import Figure

    curves: dict[str, dict[int, float]] = {}
    (image,) = (row for row in load.settled(load.read("filters")) if row.name == "image_5")
    for size in (3, 5, 9, 15, 23, 31, 47, 63, 127):
        for name, seconds in device_times(calls_for(replace(image, kernel=(size, size)))).items():
            curves.setdefault("cudnn_select" if name == "ours" else f"cupyx {name}", {})[size] = (
                1e6 * seconds
            )
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.loglog(
            list(curve),
            list(curve.values()),
            "o-",
            label=name,
            linewidth=3 if name == "cudnn_select" else 1.2,
        )
    axes.set_xticks(list(curves["cudnn_select"]), list(map(str, curves["cudnn_select"])))
    axes.set_xticks([], minor=True)
    gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()
    axes.set(
        xlabel="side of the kernel",
        ylabel="device time, µs",
        title=f"A 2048x2048 float32 image on an {gpu}",
    )
    axes.legend(frameon=False)
    figure.savefig(output, dpi=110)
    print(curves)


if __name__ == "__main__":
    app()
