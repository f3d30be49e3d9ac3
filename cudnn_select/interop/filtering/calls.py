"""From a function's arrays and arguments to what runs them, remembered for the next such call."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...errors import ArgumentError, ArgumentTypeError
from ...runtime import foreign
from ...runtime.arrays import Array, is_cupys, uploaded
from ...runtime.foreign import Loan
from ...table import Table

#: Takes the image, the weights and any array for the result.
Run = Callable[[Array, Array, Any], Array]

_ATOMS = {str, int, float, bool, type(None)}
_known: Table[object, tuple[Run | None]] = Table(512)


def on_gpu(loan: Loan, array: Any, name: str, *, small: bool = False) -> Array:
    """A CuPy array. One that is `small`, as weights are, may also come from the host."""
    if is_cupys(array):
        return array
    if not small or foreign.is_gpu_array(array):
        return loan.view(array, name)
    try:
        return uploaded(foreign.resolved(array))
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} must be an array of numbers: {error}") from None


def _frozen(value: Any) -> Any:
    if type(value) in _ATOMS:
        return value
    if isinstance(value, dict):
        return *value, *map(_frozen, value.values())
    if isinstance(value, np.ndarray):
        return _frozen(value.tolist())
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def planned(plan: Callable[..., Run | None], x: Array, w: Array, *arguments: Any) -> Run | None:
    """What `plan` made of such a call before. None leaves the call to cupyx."""
    key = plan, x.shape, x.dtype, w.shape, w.dtype, *map(_frozen, arguments)
    try:
        found = _known.get(key)
    except TypeError:
        return plan(x, w, *arguments)
    return (found or _known.put(key, (plan(x, w, *arguments),)))[0]


def cupyx(module: str, name: str) -> Callable[..., Array]:
    return getattr(importlib.import_module(f"cupyx.scipy.{module}"), name)  # type: ignore[no-any-return]


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an int, not {value!r}") from None


def axes_of(axes: Any, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    given = [integer(each, "an axis") for each in (axes if isinstance(axes, Iterable) else [axes])]
    if not all(-ndim <= axis < ndim for axis in given):
        raise ArgumentError(f"axes {given} are out of range for {ndim} dimensions")
    if len(set(found := [axis % ndim for axis in given])) < len(found):
        raise ArgumentError(f"axes {given} must be unique")
    return found


def number(value: Any, name: str) -> complex:
    try:
        found = complex(value)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}") from None
    return found if found.imag else found.real
