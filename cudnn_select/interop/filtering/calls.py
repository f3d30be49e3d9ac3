"""From a function's arrays and arguments to what runs them, remembered for the next such call."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import ArgumentTypeError
from ...runtime import foreign
from ...runtime.arrays import Array, is_cupys, uploaded
from ...runtime.cuda import current_device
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
    """A NumPy scalar keeps its type, which sways SciPy's arithmetic."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, dict):
        return *value, *map(_frozen, value.values())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, _frozen(value.tolist())
    if hasattr(value, "__dlpack__"):  # its values may change, so it gets no key
        return [value]
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def planned(
    plan: Callable[..., Run | None], x: Array, w: Array | None, *arguments: Any
) -> Run | None:
    """What `plan` made of such a call before. None leaves the call to cupyx."""
    weights = None if w is None else (w.shape, w.dtype)
    key = plan, current_device(), x.shape, x.dtype, weights, *map(_frozen, arguments)
    try:
        found = _known.get(key)
    except TypeError:
        return plan(x, w, *arguments)
    return (found or _known.put(key, (plan(x, w, *arguments),)))[0]


def cupyx(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"cupyx.scipy.{module}"), name)


def passed_on(module: str, ours: Sequence[str], name: str) -> Any:
    """For a module's `__getattr__`. cupyx is imported only once one of its names is needed."""
    if name == "__all__":
        theirs = (each for each in cupyx(module, "__dict__") if not each.startswith("_"))
        return sorted({*ours, *theirs})
    missing = f"module 'cudnn_select.interop.{module}' has no attribute {name!r}"
    if name.startswith("_"):
        raise AttributeError(missing)
    try:
        return cupyx(module, name)
    except ImportError as error:  # tools such as pickle ask every module for a name
        raise AttributeError(f"{missing}, and cupyx cannot be imported: {error}") from error
