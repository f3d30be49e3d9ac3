"""Draws a comparison: how much longer each method takes than the timed choice."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, InstallationError
from ..problem import PASSES
from ..workloads.layer import Layer
from .comparison import METHODS, Row

_MOST_LAYERS = 40
_STYLES = {
    "classic_get": {"marker": "x", "color": "#999999", "s": 22},
    "classic_find": {"marker": "+", "color": "#e69f00", "s": 40},
    "heuristic": {"marker": "o", "color": "#0072b2", "s": 26},
}


def new_figure(path: Path, width: float = 8, height: float = 4.5) -> Any:
    """A figure that needs no display, once it is known that it can be saved as `path`."""
    try:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure
    except ImportError:
        raise InstallationError("plots need `pip install matplotlib`") from None
    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    if path.suffix[1:].lower() not in FigureCanvasAgg(figure).get_supported_filetypes():
        raise ArgumentError(f"cannot draw {path}: end its name in .png, .svg or .pdf")
    return figure


def ratio_axis(axes: Any, low: float, high: float) -> None:
    """A logarithmic x axis of ratios, labelled in plain numbers."""
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256]
    ticks = [0.8, 1, 1.25, 1.5, 2] if high < 2.5 and low > 0.6 else ticks
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlim(min(low, 1) / 1.15, max(high, 1) * 1.15)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    axes.axvline(1, color="black", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    rows = [row for row in rows if row.time("timed")]
    weights: dict[Layer, float] = {}
    for row in rows:
        weights[row.layer] = weights.get(row.layer, 0) + row.layer.count * (
            row.time("heuristic") or 0
        )
    heaviest = set(sorted(weights, key=weights.__getitem__, reverse=True)[:_MOST_LAYERS])
    places = {layer: y for y, layer in enumerate(layer for layer in weights if layer in heaviest)}
    passes = [pass_ for pass_ in PASSES if any(row.pass_ == pass_ for row in rows)]
    points = {
        (pass_, method): [
            ((row.time(method) or 0) / (row.time("timed") or 1), places[row.layer])
            for row in rows
            if row.pass_ == pass_ and row.layer in places and row.time(method)
        ]
        for pass_ in passes
        for method in _STYLES
    }
    ratios = [ratio for found in points.values() for ratio, _ in found] or [1]
    figure = new_figure(path, 3.5 + 2.4 * len(passes), 1.9 + 0.24 * len(places))
    panels = figure.subplots(1, len(passes), sharey=True, squeeze=False)[0]
    for axes, pass_ in zip(panels, passes, strict=True):
        for method, style in _STYLES.items():
            xs, ys = ([point[i] for point in points[pass_, method]] for i in (0, 1))
            axes.scatter(xs, ys, label=METHODS[method], **style)
        ratio_axis(axes, min(ratios), max(ratios))
        axes.set_title(pass_, fontsize=10)
    names = [layer.name if len(layer.name) <= 32 else "..." + layer.name[-29:] for layer in places]
    panels[0].set_yticks(range(len(places)), names, parse_math=False, fontsize=9)
    panels[0].set_ylim(len(places) - 0.4, -0.6)
    cut = f" (the {_MOST_LAYERS} slowest layers)" * (len(weights) > _MOST_LAYERS)
    figure.suptitle(title + cut, parse_math=False, fontsize=11)
    figure.supxlabel("device time as a multiple of the timed choice's", fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path)
