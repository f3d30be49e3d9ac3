"""Workloads beside PyTorch with cudnn.benchmark = True, in one run, through the public calls.

python benchmarks/versus_pytorch.py resnet50 irregular --config float16:NHWC --config tf32:NCHW
"""

from __future__ import annotations

import itertools
import json
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import peer
import torch
import typer

from cudnn_select import Cache, CudnnSelectError
from cudnn_select.cli.exercise import Exercise, make_layer
from cudnn_select.dtypes import tolerance
from cudnn_select.lowlevel.library import version_text
from cudnn_select.policy import Policy
from cudnn_select.problem import Pass
from cudnn_select.tuning.search import timer
from cudnn_select.workloads import load
from cudnn_select.workloads.layer import Layer

Row = dict[str, Any]
SETS = 8  # of arrays, as a network has several layers of one shape
WARM_UP = 10 * SETS  # calls, by which addresses that recur are replayed
LAX_CHOICES = Cache(None)


class Extras(NamedTuple):
    """What is timed beside the device time with a warm L2 cache."""

    cold: bool
    host: bool
    lax: bool
    sustained: Collection[str]  # the rows whose forward pass is also timed under load


def rotating(calls: list[Callable[[], object]]) -> Callable[[], object]:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def device_times(calls: dict[str, Callable[[], object]], cold: bool) -> dict[str, float]:
    return {
        name: timer.median(runs).device for name, runs in timer.compare(calls, 5, cold=cold).items()
    }


