"""First calls, changing shapes, threads, scarce memory and determinism.

Each command is one measurement; those that compare processes start their own.
"""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cupy
import first_calls
import numpy as np
import typer

from cudnn_select import Cache, Conv2d
from cudnn_select.cli.exercise import Exercise, make_layer, prepare
from cudnn_select.dtypes import tolerance
from cudnn_select.runtime import memory
from cudnn_select.text import format_size
from cudnn_select.tuning.search import timer
from cudnn_select.workloads import load
from cudnn_select.workloads.layer import Layer

app = typer.Typer(add_completion=False)
app.add_typer(first_calls.app)
ARRAY_SIDE = 200


def layers(workload: str, dtype: str = "float16", layout: str = "NHWC") -> list[Layer]:
    return load.settled(load.read(workload), dtype=dtype, layout=layout)


def alexnet() -> Layer:
    return next(layer for layer in layers("irregular") if layer.name == "alexnet_conv1")


def in_new_process(*arguments: object) -> Any:
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def device_time(call: timer.Work) -> float:
    return timer.median(timer.compare({0: call})[0]).device


@app.command(hidden=True)
def first_forwards(cache: Path) -> None:
    rows, choices = layers("resnet50"), Cache(cache)
    arrays = [
        [cupy.zeros(shape, row.dtype) for shape in (row.x_shape, row.w_shape)] for row in rows
    ]
    cupy.cuda.Device().synchronize()
    began = time.perf_counter()
    convs = [make_layer(row, cache=choices) for row in rows]
    for conv, (x, w) in zip(convs, arrays, strict=True):
        conv(x, w)
    cupy.cuda.Device().synchronize()
    seconds = time.perf_counter() - began
    found = [
        prepare(c, row, p).choice for c, row in zip(convs, rows, strict=True) for p in row.passes
    ]
    sources = [choice.source for choice in found + [conv.choice() for conv in convs]]
    print(json.dumps([seconds, len(found), sum(source != "stored" for source in sources)]))


@app.command()
def restart(cache: Path | None = None) -> None:
    """A second process's first forward calls on ResNet-50, loading cuDNN included."""
    with tempfile.TemporaryDirectory() as folder:
        choices = Cache(cache or folder)
        for row in layers("resnet50"):
            for pass_ in row.passes:
                prepare(make_layer(row, cache=choices), row, pass_)
        seconds, count, unstored = in_new_process("first-forwards", choices.path)
    print(
        f"23 first forward calls: {seconds:.2f} s; of {count} choices, {unstored} were not stored"
    )


def changing_inputs(count: int) -> Iterator[Any]:
    """Images of `count` different sizes, in a fixed random order, as views of one buffer."""
    sides = range(32, ARRAY_SIDE)
    sizes = np.random.default_rng(0).permutation(list(itertools.product(sides, sides)))[:count]
    buffer = cupy.ones(4 * ARRAY_SIDE**2 * 32, "float16")
    for height, width in sizes.tolist():
        yield buffer[: 4 * height * width * 32].reshape(4, height, width, 32)


@app.command(hidden=True)
def one_run(algo: str, sizes: int, folder: Path) -> None:
    cache = Cache(folder)
    conv, w = (
        Conv2d(padding=1, layout="NHWC", algo=algo, cache=cache),
        cupy.ones((32, 3, 3, 32), "float16"),
    )
    recurring = Exercise(alexnet(), "forward").call(make_layer(alexnet(), algo=algo, cache=cache))
    cupy.cuda.Device().synchronize()
    began = time.perf_counter()
    for x in changing_inputs(sizes):
        conv(x, w)
        recurring()
        cupy.cuda.Device().synchronize()  # as a server that returns each answer would
    print(json.dumps([time.perf_counter() - began, device_time(recurring)]))


@app.command()
def adaptive(sizes: int = 2000) -> None:
    """Each size once, with alexnet_conv1 after each, under "heuristic" and "adaptive"."""
    timed = device_time(
        Exercise(alexnet(), "forward").call(make_layer(alexnet(), cache=Cache(None)))
    )
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            in_new_process("one-run", algo, sizes, folder) for algo in ("heuristic", "adaptive")
        ]
    (base, before), (total, after) = runs
    print(f"{sizes} sizes: heuristic {base:.2f} s, adaptive {total:.2f} s, {total / base:.2f}x")
    print(
        f"alexnet_conv1 at the end: heuristic {before * 1e6:.0f} us, adaptive {after * 1e6:.0f} "
        f"us, "
        f"timed {timed * 1e6:.0f} us; adaptive takes {after / timed:.2f}x of timed"
    )


