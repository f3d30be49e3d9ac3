"""Draws the speed-ups in files that `versus_pytorch.py --output` wrote. It needs no GPU."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from cudnn_select.cli.plot import new_figure, ratio_axis

MARKERS = {"forward": "o", "backward_data": "s", "backward_filter": "^"}
COLOURS = {"forward": "#0072b2", "backward_data": "#d55e00", "backward_filter": "#009e73"}


def main(
    results: list[Path], output: Annotated[Path, typer.Option()] = Path("speedup.png")
) -> None:
    runs = [run for path in results for run in json.loads(path.read_text())]
    rows = [row for run in runs for row in run["rows"]]
    names = list(dict.fromkeys(row["name"] for row in rows))
    for row in rows:
        row["speedup"] = row["device"]["torch"] / row["device"]["ours"]
    figure = new_figure(output, 1.5 + 4 * len(runs), 1.3 + 0.21 * len(names))
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for axes, run in zip(panels, runs, strict=True):
        for pass_, marker in MARKERS.items():
            found = [row for row in run["rows"] if row["pass"] == pass_]
            points = [row["speedup"] for row in found], [names.index(row["name"]) for row in found]
            axes.scatter(
                *points, label=pass_, marker=marker, color=COLOURS[pass_], s=24, alpha=0.85
            )
        ratio_axis(axes, min(row["speedup"] for row in rows), max(row["speedup"] for row in rows))
        axes.set_title(
            f"{Path(run['workload']).stem}, {run['config'].replace(':', ' ')}", fontsize=10
        )
    panels[0].set_yticks(range(len(names)), names, parse_math=False, fontsize=9)
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    panels[-1].legend(fontsize=9, loc="center right", framealpha=1)
    figure.supxlabel(
        f"times as fast as PyTorch with cudnn.benchmark, {runs[0]['gpu']}", fontsize=10
    )
    figure.savefig(output)


if __name__ == "__main__":
    typer.run(main)
