"""The linear filters of ``scipy.ndimage``, on CuPy arrays, run the fastest way that we find.

Each takes SciPy's arguments, and then the layers' policy arguments as keywords. `algo` defaults to
"adaptive".
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import ArgumentError, ArgumentTypeError
from ..geometry import one_of
from ..runtime.arrays import Array, constant, overlaps
from ..runtime.capture import keep_if_capturing
from ..runtime.context import current_context
from ..runtime.foreign import Loan, is_gpu_array
from .filtering.calls import Run, axes_of, cupyx, integer, number, on_gpu, planned
from .filtering.filter import Filter, tuner_for
from .filtering.job import FLOATING, WHOLE, Job

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter"]

_BORDERS = {name: name for name in ("reflect", "constant", "nearest", "mirror", "wrap")}
_BORDERS |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}
_OURS = *WHOLE[:-1], *FLOATING  # wider integers overflow as no float does


def _each(value: Any, count: int, name: str) -> list[Any]:
    values = (
        list(value)
        if isinstance(value, Iterable) and not isinstance(value, str)
        else [value] * count
    )
    if len(values) != count:
        raise ArgumentError(f"{name} must be one value or {count}, not {len(values)}")
    return values


def _result_dtype(x: Array, w: Array, output: Any) -> np.dtype[Any]:
    is_complex = "c" in (x.dtype.kind, w.dtype.kind)
    if output is None:
        return np.promote_types(x.dtype, "complex64") if is_complex else x.dtype
    try:
        dtype: np.dtype[Any] = np.dtype(output)
    except TypeError:
        raise ArgumentTypeError(f"output must be a CuPy array or a dtype, not {output!r}") from None
    if is_complex and dtype.kind != "c":
        raise ArgumentError(f"the result is complex, so output cannot be {dtype}")
    return dtype


def _plan(
    x: Array,
    w: Array,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    flips: bool,
    line: bool,
    policy: dict[str, Any],
) -> Run | None:
    tuner, axes = tuner_for(policy), axes_of(axes, x.ndim)
    border, fill = _BORDERS[one_of(mode, "mode", tuple(_BORDERS))], number(cval, "cval")
    if w.ndim != len(axes) or not w.size:
        raise ArgumentError(f"weights have shape {w.shape}, but must fill {len(axes)} axes")
    kernel, shifts = [1] * x.ndim, [0] * x.ndim
    for axis, extent in zip(sorted(axes), w.shape, strict=True):
        kernel[axis] = extent
    in_order = axes if len(axes) < x.ndim else sorted(axes)  # SciPy goes by their order only then
    for axis, shift in zip(in_order, _each(origin, len(axes), "origin"), strict=True):
        shifts[axis] = integer(shift, "origin")
    leads = [
        (r - 1) // 2 - shift if flips else r // 2 + shift
        for r, shift in zip(kernel, shifts, strict=True)
    ]
    if not all(0 <= lead < taps for lead, taps in zip(leads, kernel, strict=True)):
        raise ArgumentError(f"origin {origin} lies outside the weights, of shape {w.shape}")
    if border == "constant" and fill.imag and x.dtype.kind != "c":
        raise ArgumentError("a complex cval needs a complex input")
    result = _result_dtype(x, w, output)
    weights = w.dtype.name if w.dtype.name in (*WHOLE, *FLOATING) else "float64"
    if not x.size or not x.ndim or x.dtype.name not in _OURS or result.name not in _OURS:
        return None
    padding = tuple((lead, taps - 1 - lead) for lead, taps in zip(leads, kernel, strict=True))
    border = "zeros" if border == "constant" and not fill else border
    sparse = not line and (tuner.policy.strict_nan or result.name in WHOLE)
    dtypes = x.dtype.name, weights, result.name
    for order in (range(x.ndim), sorted(range(x.ndim), key=lambda axis: kernel[axis] > 1)):
        size, taps = (tuple(each[axis] for axis in order) for each in (x.shape, kernel))
        stated = size, taps, tuple(padding[axis] for axis in order), dtypes, flips, border, fill
        job = Job(*stated, sparse=sparse, paired=line).collapsed()
        if len(job.size) <= 3:  # else the idle axes must be moved out of the way
            break
    if len(job.size) > 3 or not (filter_ := Filter(job, size, tuner)).is_able:
        return None
    back = None if isinstance(order, range) else np.argsort(order).tolist()
    conjugates, converts = w.dtype.kind == "c" and not flips, w.dtype != weights

    def run(x: Array, w: Array, out: Array | None) -> Array:
        w = w.conj() if conjugates else w.astype(weights) if converts else w
        if not back and (out is None or not (overlaps(out, x) or overlaps(out, w))):
            return filter_(x, w, out)
        result = filter_(x.transpose(order), w).transpose(back) if back else filter_(x, w)
        if out is None:
            return result
        out[...] = result
        return out

    return run


def _filter(
    name: str,
    x: Any,
    w: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    policy: dict[str, Any],
) -> Array:
    with Loan() as loan:
        x, w = on_gpu(loan, x, "input"), on_gpu(loan, w, "weights", small=True)
        out, line = _array_for_result(loan, output), name.endswith("1d")
        if out is not None and out.shape != x.shape:
            raise ArgumentError(f"output has shape {out.shape}, but the input has {x.shape}")
        arguments = mode, cval, origin, axes, name.startswith("convolve"), line, policy
        if run := planned(_plan, x, w, output if out is None else out.dtype, *arguments):
            return run(x, w, out)
        rest = {"axis": axes} if line else {} if axes is None else {"axes": axes}
        rest |= {"output": output if out is None else out, "mode": mode, "cval": cval}
        return cupyx("ndimage", name)(x, w, origin=origin, **rest)


def _array_for_result(loan: Loan, output: Any) -> Array | None:
    """None if `output` is a dtype, or is left out."""
    if output is None or isinstance(output, type) or not is_gpu_array(output):
        return None
    return loan.view(output, "output", written=True)


def correlate(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.correlate``."""
    return _filter("correlate", input, weights, output, mode, cval, origin, axes, policy)