def host_mib() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def gpu_mib() -> int:
    """This process's GPU memory, or the whole device's where the driver does not name it."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    ours = [line.split(",")[1].strip() for line in lines if line.startswith(f"{os.getpid()},")]
    free, total = memory.free_and_total()
    return int(ours[0]) if ours and ours[0].isdigit() else (total - free) >> 20


@app.command()
def growth(sizes: int = 20000) -> None:
    """Host and GPU memory while "adaptive" sees ever more sizes."""
    conv = Conv2d(padding=1, layout="NHWC", algo="adaptive", cache=Cache(None))
    w = cupy.ones((32, 3, 3, 32), "float16")
    for seen, x in enumerate(changing_inputs(sizes), 1):
        conv(x, w)
        if seen % (sizes // 8) == 0:
            pool = cupy.get_default_memory_pool().total_bytes()
            print(
                f"{seen:6} sizes: host {host_mib():.1f} MiB, GPU {gpu_mib()} MiB, "
                f"of which the pool {pool / 2**20:.0f} MiB"
            )


@app.command()
def threads(count: int = 8, calls: int = 1000) -> None:
    """Threads on their own streams share one layer, and every result is checked."""
    layer = next(layer for layer in layers("irregular") if layer.name == "speech_conv1")
    conv = make_layer(layer, cache=Cache(None))

    def work(seed: int) -> int:
        with cupy.cuda.Stream(non_blocking=True):
            exercise, wrong = Exercise(layer, "forward", seed), 0
            call = exercise.call(conv)
            for _ in range(calls):
                exercise.reset()
                wrong += not exercise.error(call()) < tolerance("float16", False)
            return wrong

    with ThreadPoolExecutor(count) as pool:
        print(f"{count} threads, {calls} calls each: {sum(pool.map(work, range(count)))} wrong")


@app.command()
def brief_threads(count: int = 1500) -> None:
    """Host memory while one thread after another makes a single call and ends."""
    conv, x, w = Conv2d(padding=1), cupy.ones((1, 8, 8, 8), "f"), cupy.ones((8, 8, 3, 3), "f")
    for ended in range(1, count + 1):
        thread = threading.Thread(target=conv, args=(x, w))
        thread.start()
        thread.join()
        if ended % (count // 5) == 0:
            print(f"{ended:5} threads: host {host_mib():.1f} MiB")


@app.command()
def scarce(
    spare_mib: int = 64, dtype: str = "float32", layout: str = "NCHW", cache: Path | None = None
) -> None:
    """ResNet-50 with the GPU full but for `spare_mib`, after each layer's inputs and output."""
    right, total, largest, choices = 0, 0, 0, Cache(cache)
    Conv2d(algo="heuristic")(*[cupy.ones((1, 1, 1, 1), dtype)] * 2)  # the handle needs memory too
    ballast = [cupy.cuda.Memory(memory.free_and_total()[0] - 2**31)]
    warnings.simplefilter("ignore")
    for layer in layers("resnet50", dtype, layout):
        for pass_ in layer.passes:
            memory.release_spare()  # or the new arrays would split a block, and hide its rest
            exercise, conv = (
                Exercise(layer, pass_),
                make_layer(layer, allow_tf32=True, cache=choices),
            )
            memory.release_spare()
            ballast.append(cupy.cuda.Memory(memory.free_and_total()[0] - spare_mib * 2**20))
            result = exercise.call(conv)()
            cupy.cuda.Device().synchronize()
            ballast.pop()
            right += exercise.error(result) < tolerance(dtype, True)
            total, largest = total + 1, max(largest, conv.choice(pass_).workspace)
            del exercise, result
    print(
        f"{right} of {total} passes right with {spare_mib} MiB free; most workspace "
        f"{format_size(largest)}"
    )


@app.command()
def determinism(workload: str = "resnet50", cache: Path | None = None) -> None:
    """What deterministic=True costs against the timed choice, summed over a workload."""
    totals, choices = {False: 0.0, True: 0.0}, Cache(cache)
    for layer in layers(workload):
        for pass_ in layer.passes:
            exercise = Exercise(layer, pass_)
            calls = {
                on: exercise.call(make_layer(layer, deterministic=on, cache=choices))
                for on in totals
            }
            for on, runs in timer.compare(calls, 3).items():
                totals[on] += layer.count * timer.median(runs).device
    print(
        f"{workload}: deterministic takes {totals[True] / totals[False]:.2f}x the timed choices' "
        f"time"
    )


if __name__ == "__main__":
    app()
