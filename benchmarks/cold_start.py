"""A model's first steps under `accelerate`, with no choice stored and no kernel compiled."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from typing import Any

import typer
from models import build, race, seconds, set_up
from networks import JOBS

from cudnn_select import Cache
from cudnn_select.interop.torch import accelerate, report

WAYS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "default": lambda model: accelerate(model, cache=Cache(None)),
    "full search": lambda model: accelerate(model, cache=Cache(None), model_budget=None),
}


def main(job: str, show_layers: bool = False) -> None:
    """Eager goes first, so what the default takes is on top of PyTorch's own start."""
    set_up()
    sides = build(JOBS[job], list(WAYS), WAYS)
    with tempfile.TemporaryDirectory() as os.environ["CUPY_CACHE_DIR"]:
        for name, side in sides.items():
            first, second = (seconds(side.step) for _ in range(2))
            print(f"{job}, {name}: the first step takes {first:.1f} s, the second {second:.1f} s")
            seconds(side.step, 12)
        steps = {name: side.step for name, side in sides.items()}
        results = race(steps, "wall"), race({n: s.graph() for n, s in sides.items()}, "graph")
    for way, figures in zip(("wall", "graph"), results, strict=True):
        eager, default, full = (1e3 * figures[name][way] for name in WAYS)
        print(
            f"{way}: eager {eager:.2f} ms, default {default:.2f}, full search {full:.2f}; "
            f"it keeps {(eager - default) / (eager - full):.0%} of the saving"
        )
    for name in list(WAYS)[1:] if show_layers else ():
        print(report(sides[name].model))


if __name__ == "__main__":
    typer.run(main)
