"""Whole steps of whole models: eager, `accelerate`, Inductor and our back end, side by side.

Run it twice: the first steps of the second run are those of a process that finds all stored.
"""

from __future__ import annotations

import copy
import gc
import itertools
import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from decoders import WanStep
from networks import JOBS, MAIN, OTHERS, Job

from cudnn_select.interop.torch import accelerate, backend, report
from cudnn_select.text import aligned

SIDES: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "accelerate": lambda model: accelerate(model, model_budget=None),
    "inductor": torch.compile,
    "backend": lambda model: torch.compile(model, backend=backend()),
}
ORDERS = {4: torch.channels_last, 5: torch.channels_last_3d}
PEERS = {"accelerate": "eager", "backend": "inductor"}
LOSS_SCALE = 1024  # keeps float16 gradients out of the subnormal range
WARM_UP, ROUNDS, ROUND = 60, 15, 0.03  # steps, and rounds of about so many seconds

Figures = dict[str, float]


def seconds(step: Callable[[], object], count: int = 1) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


class Side:
    def __init__(self, model: Any, x: torch.Tensor, job: Job) -> None:
        self.model, self.x, self.job = model, x, job
        self.optimiser = torch.optim.SGD(model.parameters(), lr=1e-6 / LOSS_SCALE)
        self.results: list[torch.Tensor] = []
        self.figures: Figures = {}
        self.own_bytes = sum(each.nbytes for each in (x, *model.parameters()))

    def step(self, keep: bool = False) -> None:
        trains = self.job.trains
        with (
            torch.set_grad_enabled(trains),
            torch.autocast("cuda", enabled=trains and not self.job.in_float32),
        ):
            y = self.model(self.x)
        self.results = [y.detach()] * keep
        if trains:
            y.backward(self.gradient(y))
            self.results += [each.grad for each in self.model.parameters() if keep]
            self.optimiser.step()
            self.optimiser.zero_grad()

    def gradient(self, y: torch.Tensor) -> torch.Tensor:
        """That of a mean squared error from 1, in one kernel."""
        scale = min(1, LOSS_SCALE * 8 / y.numel())
        return torch.rsub(y.detach(), -scale, alpha=-scale)

    def first_step(self) -> None:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.figures["first"] = seconds(lambda: self.step(keep=True))
        self.figures["peak"] = torch.cuda.max_memory_allocated() - before + self.own_bytes
        self.kept = [
            torch.cat([t.flatten().float() for t in part]).cpu()
            for part in (self.results[:1], self.results[1:])
            if part
        ]

    def later_step(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() - self.own_bytes
        self.step()
        self.figures["later peak"] = torch.cuda.max_memory_allocated() - before

    def graph(self) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            self.step()
        return graph.replay


def race(steps: Mapping[str, Callable[[], None]], way: str) -> dict[str, Figures]:
    """A gain is taken within each round, since the host's speed drifts."""
    counts = {name: max(3, round(ROUND / seconds(step, 2))) for name, step in steps.items()}
    rounds = [
        {name: seconds(step, counts[name]) for name, step in steps.items()} for _ in range(ROUNDS)
    ]
    figures = {name: {way: statistics.median(each[name] for each in rounds)} for name in steps}
    for ours, theirs in PEERS.items():
        if ours in steps and theirs in steps:
            figures[ours][f"{way} gain"] = statistics.median(
                each[theirs] / each[ours] for each in rounds
            )
    return figures


def build(
    job: Job, names: list[str], ways: Mapping[str, Callable[[Any], Any]] = SIDES
) -> dict[str, Side]:
    torch.manual_seed(0)
    dtype = torch.float32 if job.trains else job.dtype
    model, x = job.build().to("cuda", dtype), torch.rand(job.shape, device="cuda", dtype=dtype)
    if x.dim() > 3 and not job.in_float32:
        for tensor in (x, *model.parameters()):  # Wan has layers of both ranks
            tensor.data = tensor.to(memory_format=ORDERS.get(tensor.dim(), torch.preserve_format))
    model = model if job.trains else model.eval()
    if isinstance(model, WanStep):
        model.prime(x)
    return {name: Side(ways[name](copy.deepcopy(model)), x, job) for name in names}


def start(sides: dict[str, Side]) -> None:
    for side in sides.values():
        side.first_step()
        compared = zip(("output", "gradients"), side.kept, sides["eager"].kept, strict=False)
        for what, ours, theirs in compared:
            side.figures[what] = float((ours - theirs).norm() / theirs.norm())


def measure(sides: dict[str, Side]) -> dict[str, Figures]:
    for name, side in sides.items():
        seconds(side.step, WARM_UP if name == "accelerate" else 12)
        side.later_step()
    wall = race({name: side.step for name, side in sides.items()}, "wall")
    graphs = race({name: side.graph() for name, side in sides.items()}, "graph")
    return {name: side.figures | wall[name] | graphs[name] for name, side in sides.items()}


def table(results: dict[str, dict[str, Figures]]) -> str:
    rows: list[tuple[str, ...]] = [
        (
            "",
            "",
            "wall, ms",
            "gain",
            "graph, ms",
            "gain",
            "first, s",
            "its peak, MiB",
            "later",
            "output",
            "gradients",
        )
    ]
    for job, sides in results.items():
        for name, f in sides.items():
            cells = [
                cell
                for way in ("wall", "graph")
                for cell in (
                    f"{1e3 * f[way]:.2f}",
                    f"{f[way + ' gain']:.3f}" if name in PEERS else "",
                )
            ]
            errors = (f"{f[what]:.1e}" if what in f else "" for what in ("output", "gradients"))
            peaks = (f"{f[what] / 2**20:.0f}" for what in ("peak", "later peak"))
            rows.append((job, name, *cells, f"{f['first']:.2f}", *peaks, *errors))
    lines = [aligned(rows, "<<>>>>>>>>>")]
    for jobs, (ours, theirs) in itertools.product((MAIN, OTHERS), PEERS.items()):
        if all(ours in results.get(job, ()) and theirs in results[job] for job in jobs):
            for way in ("wall", "graph"):
                gains = (results[job][ours][f"{way} gain"] for job in jobs)
                mean = statistics.geometric_mean(gains)
                lines.append(f"{ours} over {theirs}, {way}, {len(jobs)} models: {mean:.3f}")
    return "\n".join(lines)


def is_near_eager(figures: Figures, inductors: Figures) -> bool:
    """Deep models with random weights magnify any rounding, Inductor's too."""
    return all(
        figures.get(what, 0) < max(least, 1.5 * inductors.get(what, 0))
        for what, least in (("output", 0.02), ("gradients", 0.05))
    )


def set_up() -> None:
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


def main(
    jobs: Annotated[list[str] | None, typer.Argument(help=", ".join(JOBS))] = None,
    compiled: Annotated[bool, typer.Option(help="Else only the two eager sides run.")] = True,
    show_layers: bool = False,
    output: Annotated[Path | None, typer.Option(help="A JSON file for the figures.")] = None,
) -> None:
    set_up()
    if compiled:  # so that neither side's first step pays for starting the compiler
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device="cuda"))
    results = {}
    for job in jobs or MAIN:
        torch.compiler.reset()
        start(sides := build(JOBS[job], list(SIDES)[: 4 if compiled else 2]))
        results[job] = measure(sides)
        for name in PEERS.keys() & sides.keys() if show_layers else ():
            print(report(sides[name].model))
    print(table(results))
    if output:
        output.write_text(json.dumps(results))
    apart = [
        f"{job} under {name}"
        for job, sides in results.items()
        for name, f in sides.items()
        if not is_near_eager(f, sides.get("inductor", {}))
    ]
    if apart:
        hint = "" if compiled else "; without --no-compiled, Inductor's error sets the limit"
        raise SystemExit(f"these differ from eager PyTorch: {', '.join(apart)}{hint}")


if __name__ == "__main__":
    typer.run(main)
