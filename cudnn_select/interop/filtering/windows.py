"""One pass of an ndimage filter, as a job."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...errors import ArgumentError
from ...problem import Shape
from ...runtime.arrays import Array
from ...runtime.foreign import Loan
from ...tuning.modes import Tuner
from .arguments import FilterError, axes_of, border_of, each_of, fill_of, integer, result_of
from .calls import Run, cupyx, on_gpu, planned
from .filter import filter_for, tuner_for
from .job import FLOATING, WHOLE, Job

_OURS = *WHOLE[:-1], *FLOATING, "float16"  # wider integers overflow as no float does


class Window(NamedTuple):
    """Its first tap lies `leads` before its output."""

    kernel: Shape
    leads: list[int]
    border: str
    fill: complex
    flips: bool
    is_line: bool = False


def plan(x: Array, w: Array, result: Any, window: Window, tuner: Tuner) -> Run | None:
    """It reads only the shapes and dtypes of its arrays."""
    kernel, leads, border, fill, flips, is_line = window
    if not x.shape or 0 in x.shape or x.dtype.name not in _OURS or result.name not in _OURS:
        return None
    weights = w.dtype.name if w.dtype.name in (*WHOLE, *FLOATING) else "float64"
    padding = tuple((lead, taps - 1 - lead) for lead, taps in zip(leads, kernel, strict=True))
    border = "zeros" if border == "constant" and not fill else border
    sparse = not is_line and (tuner.policy.strict_nan or result.name in WHOLE)
    image, written = ("float32" if each == "float16" else each.name for each in (x.dtype, result))
    dtypes, axes = (image, weights, written), range(len(kernel))
    is_widened, is_narrowed = image != x.dtype, written != result
    for order in (axes, sorted(axes, key=lambda axis: kernel[axis] > 1)):
        size, taps = (tuple(each[axis] for axis in order) for each in (x.shape, kernel))
        stated = size, taps, tuple(padding[axis] for axis in order), dtypes, flips, border, fill
        job = Job(*stated, sparse=sparse, paired=is_line).collapsed()
        if len(job.size) <= 3:  # else the idle axes must be moved out of the way
            break
    if len(job.size) > 3 or (filter_ := filter_for(job, size, tuner)) is None:
        return None
    back = None if isinstance(order, range) else np.argsort(order).tolist()
    conjugates, converts = w.dtype.kind == "c" and not flips, w.dtype != weights

    def run(x: Array, w: Array, out: Array | None) -> Array:
        w = w.conj() if conjugates else w.astype(weights) if converts else w
        x = x.astype(image) if is_widened else x
        if not (back or is_narrowed):
            return filter_(x, w, out)
        found = filter_(x.transpose(order), w).transpose(back) if back else filter_(x, w)
        if out is None:
            return found.astype(result, copy=False)
        out[...] = found
        return out

    return run


def _plan(
    x: Array,
    w: Array,
    result: Any,
    flips: bool,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    policy: dict[str, Any],
) -> Run | None:
    tuner, axes, border = tuner_for(policy), axes_of(axes, x.ndim), border_of(mode)
    if w.ndim != len(axes) or not w.size:
        raise FilterError(f"weights have shape {w.shape}, but must fill {len(axes)} axes")
    kernel, shifts = [1] * x.ndim, [0] * x.ndim
    for axis, extent in zip(sorted(axes), w.shape, strict=True):
        kernel[axis] = extent
    in_order = axes if len(axes) < x.ndim else sorted(axes)  # SciPy goes by their order only then
    for axis, shift in each_of(in_order, origin=origin):
        shifts[axis] = integer(shift, "origin")
    leads = [
        (r - 1) // 2 - shift if flips else r // 2 + shift
        for r, shift in zip(kernel, shifts, strict=True)
    ]
    if not all(0 <= lead < taps for lead, taps in zip(leads, kernel, strict=True)):
        raise ArgumentError(f"origin {origin} lies outside the weights, of shape {w.shape}")
    window = Window(tuple(kernel), leads, border, fill_of(cval, x, [border]), flips)
    return plan(x, w, result, window, tuner)


def run_window(
    name: str,
    input: Any,
    weights: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    policy: dict[str, Any],
) -> Array:
    with Loan() as loan:
        x, w = on_gpu(loan, input, "input"), on_gpu(loan, weights, "weights", small=True)
        out, result = result_of(loan, output, x, "c" in (x.dtype.kind, w.dtype.kind))
        if run := planned(
            _plan, x, w, result, name == "convolve", mode, cval, origin, axes, policy
        ):
            return run(x, w, out)
        rest = {} if axes is None else {"axes": axes}
        return cupyx("ndimage", name)(
            x, w, result if out is None else out, mode, cval, origin, **rest
        )
