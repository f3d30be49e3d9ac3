"""An alpha and a beta that are given at each launch, so that a new value costs no new plan."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from numbers import Real
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError
from ..lowlevel.driver import relaxed_capture
from ..policy import is_finite
from ..runtime import foreign
from ..runtime.arrays import Array
from ..runtime.capture import current_capture, is_capturing
from ..runtime.context import current_context
from ..runtime.cuda import cupy
from ..runtime.foreign import Loan
from .routes import Extra

#: A real number, or a 0-d float32 or float64 array on the GPU.
Scalar = Any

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
    """The address of a CuPy scalar, plus 1 if it is a float64."""
    if array.shape or array.dtype.char not in "fd":
        raise ArgumentTypeError(
            f"{name} must be a real number or a 0-d float32 or float64 array, not {array.dtype} of "
            f"shape {array.shape}"
        )
    if array.data.device_id != device:
        raise ArgumentError(f"{name} is on device {array.data.device_id}, not on device {device}")
    return int(array.data.ptr + (array.dtype.char == "d"))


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
    residual, activation, factors = extra or (None, None, None)
    if factors or not (isinstance(beta, _NUMBERS) and abs(beta) < _LARGEST):
        return None
    if isinstance(alpha, _NUMBERS):
        if (alpha == 1 and beta in (0, 1)) or not abs(alpha) < _LARGEST:
            return None
        fixed = fixed_part(alpha, pass_, a)
        factors = 0, 0, alpha / fixed, beta
    elif type(alpha) is type(a) is cupy().ndarray:
        fixed, factors = 1.0, (pointer(alpha, "alpha", a.data.device_id), 0, 1, beta)
    else:
        return None
    return fixed, 1 if beta else 0, Extra(residual, activation, factors)


class Factors(Loan):
    """Holds the factors of one call on the current stream. `values` is `Extra.factors`."""

    def __init__(self, alpha: Scalar, beta: Scalar) -> None:
        super().__init__()
        context, self._held = current_context(), list[object]()
        capturing, numbers, pointers = is_capturing(context.stream), [1.0, 1.0], [0, 0]
        with relaxed_capture() if capturing else contextlib.nullcontext():
            for place, (name, value) in enumerate((("alpha", alpha), ("beta", beta))):
                if type(value) is float:
                    numbers[place] = value
                    continue
                self._held.append(array := self.view(value, name))
                pointers[place] = pointer(array, name, context.device)
            if capturing:
                current_capture(context.stream).kept += self._held
        self.values = *pointers, *numbers


def split(value: Scalar, name: str) -> tuple[float, Array | None]:
    """A scalar that is kept beyond one call, as a number and an array to multiply it by."""
    if (number := checked(value, name)) is not None:
        return number, None
    with Loan() as loan:
        return 1.0, loan.view(value, name)
