"""A separable filter as data, and SciPy's functions in those terms."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import ArgumentError
from .arguments import FilterError, axes_of, axis_of, border_of, each_of, integer, number

_NO_WIDTH = 1e-15


class Stage(NamedTuple):
    """A correlation along one axis, whose first tap lies `lead` before its output."""

    axis: int
    taps: int
    lead: int
    border: str
    weights: tuple[float, ...] = ()  # or else the caller's
    divisor: float = 1.0


Term = tuple[Stage, ...]


class Pipeline(NamedTuple):
    """The sum of its terms, or as a `magnitude` the root of the sum of their squares."""

    terms: tuple[Term, ...]
    magnitude: bool = False
    flips: bool = False  # the caller's weights

    @property
    def stages(self) -> list[Stage]:
        return [stage for term in self.terms for stage in term]


def _centred(axis: int, weights: Sequence[float], mode: Any) -> Stage:
    taps = len(weights)
    return Stage(axis, taps, taps // 2, border_of(mode), tuple(map(float, weights)))


def _lead(taps: int, origin: Any, flips: bool = False) -> int:
    shift = integer(origin, "origin")
    if not 0 <= (lead := (taps - 1) // 2 - shift if flips else taps // 2 + shift) < taps:
        raise ArgumentError(f"origin {origin} lies outside the weights, of which there are {taps}")
    return lead


def _line(
    ndim: int, shape: tuple[int, ...], flips: bool, axis: Any, mode: Any, origin: Any
) -> Pipeline:
    if len(shape) != 1 or not shape[0]:
        raise FilterError(f"weights have shape {shape}, but must fill 1 axis")
    stage = Stage(axis_of(axis, ndim), shape[0], _lead(shape[0], origin, flips), border_of(mode))
    return Pipeline(((stage,),), flips=flips)


def _bell(sigma: Any, order: int, radius: int) -> Any:
    """A Gaussian that sums to 1, or its derivative, which is a polynomial times it.

    Integer results need SciPy's last bit, so the variance has the type of `sigma`.
    """
    variance, places = sigma * sigma, np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 / variance * places**2)
    factor, slope = (
        np.polynomial.Polynomial([1]),
        np.polynomial.Polynomial([0, -1 / float(variance)]),
    )
    for _ in range(order):
        factor = factor.deriv() + factor * slope
    powers: Any = np.vander(places, len(factor.coef), increasing=True)
    return powers @ factor.coef * (bell / bell.sum())


def _gaussian(axis: int, sigma: Any, order: Any, mode: Any, truncate: float, radius: Any) -> Stage:
    if not (width := number(sigma, "sigma").real) > 0:
        raise ArgumentError(f"sigma must be positive, not {sigma}")
    try:
        reach = int(truncate * width + 0.5) if radius is None else operator.index(radius)
    except (TypeError, OverflowError):
        raise ArgumentError(f"radius {radius!r} or sigma {sigma!r} gives no whole reach") from None
    if min(reach, derivative := integer(order, "order")) < 0:
        raise ArgumentError(f"order {order} and radius {reach} must not be negative")
    stated = sigma if isinstance(sigma, np.floating) else width
    return _centred(axis, _bell(stated, derivative, reach)[::-1], mode)


def gaussian_filter1d(
    ndim: int, sigma: Any, axis: Any, order: Any, mode: Any, truncate: float, radius: Any
) -> Pipeline:
    return Pipeline(((_gaussian(axis_of(axis, ndim), sigma, order, mode, truncate, radius),),))


def gaussian_filter(
    ndim: int,
    sigma: Any,
    order: Any,
    mode: Any,
    truncate: float = 4.0,
    radius: Any = None,
    axes: Any = None,
) -> Pipeline:
    rows = each_of(axes_of(axes, ndim), sigma=sigma, order=order, mode=mode, radius=radius)
    stages = (
        _gaussian(axis, width, derivative, border, truncate, reach)
        for axis, width, derivative, border, reach in rows
        if number(width, "sigma").real > _NO_WIDTH
    )
    return Pipeline((tuple(stages),))


def _derivatives(ndim: int, order: int, sigma: Any, mode: Any, axes: Any, **more: Any) -> Pipeline:
    """A term for each of the axes, which is smoothed along all others."""
    terms = (
        gaussian_filter(ndim, sigma, [order * (d == axis) for d in range(ndim)], border, **more)
        for axis, border in each_of(axes_of(axes, ndim), mode=mode)
    )
    return Pipeline(tuple(each.terms[0] for each in terms) or ((),))


def gaussian_laplace(ndim: int, sigma: Any, mode: Any, axes: Any, **more: Any) -> Pipeline:
    if len(widths := dict(each_of(axes_of(axes, ndim), sigma=sigma))) < ndim:
        sigma = [widths.get(axis, 0) for axis in range(ndim)]
    return _derivatives(ndim, 2, sigma, mode, axes, **more)


def gaussian_gradient_magnitude(
    ndim: int, sigma: Any, mode: Any, axes: Any, **more: Any
) -> Pipeline:
    derivatives = _derivatives(ndim, 1, sigma, mode, axes, **more)
    return derivatives._replace(magnitude=bool(axes_of(axes, ndim)))


def laplace(ndim: int, mode: Any, axes: Any) -> Pipeline:
    rows = each_of(axes_of(axes, ndim), mode=mode)
    return Pipeline(tuple((_centred(axis, (1, -2, 1), border),) for axis, border in rows) or ((),))


def _edges(ndim: int, axis: Any, mode: Any, across: Sequence[float]) -> Pipeline:
    modes, first = dict(each_of(range(ndim), mode=mode)), axis_of(axis, ndim)
    others = (_centred(d, across, border) for d, border in modes.items() if d != first)
    return Pipeline(((_centred(first, (-1, 0, 1), modes[first]), *others),))


def sobel(ndim: int, axis: Any, mode: Any) -> Pipeline:
    return _edges(ndim, axis, mode, (1, 2, 1))


def prewitt(ndim: int, axis: Any, mode: Any) -> Pipeline:
    return _edges(ndim, axis, mode, (1, 1, 1))


def _mean(axis: int, taps: int, mode: Any, origin: Any) -> Stage:
    if taps < 1:
        raise FilterError(f"size must be at least 1, not {taps}")
    return Stage(axis, taps, _lead(taps, origin), border_of(mode), (1.0,) * taps, float(taps))


def uniform_filter1d(ndim: int, size: Any, axis: Any, mode: Any, origin: Any) -> Pipeline:
    return Pipeline(((_mean(axis_of(axis, ndim), integer(size, "size"), mode, origin),),))


def uniform_filter(ndim: int, size: Any, mode: Any, origin: Any, axes: Any) -> Pipeline:
    rows = each_of(axes_of(axes, ndim), size=size, mode=mode, origin=origin)
    stages = (
        _mean(axis, int(taps), border, shift)
        for axis, taps, border, shift in rows
        if number(taps, "size").real > 1
    )
    return Pipeline((tuple(stages),))


#: Each takes the number of axes, and then SciPy's arguments by name.
FUNCTIONS: dict[str, Callable[..., Pipeline]] = {
    "correlate1d": functools.partial(_line, flips=False),
    "convolve1d": functools.partial(_line, flips=True),
    "gaussian_filter": gaussian_filter,
    "gaussian_filter1d": gaussian_filter1d,
    "gaussian_gradient_magnitude": gaussian_gradient_magnitude,
    "gaussian_laplace": gaussian_laplace,
    "laplace": laplace,
    "prewitt": prewitt,
    "sobel": sobel,
    "uniform_filter": uniform_filter,
    "uniform_filter1d": uniform_filter1d,
}
