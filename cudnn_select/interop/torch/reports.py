"""A table of a model's convolutions: who runs each, and why."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from ...problem import crossed
from ...text import aligned, format_time
from . import private
from .compiler import records
from .compiler.rules.norms import NAME as NORMS_RULE
from .eager import patches
from .eager.hooks import Hook, hook_of
from .eager.models import require_module
from .eager.routes import MARGIN, Route

_Cells = tuple[str, ...]


def _times(theirs: float, ours: float, measured: bool) -> _Cells:
    if not (measured and ours):
        return "-", "-", "-"
    return format_time(theirs), format_time(ours), f"{theirs / ours:.2f}x"


def _of_route(route: Route, hook: Hook) -> _Cells:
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
    why += "".join(f" ({each})" for each in ("borrowed", "estimated") if each in origins)
    times = _times(theirs, ours, origins.isdisjoint({"estimated", "failed"}))
    return crossed(route.shape), "ours" if taken and not rests else "PyTorch", *times, why


def _eager(model: nn.Module, compiled: bool) -> Iterator[_Cells]:
    for name, module in model.named_modules():
        hook = hook_of(module)
        for shape in hook.normalises.held() if hook else ():
            yield name or "(model)", crossed(shape), "ours", "-", "-", "-", NORMS_RULE
        if hook and hook.routes.held():
            for route in hook.routes.held():
                yield name or "(model)", *_of_route(route, hook)
        elif not compiled and (
            isinstance(module, patches.CONV_LAYER) or (hook and hook.calls_directly)
        ):
            why = "not measured: no call on a GPU has reached it" if hook else "not accelerated"
            yield name or "(model)", "-", "PyTorch", "-", "-", "-", why


def report(model: nn.Module | None = None) -> str:
    """A table of the model's convolutions, with who runs each and why. Times are on the GPU.

    It covers `accelerate` and the back end. Without a model, it has everything that was compiled.
    """
    if model is not None:
        require_module(model)
    rows: list[_Cells] = [
        (layer, shape, runs, *_times(theirs, ours, True), remark)
        for layer, shape, runs, theirs, ours, remark in records.rows_of(model)
    ]
    if model is not None:
        rows[:0] = _eager(private.uncompiled(model), bool(rows))
    return aligned([("layer", "input", "runs", "PyTorch", "ours", "gain", ""), *rows], "<<<>>><")