def convolve(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.convolve``."""
    return _filter("convolve", input, weights, output, mode, cval, origin, axes, policy)


def correlate1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.correlate1d``."""
    return _filter(
        "correlate1d", input, weights, output, mode, cval, origin, integer(axis, "axis"), policy
    )


def convolve1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.convolve1d``."""
    return _filter(
        "convolve1d", input, weights, output, mode, cval, origin, integer(axis, "axis"), policy
    )


@functools.lru_cache(maxsize=256)
def _gaussian(sigma: float, order: int, radius: int, device: int) -> Array:
    """A Gaussian that sums to 1, or its derivative, which is a polynomial times it."""
    places = np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 / (sigma * sigma) * places**2)
    factor, slope = (
        np.polynomial.Polynomial([1]),
        np.polynomial.Polynomial([0, -1 / (sigma * sigma)]),
    )
    for _ in range(order):
        factor = factor.deriv() + factor * slope
    return constant(factor(places) * (bell / bell.sum()))


def gaussian_filter(
    input: Array,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.gaussian_filter``: one pass for each axis."""
    with Loan() as loan:
        x, out = on_gpu(loan, input, "input"), _array_for_result(loan, output)
        passes = _gaussian_passes(axes_of(axes, x.ndim), sigma, order, mode, truncate, radius)
        keep_if_capturing(passes)
        dtype, result = output if out is None else out.dtype, x
        for left, (weights, axis, border) in zip(range(len(passes), 0, -1), passes, strict=True):
            into = dtype if left > 1 or out is None else out
            if axis is None:
                return correlate(x, weights.reshape((1,) * x.ndim), into, **policy)
            result = convolve1d(result, weights, axis, into, border, cval, **policy)
        return result


def _gaussian_passes(
    axes: list[int], sigma: Any, order: Any, mode: Any, truncate: float, radius: Any
) -> list[tuple[Array, Any, Any]]:
    """The weights, the axis and the border of each. With none, one without an axis copies."""
    device, passes = current_context().device, []
    given = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    columns = [_each(value, len(axes), name) for name, value in given.items()]
    for axis, width, derivative, border, reach in zip(axes, *columns, strict=True):
        if (width := number(width, "sigma").real) > 1e-15:
            reach = int(truncate * width + 0.5) if reach is None else integer(reach, "radius")
            if min(reach, integer(derivative, "order")) < 0:
                raise ArgumentError(f"order {derivative} and radius {reach} must not be negative")
            passes.append((_gaussian(width, derivative, reach, device), axis, border))
    return passes or [(_gaussian(1.0, 0, 0, device), None, "reflect")]
