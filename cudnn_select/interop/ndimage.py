"""``scipy.ndimage`` on CuPy arrays. The linear filters are ours, and every other name is cupyx's.

Each of ours takes SciPy's arguments, and then the layers' policy arguments as keywords. `algo`
defaults to "adaptive".
"""

from __future__ import annotations

from typing import Any

from ..runtime.arrays import Array
from .filtering.calls import passed_on
from .filtering.running import run_pipeline
from .filtering.windows import run_window

OURS = (
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
)


def __getattr__(name: str) -> Any:
    return passed_on("ndimage", OURS, name)


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))


def correlate(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.correlate``."""
    return run_window("correlate", input, weights, output, mode, cval, origin, axes, policy)


def convolve(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.convolve``."""
    return run_window("convolve", input, weights, output, mode, cval, origin, axes, policy)


def correlate1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.correlate1d``."""
    stated = {"axis": axis, "mode": mode, "origin": origin}
    return run_pipeline("correlate1d", input, output, cval, policy, stated, weights)


def convolve1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.convolve1d``."""
    stated = {"axis": axis, "mode": mode, "origin": origin}
    return run_pipeline("convolve1d", input, output, cval, policy, stated, weights)


def gaussian_filter1d(
    input: Array,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.gaussian_filter1d``."""
    stated = {"sigma": sigma, "axis": axis, "order": order, "mode": mode}
    stated |= {"truncate": truncate, "radius": radius}
    return run_pipeline("gaussian_filter1d", input, output, cval, policy, stated)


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
    """``scipy.ndimage.gaussian_filter``."""
    stated = {"sigma": sigma, "order": order, "mode": mode, "axes": axes}
    stated |= {"truncate": truncate, "radius": radius}
    return run_pipeline("gaussian_filter", input, output, cval, policy, stated)


def _reach(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Takes out what SciPy passes on to `gaussian_filter`. The rest is the policy."""
    return {name: kwargs.pop(name) for name in ("truncate", "radius") if name in kwargs}


def gaussian_laplace(
    input: Array,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """``scipy.ndimage.gaussian_laplace``."""
    stated = {"sigma": sigma, "mode": mode, "axes": axes} | _reach(kwargs)
    return run_pipeline("gaussian_laplace", input, output, cval, kwargs, stated)


def gaussian_gradient_magnitude(
    input: Array,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """``scipy.ndimage.gaussian_gradient_magnitude``."""
    stated = {"sigma": sigma, "mode": mode, "axes": axes} | _reach(kwargs)
    return run_pipeline("gaussian_gradient_magnitude", input, output, cval, kwargs, stated)


def laplace(
    input: Array,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    axes: Any = None,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.laplace``."""
    stated = {"mode": mode, "axes": axes}
    return run_pipeline("laplace", input, output, cval, policy, stated)


def sobel(
    input: Array,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.sobel``."""
    stated = {"axis": axis, "mode": mode}
    return run_pipeline("sobel", input, output, cval, policy, stated)


def prewitt(
    input: Array,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.prewitt``."""
    stated = {"axis": axis, "mode": mode}
    return run_pipeline("prewitt", input, output, cval, policy, stated)


def uniform_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.uniform_filter1d``."""
    stated = {"size": size, "axis": axis, "mode": mode, "origin": origin}
    return run_pipeline("uniform_filter1d", input, output, cval, policy, stated)


def uniform_filter(
    input: Array,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    **policy: Any,
) -> Array:
    """``scipy.ndimage.uniform_filter``."""
    stated = {"size": size, "mode": mode, "origin": origin, "axes": axes}
    return run_pipeline("uniform_filter", input, output, cval, policy, stated)
