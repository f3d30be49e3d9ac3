"""The two ways to run a pipeline, fused or one pass a stage, and the choice between them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...program.kernels import text_of
from ...program.steps import Program
from ...runtime import streams
from ...runtime.arrays import Array, Form, constant
from ...runtime.capture import is_capturing, keep_if_capturing
from ...runtime.compiler import compile_together
from ...runtime.context import current_context
from ...runtime.foreign import Loan
from ...tuning.modes import Tuner
from ...tuning.plan import Plan
from ...tuning.search import timer
from ...tuning.timed import SEARCHING
from . import windows
from .arguments import fill_of, on_host, result_of
from .calls import Run, cupyx, on_gpu, planned
from .filter import Filter, tuner_for
from .pipeline import FUNCTIONS, Pipeline, Stage
from .separable import Separable

_ESTIMATING, _TIMING = ("adaptive", "instant"), ("timed", "exhaustive")
_MOST_TAPS_BESIDE_AN_FFT = 200


def _fused(
    pipeline: Pipeline, x: Array, w: Any, result: Any, fill: complex, tuner: Tuner
) -> Run | None:
    weights = "float32" if w is not None and w.dtype == "float32" else "float64"
    hardware, dtypes = current_context().hardware, (x.dtype.name, weights, result.name)
    separable = Separable(pipeline, x.shape, dtypes, float(fill.real), hardware)
    if not separable.is_able or not tuner.policy.fits((program := separable.program()).workspace):
        return None
    compile_together(set(map(text_of, program.sources)), hardware.capability)
    own = constant(np.array(separable.weights or [0.0])) if w is None else None
    filter_ = Filter(Form.dense(x.shape, result), functools.partial(_plan_of, program, own))

    def run(x: Array, w: Array | None, out: Array | None) -> Array:
        return filter_(x, own if w is None else w.astype(weights, copy=False), out)

    return run


def _plan_of(program: Program, weights: Array | None, calls: int) -> Plan:
    plan = Plan.of("separable", lambda: program)
    plan.held = weights
    return plan


def _one_pass(
    stage: Stage, flips: bool, x: Array, w: Any, result: Any, fill: complex, tuner: Tuner
) -> Run | None:
    own = constant(np.array(stage.weights) / stage.divisor) if stage.weights else None
    axes = range(len(x.shape))
    kernel = tuple(stage.taps if axis == stage.axis else 1 for axis in axes)
    leads = [stage.lead if axis == stage.axis else 0 for axis in axes]
    window = windows.Window(kernel, leads, stage.border, fill, flips, is_line=True)
    if (run := windows.plan(x, w if own is None else own, result, window, tuner)) is None:
        return None

    def with_its_weights(x: Array, w: Array | None, out: Array | None) -> Array:
        keep_if_capturing(own)
        return run(x, w if own is None else own, out)

    return with_its_weights


def _staged(
    pipeline: Pipeline, x: Array, w: Any, result: Any, fill: complex, tuner: Tuner
) -> Run | None:
    if result.kind in "iu" and any(stage.divisor != 1 for stage in pipeline.stages):
        return None  # its weights would be rounded
    between = Form.dense(x.shape, result)
    terms: list[list[Any]] = [
        [
            _one_pass(stage, pipeline.flips, between if place else x, w, result, fill, tuner)
            for place, stage in enumerate(term)
        ]
        for term in pipeline.terms
    ]
    if not all(map(all, terms)):
        return None

    def value(passes: list[Run], x: Array, w: Array | None) -> Array:
        for each in passes:
            x = each(x, w, None)
        found = x if passes else x.astype(result)
        return found * found if pipeline.magnitude else found

    def run(x: Array, w: Array | None, out: Array | None) -> Array:
        total = value(terms[0], x, w)
        for passes in terms[1:]:
            total += value(passes, x, w)
        total = np.sqrt(total).astype(result, copy=False) if pipeline.magnitude else total
        if out is None:
            return total
        out[...] = total
        return out

    return run


def _plan(
    x: Array,
    w: Array | None,
    result: Any,
    name: str,
    arguments: dict[str, Any],
    cval: Any,
    policy: dict[str, Any],
) -> Run | None:
    stated = {key: on_host(each) for key, each in arguments.items()}
    stated |= {} if w is None else {"shape": w.shape}
    pipeline, tuner = FUNCTIONS[name](x.ndim, **stated), tuner_for(policy)
    fill, algo = fill_of(cval, x, [each.border for each in pipeline.stages]), tuner.algos["forward"]
    fused, staged = (
        functools.partial(each, pipeline, x, w, result, fill, tuner) for each in (_fused, _staged)
    )
    if algo in _TIMING and not (tuner.policy.deterministic or is_capturing(streams.current())):
        return _faster([each for each in (fused(), staged()) if each], x, w)
    taps = max((each.taps for each in pipeline.stages), default=0)
    wants_an_fft = tuner.policy.takes_transforms and taps > _MOST_TAPS_BESIDE_AN_FFT
    is_free = algo in (*_ESTIMATING, *_TIMING) and not (wants_an_fft and result.kind == "f")
    return (fused() or staged()) if is_free else (staged() or fused())


def _faster(runs: list[Run], x: Array, w: Array | None) -> Run | None:
    """The stages' own searches are stored. This last race takes a few milliseconds."""
    if len(runs) < 2:
        return next(iter(runs), None)
    with SEARCHING:
        times = timer.compare({each: functools.partial(each, x, w, None) for each in runs}, 3)
    return min(runs, key=lambda each: timer.median(times[each]).cost)


def run_pipeline(
    name: str,
    input: Any,
    output: Any,
    cval: Any,
    policy: dict[str, Any],
    arguments: dict[str, Any],
    weights: Any = None,
) -> Array:
    """`arguments` are the rest of those of SciPy's function."""
    with Loan() as loan:
        x = on_gpu(loan, input, "input")
        w = None if weights is None else on_gpu(loan, weights, "weights", small=True)
        is_complex = x.dtype.kind == "c" or (w is not None and w.dtype.kind == "c")
        out, result = result_of(loan, output, x, is_complex)
        if run := planned(_plan, x, w, result, name, arguments, cval, policy):
            return run(x, w, out)
        given = {key: each for key, each in arguments.items() if each is not None}
        given |= {} if w is None else {"weights": w}
        return cupyx("ndimage", name)(x, output=result if out is None else out, cval=cval, **given)
