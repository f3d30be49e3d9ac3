"""SciPy's arguments. An error is ours, and also of the type that SciPy raises."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...errors import ArgumentError, ArgumentTypeError
from ...runtime.arrays import Array, is_cupys
from ...runtime.foreign import Loan, is_gpu_array

_BORDERS = {name: name for name in ("reflect", "constant", "nearest", "mirror", "wrap")}
_BORDERS |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}


class FilterError(ArgumentError, RuntimeError):
    """What ndimage refuses with a RuntimeError."""


class AxisError(ArgumentError, np.exceptions.AxisError):
    """An axis that the array does not have."""


def on_host(value: Any) -> Any:
    """An argument that may be a small array, with one of no axes as its scalar."""
    if is_gpu_array(value) and is_cupys(value):
        value = value.get()
    return value[()] if isinstance(value, np.ndarray) else value


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(on_host(value))
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an int, not {value!r}") from None


def number(value: Any, name: str) -> complex:
    try:
        found = complex(value)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}") from None
    return found if found.imag else found.real


def axis_of(axis: Any, ndim: int) -> int:
    if not -ndim <= (index := integer(axis, "axis")) < ndim:
        raise AxisError(f"axis {index} is out of range for {ndim} dimensions")
    return index % ndim


def axes_of(axes: Any, ndim: int) -> list[int]:
    if (axes := on_host(axes)) is None:
        return list(range(ndim))
    found = [axis_of(each, ndim) for each in (axes if isinstance(axes, Iterable) else [axes])]
    if len(set(found)) < len(found):
        raise ArgumentError(f"axes {axes} must be unique")
    return found


def each_of(axes: Sequence[int], **arguments: Any) -> list[Any]:
    """A row for each axis: itself, and its value of each argument."""
    columns = []
    for name, given in arguments.items():
        value = on_host(given)
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        columns.append(list(map(on_host, value)) if is_several else [value] * len(axes))
        if len(columns[-1]) != len(axes):
            raise FilterError(f"{name} must be one value or {len(axes)}, not {len(columns[-1])}")
    return list(zip(axes, *columns, strict=True))


def border_of(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in _BORDERS:
        raise FilterError(f"mode must be one of {', '.join(_BORDERS)}, not {mode!r}")
    return _BORDERS[mode]


def fill_of(cval: Any, x: Array, borders: Iterable[str]) -> complex:
    fill = number(cval, "cval")
    if "constant" not in borders:
        return 0.0
    if fill.imag and x.dtype.kind != "c":
        raise ArgumentError("a complex cval needs a complex input")
    return fill


def result_of(loan: Loan, output: Any, x: Array, is_complex: bool) -> tuple[Array | None, Any]:
    """The caller's array for the result, if `output` is one, and the result's dtype."""
    if output is None:
        return None, np.promote_types(x.dtype, "complex64") if is_complex else x.dtype
    if not isinstance(output, type) and is_gpu_array(output):
        out = loan.view(output, "output", written=True)
        if out.shape != x.shape:
            raise FilterError(f"output has shape {out.shape}, but the input has {x.shape}")
        if is_complex and out.dtype.kind != "c":
            raise FilterError(f"the result is complex, so output cannot be {out.dtype}")
        return out, out.dtype
    try:
        dtype = np.dtype(output)
    except TypeError:
        raise ArgumentTypeError(f"output must be a CuPy array or a dtype, not {output!r}") from None
    if is_complex and dtype.kind != "c":
        dtype = np.promote_types(dtype, "complex64")
        warnings.warn(
            f"promoting the output dtype to {dtype}, as the result is complex", stacklevel=4
        )
    return None, dtype
