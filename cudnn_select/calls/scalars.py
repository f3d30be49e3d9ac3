"""An alpha and a beta that are given at each launch, so that a new value costs no new plan."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError
from ..lowlevel.driver import relaxed_capture
from ..policy import is_finite
from ..program.executable import Addresses
from ..runtime import foreign
from ..runtime.arrays import Array, is_cupys
from ..runtime.capture import keep_if_capturing
from ..runtime.context import current_context
from ..runtime.foreign import Loan
from .request import Extra

#: A real number, or a 0-d float32 or float64 array on the GPU.
Scalar = Any

_NOTHING, _NAMES = Extra(), {"f": "float32", "d": "float64"}
_STEP, _FURTHEST = 16, 2.0**24
_NUMBERS, _LARGEST = (float, int), sys.float_info.max


def checked(value: Scalar, name: str) -> float | None:
    """The number, or None for an array."""
    if type(value) is float or isinstance(value, Real):
        if not is_finite(value):
            raise ArgumentError(f"{name} must be finite, not {value}")
        return float(value)
    if not foreign.is_gpu_array(value):
        raise ArgumentTypeError(
            f"{name} must be a real number or a 0-d array on the GPU, not {type(value).__name__}"
        )
    return None


def pointer(array: Array, name: str, device: int) -> int:
    """The address of a CuPy scalar."""
    if array.shape or array.dtype.char not in "fd":
        raise ArgumentTypeError(
            f"{name} must be a real number or a 0-d float32 or float64 array, not {array.dtype} of "
            f"shape {array.shape}"
        )
    if array.data.device_id != device:
        raise ArgumentError(f"{name} is on device {array.data.device_id}, not on device {device}")
    return int(array.data.ptr)


@functools.cache
def _overflows(dtype: object) -> bool:
    return str(dtype).removeprefix("torch.") == "float16"


def fixed_part(alpha: float | None, pass_: str, a: Array) -> float:
    """What of alpha a plan must hold, or a float16 sum would leave its range before it is scaled.

    It is one of a few powers of 16. A filter gradient's small alpha is a learning rate, which
    would need new plans as it decays, so the repair step takes the rare sum that overflows.
    """
    if alpha is None or not _overflows(getattr(a, "dtype", "float16")):
        return 1.0
    least = 1 if pass_ == "backward_filter" else 1 / _FURTHEST
    size = min(max(abs(alpha), least), _FURTHEST)
    return float(_STEP ** math.floor(math.log2(size) / math.log2(_STEP)))


def at_once(
    pass_: str, a: Array, alpha: Scalar, beta: Scalar, extra: Extra | None
) -> tuple[float, float, Extra] | None:
    """A plan's alpha and beta, and the factors, for the commonest kinds of scalar; else None."""
    residual, activation, factor, _ = extra or _NOTHING
    if factor or not (isinstance(beta, _NUMBERS) and abs(beta) < _LARGEST):
        return None
    if isinstance(alpha, _NUMBERS):
        if (alpha == 1 and beta in (0, 1)) or not abs(alpha) < _LARGEST:
            return None
        fixed = fixed_part(alpha, pass_, a)
        extra = Extra(residual, activation, ("", ""), (alpha / fixed, float(beta)))
    elif type(alpha) is type(a) and is_cupys(a):
        fixed, factors = 1.0, (pointer(alpha, "alpha", a.data.device_id), 1.0, float(beta))
        extra = Extra(residual, activation, (_NAMES[alpha.dtype.char], ""), factors)
    else:
        return None
    return fixed, 1 if beta else 0, extra


class Factors(Loan):
    """Holds the factors of one call on the current stream. The rest is for `Extra`."""

    def __init__(self, alpha: Scalar, beta: Scalar) -> None:
        super().__init__()
        given = {"alpha": alpha, "beta": beta}
        with relaxed_capture():
            self._held = {k: self.view(v, k) for k, v in given.items() if type(v) is not float}
            keep_if_capturing(self._held)
        self.dtypes, addresses = described(self._held, current_context().device)
        self.values = *addresses, *(1.0 if k in self._held else v for k, v in given.items())


def described(arrays: Mapping[str, Array], device: int) -> tuple[tuple[str, str], Addresses]:
    """The fields of a `Factor` and its addresses, for those of alpha and beta that are arrays."""
    addresses = tuple(pointer(array, name, device) for name, array in arrays.items())
    alpha, beta = (arrays[name].dtype.name if name in arrays else "" for name in ("alpha", "beta"))
    return (alpha, beta), addresses


def split(**given: Scalar) -> tuple[list[float], dict[str, Array]]:
    """Scalars that are kept beyond one call, as numbers and the arrays to multiply them by."""
    numbers = {name: checked(value, name) for name, value in given.items()}
    with Loan() as loan:
        arrays = {name: loan.view(given[name], name) for name in given if numbers[name] is None}
    return [1.0 if each is None else each for each in numbers.values()], arrays