def under_load(call: Callable[[], object], seconds: float) -> float:
    """Its time over half a second, once it has run for a whole one and met the power limit."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]  # type: ignore[no-untyped-call]
    count = round(0.5 / seconds)
    for calls, mark in zip((2 * count, count), marks, strict=True):
        for _ in range(calls):
            call()
        mark.record()
    marks[1].synchronize()
    return float(marks[0].elapsed_time(marks[1]) / 1e3 / count)


def measure(
    layer: Layer, pass_: Pass, policy: Policy, extras: Extras, algo: str, cache: Cache
) -> Row:
    conv = make_layer(layer, policy, algo=algo, cache=cache)
    sets = [Exercise(layer, pass_, i) for i in range(SETS if extras.host else 1)]
    calls: dict[str, list[Callable[[], object]]] = {
        "torch": [peer.torch_call(each) for each in sets],
        "ours": [each.call(conv, allocate=True) for each in sets],
        "ours_out": [each.call(conv) for each in sets],
    }
    began = time.perf_counter()
    result = calls["ours"][0]()
    row: Row = {"name": layer.name, "pass": pass_, "count": layer.count}
    row |= {"first_call": time.perf_counter() - began, "choice": conv.choice(pass_).name}
    row["error"] = sets[0].error(result)
    row["difference"] = peer.difference(peer.as_tensor(sets[0], result), calls["torch"][0]())
    allowed = tolerance(sets[0].problem.dtype, policy.allow_tf32)
    if policy.allow_transforms:
        row["over_direct"] = peer.error_over_pytorchs(sets[0], result)
    row["right"] = row["error"] < allowed and row["difference"] < 2 * allowed
    del result
    sides = {name: calls[name][0] for name in ("torch", "ours")}
    if extras.lax:  # with a cache of its own, so that neither search borrows from the other
        lax = make_layer(layer, policy, algo=algo, cache=LAX_CHOICES, strict_nan=False)
        sides["lax"] = sets[0].call(lax, allocate=True)
    for _ in range(WARM_UP // SETS):
        for name in sides.keys() - {"torch"}:
            sides[name]()
    row["device"] = device_times(sides, False)
    if extras.lax:
        row["lax_choice"] = lax.choice(pass_).name
    if layer.name in extras.sustained and pass_ == "forward":
        row["sustained"] = {name: under_load(sides[name], row["device"][name]) for name in sides}
    if extras.cold:
        row["cold"] = device_times(sides, True)
    row["host"] = (
        host_times(calls, 4 if row["device"]["torch"] < 1e-3 else 2) if extras.host else {}
    )
    row["ranking"] = list(map(asdict, conv.choice(pass_).ranking))
    return row


def host_times(calls: dict[str, list[Callable[[], object]]], rounds: int) -> dict[str, float]:
    turns = {name: rotating(each) for name, each in calls.items()}
    for _ in range(WARM_UP):
        turns["ours"](), turns["ours_out"]()
    expected = timer.Timing(0, 30e-6)
    runs = timer.shuffled_rounds(
        turns, rounds, lambda name: timer.burst(turns[name], expected, 1, 2 * SETS)
    )
    return {name: timer.median(each[1:]).host for name, each in runs.items()}


def speedup(row: Row, kind: str = "device") -> float:
    return float(row[kind]["torch"] / row[kind]["ours"])


def show(row: Row) -> None:
    times = row["device"]["torch"], row["device"]["ours"], *row["host"].values()
    torch_us, ours_us, *host = (seconds * 1e6 for seconds in times)
    print(
        f"{row['name']:18} {row['pass']:15} {torch_us:8.1f} {ours_us:8.1f} {speedup(row):6.2f}x "
        f"{row['device']['ours'] / row['floor']:6.1f}x "
        + "".join(f"{us:6.1f}" for us in host)
        + f" {row['error']:8.1e} {row['choice'].partition(':')[0]}"
        + ("" if row["right"] else "  WRONG"),
        flush=True,
    )


def summarise(rows: list[Row]) -> None:
    for pass_ in dict.fromkeys(row["pass"] for row in rows):
        gains = [speedup(row) for row in rows if row["pass"] == pass_]
        mean = statistics.geometric_mean(gains)
        print(f"{pass_}: geometric mean {mean:.3f}x; worst {min(gains):.2f}x")
    for row in (row for row in rows if "sustained" in row):
        theirs, ours = (1e6 * row["sustained"][side] for side in ("torch", "ours"))
        print(f"{row['name']} under load: {theirs:.1f} us, ours {ours:.1f}, {theirs / ours:.2f}x")
    for kind in ("device", "cold") if "cold" in rows[0] else ("device",):
        theirs, ours = (sum(r["count"] * r[kind][side] for r in rows) for side in ("torch", "ours"))
        mean = statistics.geometric_mean(speedup(row, kind) for row in rows)
        worst = min(rows, key=lambda row: speedup(row, kind))
        print(
            f"{'cold' if kind == 'cold' else 'warm'} L2: summed {theirs * 1e6:.0f} us against our "
            f"{ours * 1e6:.0f} us, {theirs / ours:.3f}x; geometric mean {mean:.3f}x; "
            f"worst {speedup(worst, kind):.2f}x ({worst['name']} {worst['pass']})"
        )
    if "lax" in rows[0]["device"]:
        costs = {
            f"{row['name']} {row['pass']}": row["device"]["ours"] / row["device"]["lax"]
            for row in rows
        }
        dearest = max(costs, key=costs.__getitem__)
        print(
            f"over strict_nan=False: geometric mean {statistics.geometric_mean(costs.values()):.3f}"
            f"; at most {costs[dearest]:.2f} ({dearest})"
        )
    if forward := [row["host"] for row in rows if row["pass"] == "forward" and row["host"]]:
        theirs, ours, out = (
            statistics.median(host[side] for host in forward) for side in forward[0]
        )
        print(
            f"host time of a forward call, median: PyTorch {theirs * 1e6:.1f} us, ours "
            f"{ours * 1e6:.1f} us ({ours / theirs:.2f}), with out= {out * 1e6:.1f} us "
            f"({out / theirs:.2f})"
        )
    if "over_direct" in rows[0]:
        ratio = max(row["over_direct"] for row in rows)
        print(f"error of the whole result over PyTorch's: at most {ratio:.2f}")
    furthest = sorted(rows, key=lambda row: row["floor"] / row["device"]["ours"])[:5]
    ratios = (f"{r['name']} {r['pass']} {r['device']['ours'] / r['floor']:.1f}x" for r in furthest)
    print("furthest from the limit:", ", ".join(ratios))
    print(
        f"right: {sum(row['right'] for row in rows)} of {len(rows)}; largest error "
        f"{max(row['error'] for row in rows):.1e}; first call, with tuning and compiling: "
        f"{statistics.mean(row['first_call'] for row in rows):.2f} s on average, "
        f"{max(row['first_call'] for row in rows):.2f} s at most\n",
        flush=True,
    )


def main(
    workloads: Annotated[list[str], typer.Argument(help="Built-in names or files.")],
    config: Annotated[
        list[str] | None,
        typer.Option(
            help="DTYPE:LAYOUT, with tf32 as a dtype. Default: float16:NHWC and tf32:NCHW."
        ),
    ] = None,
    algo: str = "timed",
    time_budget: float = 1.0,
    allow_transforms: bool = False,
    cold: Annotated[bool, typer.Option(help="Also time with a cold L2 cache.")] = False,
    host: Annotated[bool, typer.Option(help="Also time the host.")] = True,
    lax: Annotated[bool, typer.Option(help="Also search and time with strict_nan=False.")] = False,
    sustained: Annotated[
        list[str] | None, typer.Option(help="Also time this row's forward pass under load.")
    ] = None,
    cache: Annotated[Path | None, typer.Option(help="Keep choices here; else tune afresh.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write every figure as JSON.")] = None,
) -> None:
    results, failed, choices = [], False, Cache(cache)
    extras = Extras(cold, host, lax, sustained or ())
    for setting, workload in itertools.product(config or ["float16:NHWC", "tf32:NCHW"], workloads):
        precision, _, layout = setting.partition(":")
        tf32 = precision == "tf32"
        dtype, policy = (
            "float32" if tf32 else precision,
            Policy(allow_tf32=tf32, time_budget=time_budget, allow_transforms=allow_transforms),
        )
        peer.configure(tf32)
        limits, gpu = peer.Limits.measure(dtype, tf32), torch.cuda.get_device_name()
        print(
            f"{workload}, {precision} {layout}, {algo}: {gpu}, cuDNN {version_text()}, PyTorch "
            f"{torch.__version__}\nmeasured limits: copy {limits.bandwidth / 1e9:.0f} GB/s, matrix "
            f"{limits.matrix_rate / 1e12:.0f} TFLOP/s, plain float32 {limits.plain_rate / 1e12:.0f}"
            f" TFLOP/s\n{'':34}   device us: PyTorch, ours; speed-up; over the limit; "
            "host us: PyTorch, ours, with out=; error"
        )
        rows = []
        for layer in load.settled(load.read(workload), dtype=dtype, layout=layout or "NCHW"):
            for pass_ in layer.passes:
                try:
                    row = measure(layer, pass_, policy, extras, algo, choices)
                except CudnnSelectError as error:
                    print(f"{layer.name:18} {pass_:15} FAILED: {error}")
                    failed = True
                    continue
                rows.append(row | {"floor": limits.floor(layer.problem(pass_))})
                show(rows[-1])
        if rows:
            summarise(rows)
        failed |= not all(row["right"] for row in rows)
        results.append(
            {"workload": workload, "config": setting, "algo": algo, "gpu": gpu, "rows": rows}
        )
        if output:
            output.write_text(json.dumps(results))
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
