"""The separable filters, first calls and awkward shapes, beside cupyx.scipy, on default settings.

Times are by the wall clock, over repeated calls.
"""

from __future__ import annotations

import functools
import os
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import cupy
import numpy as np
import typer
from cupyx.scipy import ndimage as their_ndimage
from cupyx.scipy import signal as their_signal
from filters import Call, wall_time

from cudnn_select.interop import ndimage, signal
from cudnn_select.text import aligned, format_time

app = typer.Typer(add_completion=False, help=__doc__)

SHAPES = {"picture": (2048, 2048), "volume": (256, 256, 256), "colour": (1080, 1920, 3)}
#: The arguments of each. Those that take `axes` leave a colour picture's channels apart.
FUNCTIONS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "gaussian_filter": ({"sigma": 2}, {"sigma": (2, 2, 0)}),
    "gaussian_filter1d": ({"sigma": 2}, {"sigma": 2, "axis": 1}),
    "gaussian_laplace": ({"sigma": 2}, {"sigma": (2, 2, 0)}),
    "gaussian_gradient_magnitude": ({"sigma": 2}, {"sigma": (2, 2, 0)}),
    "uniform_filter": ({"size": 5}, {"size": (5, 5, 1)}),
    "uniform_filter1d": ({"size": 5}, {"size": 5, "axis": 1}),
    "sobel": ({"axis": 0}, {"axis": 0}),
    "prewitt": ({"axis": -1}, {"axis": 1}),
    "laplace": ({}, {}),
}


def random(shape: tuple[int, ...], dtype: str = "float32") -> Any:
    return cupy.asarray((100 * np.random.default_rng(0).random(shape, "float32")).astype(dtype))


def _times(name: str, *arguments: Any, **options: Any) -> tuple[float, float]:
    modules = (ndimage, their_ndimage) if name in ndimage.OURS else (signal, their_signal)
    name = name.removeprefix("signal.")
    calls = [functools.partial(getattr(each, name), *arguments, **options) for each in modules]
    ours, theirs = (call() for call in calls)
    if ours.dtype.kind == "f" and not abs(ours - theirs).max() < 1e-4 * max(1, abs(theirs).max()):
        raise SystemExit(f"{name} differs from cupyx's")
    return wall_time(calls[0], 10), wall_time(calls[1], 10)


def _table(times: dict[str, tuple[float, float]]) -> None:
    gains = {name: theirs / ours for name, (ours, theirs) in times.items()}
    rows = [(name, *map(format_time, times[name]), f"{gain:.2f}") for name, gain in gains.items()]
    print(aligned([("", "ours", "cupyx", "gain"), *rows], "<>>>"))
    mean = statistics.geometric_mean(gains.values())
    print(f"{mean:.2f} as a geometric mean, {min(gains.values()):.2f} at worst")


@app.command()
def functions(dtype: str = "float32") -> None:
    times = {}
    for kind, shape in SHAPES.items():
        x = random(shape, dtype)
        for name, options in FUNCTIONS.items():
            times[f"{name}, {kind}"] = _times(name, x, **options[kind == "colour"])
    _table(times)


@app.command()
def awkward() -> None:
    long, short = random((10**6,)), random((200_000,))
    picture, patch = random((1024, 1024), "uint8"), random((128, 128), "uint8")
    _table(
        {
            "1,000,000 with 999,800, valid": _times("signal.correlate", long, long[200:], "valid"),
            "200,000 with 20,000, direct": _times(
                "signal.convolve", short, short[:20_000], method="direct"
            ),
            "uint8 1024x1024 with 128x128": _times("signal.convolve", picture, patch, method="fft"),
            "along 3 channels": _times("gaussian_filter1d", random(SHAPES["colour"]), 2),
            "along 31 channels": _times("gaussian_filter1d", random((512, 512, 31)), 2),
        }
    )


def _seconds(call: Call) -> float:
    began = time.perf_counter()
    call()
    cupy.cuda.get_current_stream().synchronize()
    return time.perf_counter() - began


def _peak(call: Call, x: Any) -> float:
    """With its input, over that."""
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        call()
    return 1 + float(pool.total_bytes() / x.nbytes)


@app.command()
def first_calls() -> None:
    """With no kernel compiled."""
    crops = [random((500 + 77 * i, 700 - 13 * i)) for i in range(21)]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CUPY_CACHE_DIR=folder),
    ):
        first, *others = (
            _seconds(functools.partial(ndimage.gaussian_filter, x, 1 + 0.37 * i))
            for i, x in enumerate(crops)
        )
    print(f"a first Gaussian takes {first:.2f} s, and 20 more sizes and sigmas {sum(others):.2f} s")
    for name, x, rest in (
        ("convolve1d", random((3, 4096, 4096)), (random((9,)), 0)),
        ("gaussian_gradient_magnitude", random(SHAPES["volume"]), (2,)),
        ("convolve", random((4096, 4096)), (random((5, 5)),)),
    ):
        calls = (
            functools.partial(getattr(each, name), x, *rest) for each in (ndimage, their_ndimage)
        )
        ours, theirs = (_peak(call, x) for call in calls)
        print(f"a first {name} peaks at {ours:.2f} times its input, and cupyx's at {theirs:.2f}")


if __name__ == "__main__":
    app()
