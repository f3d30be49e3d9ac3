"""Two cases of the back end's rules that whole models do not show."""

from __future__ import annotations

import statistics

import torch
import torch.nn.functional as F
import typer
from models import ROUNDS, build, seconds, set_up
from networks import JOBS
from torch import Tensor

from cudnn_select.interop.torch import backend
from cudnn_select.text import format_time
from cudnn_select.tuning.search import timer

app = typer.Typer(add_completion=False, help=__doc__)


def sliced(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.conv1d(x, w, bias, padding=3, groups=len(w))[..., : x.shape[-1]])


def padded(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.conv1d(F.pad(x, (3, 0)), w, bias, groups=len(w)))


def shifts(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    terms = (F.pad(x, (3 - i, i - 3)) * w[..., i] for i in range(4))
    return F.silu(sum(terms, bias[:, None]))


@app.command()
def causal() -> None:
    """Device time of a causal depthwise Conv1d with SiLU, in the ways that it can be written."""
    shapes = (8, 2048, 2048), (2048, 1, 4), (2048,)
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    sides = {f"{f.__name__}, Inductor": torch.compile(f) for f in (sliced, padded, shifts)}
    sides |= {f"{f.__name__}, ours": torch.compile(f, backend=backend()) for f in (sliced, padded)}
    expected = shifts(*(each.float() for each in inputs))
    for name, side in sides.items():
        if not (side(*inputs) - expected).norm() < 0.01 * expected.norm():
            raise SystemExit(f"{name} gives another result")
    calls = {name: lambda side=side: side(*inputs) for name, side in sides.items()}
    for name, runs in timer.compare(calls, 9).items():
        print(f"{name:18}{format_time(timer.median(runs).device)}")


@app.command()
def short_batch(job: str = "resnet50") -> None:
    """Steps of a compiled model by the wall clock, before and after one short batch."""
    set_up()
    (side,) = build(JOBS[job], ["backend"]).values()
    full, short = side.x, side.x[: len(side.x) * 3 // 5]
    for name, side.x in {"full": full, "short": short, "full again": full}.items():
        first = seconds(side.step)
        usual = statistics.median(seconds(side.step, 5) for _ in range(ROUNDS))
        print(f"{name:12}{1e3 * usual:.2f} ms, after a first step of {first:.2f} s")


if __name__ == "__main__":
    app()
