"""A model's convolutions: who runs each, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ...problem import crossed
from ...text import aligned, format_time
from . import private
from .compiler import records
from .compiler.records import Row
from .eager import patches
from .eager.hooks import Hook, hook_of
from .eager.models import require_module
from .eager.routes import MARGIN, Route


class Decision(NamedTuple):
    """Of equal `layers`. `runs` is "ours", "PyTorch", "Inductor" or "rule".

    The times are seconds on the GPU for one of them, or None if they were not measured.
    """

    layers: tuple[str, ...]
    input: str
    runs: str
    pytorch: float | None
    ours: float | None
    remark: str


def _of_route(name: str, route: Route, hook: Hook) -> Row:
    verdicts, rests = route.verdicts, hook.accelerator.rests.get(route.with_gradients, False)
    origins = {each.origin for each in verdicts.values()}
    theirs = sum(each.theirs.device for each in verdicts.values())
    ours = theirs - sum(each.saving for name, each in verdicts.items() if name not in route.theirs)
    objection = route.reason or (
        MARGIN.objection(verdicts.values()) if verdicts else "not measured yet"
    )
    taken = route.run is not None or (route.postponed and not objection)
    if not taken:
        why = objection
    elif rests:
        why = "the step is no faster with us: the host sets its pace"
    else:
        why = ", ".join(f"{k}: {v.remark}" for k, v in verdicts.items() if k not in route.theirs)
        why += "" if route.run else " (from its next call)"
    why += "".join(
        f" ({each})" for each in ("borrowed", "estimated", "disturbed") if each in origins
    )
    times = (theirs, ours) if origins.isdisjoint({"estimated", "failed"}) else (0, 0)
    return Row(
        name, crossed(route.shape), "ours" if taken and not rests else "PyTorch", *times, why
    )


def _eager(model: nn.Module, unreached: str) -> Iterator[Row]:
    """`unreached` says why a layer without a hook is PyTorch's, if it is."""
    for path, module in model.named_modules():
        hook, name = hook_of(module), path or "(model)"
        for shape, rule in hook.rules.held() if hook else ():
            yield Row(name, crossed(shape), "ours", 0, 0, rule)
        if hook and hook.routes.held():
            yield from (_of_route(name, route, hook) for route in hook.routes.held())
        elif unreached and (
            isinstance(module, patches.CONV_LAYER) or (hook and hook.calls_directly)
        ):
            why = hook and f"not measured: {hook.refusal or 'no call on a GPU has reached it'}"
            yield Row(name, "-", "PyTorch", 0, 0, why or unreached)


def decisions(model: nn.Module | None = None) -> list[Decision]:
    """The rows of `report`, as data."""
    if model is not None:
        require_module(model)
    rows = list(records.rows_of(model))
    if model is not None:
        is_compiled = private.uncompiled(model) is not model
        unreached = "not compiled: only calls of forward are" if is_compiled else "not accelerated"
        rows[:0] = _eager(private.uncompiled(model), "" if rows else unreached)
    equal: dict[Row, list[str]] = {}
    for row in rows:
        equal.setdefault(row._replace(layer=""), []).append(row.layer)
    return [
        Decision(tuple(layers), shape, runs, theirs or None, ours or None, remark)
        for (_, shape, runs, theirs, ours, remark), layers in equal.items()
    ]


def _cells(row: Decision) -> tuple[str, ...]:
    first, *others = row.layers
    gain = f"{row.pytorch / row.ours:.2f}x" if row.pytorch and row.ours else "-"
    times = (format_time(each) if each else "-" for each in (row.pytorch, row.ours))
    name = f"{first}(+{len(others)})" if others else first
    return name, row.input, row.runs, *times, gain, row.remark


def _summary(rows: list[Decision]) -> str:
    whole = taken = saved = 0.0
    for row in rows:
        theirs = len(row.layers) * (row.pytorch or 0)
        whole += theirs
        if row.runs == "ours" and row.ours:
            taken, saved = taken + theirs, saved + theirs - len(row.layers) * row.ours
    if not whole:
        return ""
    return (
        f"\nOf the measured convolutions' time on the GPU, we run {taken / whole:.0%}. "
        f"Together they gain {whole / (whole - saved):.2f}x."
    )


def report(model: nn.Module | None = None) -> str:
    """A table of the model's convolutions, with who runs each and why. Times are on the GPU.

    It covers `accelerate` and the back end. Without a model, it has every graph that has run.
    """
    rows, heads = decisions(model), ("layer", "input", "runs", "PyTorch", "ours", "gain", "")
    return aligned([heads, *map(_cells, rows)], "<<<>>><") + _summary(rows)
