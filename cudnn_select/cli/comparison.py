"""Measures one pass of one layer under each way of choosing."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from ..dtypes import tolerance
from ..errors import CudnnSelectError, InstallationError
from ..lowlevel import DeviceProfile
from ..policy import BARRED_TRANSFORM
from ..problem import Pass
from ..program.steps import TRANSFORMS
from ..tuning.choice import WRONG, Choice, Trial
from ..tuning.search import timer
from ..workloads.fields import format_layer
from ..workloads.layer import Layer
from . import offline
from .exercise import Exercise, make_layer
from .options import Rules
from .output import one_line

#: Each method's key in CSV and JSON, and its label.
METHODS = {
    "classic_get": "classic Get",
    "classic_find": "classic Find",
    "heuristic": "heuristic",
    "timed": "timed",
}
_ALGOS = {"classic_get": "classic:get", "classic_find": "classic:find", "heuristic": "heuristic"}
_LEAST_NOISE = 0.02  # how far two timings of one kernel lie apart, as a share of its time


@dataclass
class Result:
    choice: Choice
    error: float | None = None  # relative, against float64
    runs: list[timer.Burst] = field(default_factory=list)

    @property
    def time(self) -> float | None:
        return timer.median(self.runs).device if self.runs else None

    @property
    def wrong_first(self) -> Trial | None:
        """cuDNN's own first choice within the policy, if it was passed over for its results."""
        return next((trial for trial in self.choice.ranking if WRONG in trial.notes), None)


@dataclass
class Row:
    layer: Layer
    pass_: Pass
    results: dict[str, Result] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # by method, or under "layer"
    barred: Result | None = None  # a transform that would beat the timed choice

    @property
    def failed(self) -> bool:
        """The classic interface has limits of its own, so its refusals do not count."""
        return bool(self.errors.keys() & {"layer", "heuristic", "timed"})

    def time(self, method: str) -> float | None:
        return self.results[method].time if method in self.results else None

    @property
    def speedup(self) -> float | None:
        heuristic, timed = self.time("heuristic"), self.time("timed")
        return heuristic / timed if heuristic and timed else None

    @property
    def within_noise(self) -> bool | None:
        """Whether the heuristic and the timed choice cannot be told apart."""
        heuristic, timed = self.time("heuristic"), self.time("timed")
        if not heuristic or not timed:
            return None
        first, second = self.results["heuristic"], self.results["timed"]
        noise = max(timer.spread(first.runs) + timer.spread(second.runs), _LEAST_NOISE * timed)
        return first.choice.name == second.choice.name or abs(heuristic - timed) <= noise

    def figures(self, method: str) -> dict[str, Any] | None:
        if (result := self.results.get(method)) is None:
            return None
        problem, time = self.layer.problem(self.pass_), result.time
        wrong = None if method == "timed" else result.wrong_first
        return {
            "name": result.choice.name,
            "workspace": result.choice.workspace,
            "time": time,
            "host_time": time and timer.median(result.runs).host,
            "tflops": time and problem.flops / time / 1e12,
            "gbps": time and problem.traffic / time / 1e9,
            "error": result.error,
            "wrong_first": wrong and {"name": wrong.name, "reason": wrong.dropped},
        }

    def to_json(self) -> dict[str, Any]:
        cells = format_layer(self.layer)
        return {
            "name": cells.pop("name"),
            "pass": self.pass_,
            "count": self.layer.count,
            "layer": {
                k: text for k, text in cells.items() if text and k not in ("count", "passes")
            },
            **{method: self.figures(method) for method in METHODS},
            "speedup": self.speedup,
            "within_noise": self.within_noise,
            "errors": self.errors,
            "barred": self.barred and {"name": self.barred.choice.name, "time": self.barred.time},
        }


def predict(layer: Layer, pass_: Pass, rules: Rules, profile: DeviceProfile) -> Row:
    row = Row(layer, pass_)
    try:
        row.results["heuristic"] = Result(offline.first_choice(profile, layer, pass_, rules.policy))
    except CudnnSelectError as error:
        row.errors["layer"] = one_line(error)
    return row


def measure(layer: Layer, pass_: Pass, rules: Rules) -> Row:
    row = Row(layer, pass_)
    try:
        _measure(row, rules)
    except InstallationError:
        raise
    except CudnnSelectError as error:
        row.errors["layer"] = one_line(error)
    return row


def _measure(row: Row, rules: Rules) -> None:
    layer, pass_ = row.layer, row.pass_
    exercise, calls = Exercise(layer, pass_), {}
    allowed = tolerance(exercise.problem.dtype, layer.policy(rules.policy).allow_tf32)
    for method in METHODS:
        algo = {pass_: _ALGOS.get(method, rules.algo)}
        conv = make_layer(layer, rules.policy, algo=algo, cache=rules.choices)
        call = exercise.call(conv)
        exercise.reset()
        try:
            error = exercise.error(call())
        except CudnnSelectError as refusal:
            row.errors[method] = one_line(refusal)
            continue
        choice = conv.choice(pass_)
        if error < allowed:
            row.results[method], calls[method] = Result(choice, error), call
        else:
            how = f"{error:.1e} from float64" if math.isfinite(error) else "not finite"
            row.errors[method] = f"{choice.name} gave a wrong result, {how}"
    results = dict(row.results)
    if "timed" in results and _bars_a_transform(results["timed"].choice):
        options = {"algo": {pass_: rules.algo}, "cache": rules.choices, "allow_transforms": True}
        conv = make_layer(layer, rules.policy, **options)
        with contextlib.suppress(CudnnSelectError):
            (call := exercise.call(conv))()
            if _is_transform(choice := conv.choice(pass_)):
                results["barred"], calls["barred"] = Result(choice), call
    for method, runs in timer.compare(calls).items():
        results[method].runs = runs
    barred = results.get("barred")
    if barred and (barred.time or 0) < (1 - _LEAST_NOISE) * (row.time("timed") or 0):
        row.barred = barred


def _bars_a_transform(choice: Choice) -> bool:
    return any(trial.dropped == BARRED_TRANSFORM for trial in choice.ranking)


def _is_transform(choice: Choice) -> bool:
    return any(
        trial.name == choice.name and TRANSFORMS & set(trial.notes) for trial in choice.ranking
    )
