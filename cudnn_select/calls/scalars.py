"""An alpha and a beta that are read on the device, so that a new value costs no new plan."""

from __future__ import annotations

import contextlib
import functools
import math
from numbers import Real
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError
from ..lowlevel.driver import relaxed_capture
from ..policy import is_finite
from ..program.executable import scalar_writer
from ..runtime import foreign, memory
from ..runtime.arrays import Array
from ..runtime.capture import current_capture, is_capturing
from ..runtime.context import current_context
from ..runtime.foreign import Loan

#: A real number, or a 0-d float32 or float64 array on the GPU.
Scalar = Any

_STEP, _LEAST = 16, 2.0**-24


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


def fixed_part(alpha: float | None, pass_: str, dtype: object) -> float:
    """What of a small alpha a plan must hold, or a float16 sum would overflow before it is scaled.

    It is one of seven powers of two. cuDNN's filter gradients round first whatever we do.
    """
    if alpha is None or abs(alpha) >= 1 or pass_ == "backward_filter" or not _overflows(dtype):
        return 1.0
    return float(_STEP ** math.floor(math.log2(max(abs(alpha), _LEAST)) / math.log2(_STEP)))


class OnDevice(Loan):
    """Holds the factors of one call on the current stream. `pointers` has 0 for a factor of 1."""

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
            if numbers != [1, 1]:
                self._held.append(block := memory.allocate(16, "alpha and beta"))
                scalar_writer(context)(context.stream, block.ptr, *numbers)
                pointers = [pointers[0] or block.ptr + 1, pointers[1] or block.ptr + 9]
            if capturing:
                current_capture(context.stream).kept += self._held
        self.pointers = pointers[0], pointers[1]


def split(value: Scalar, name: str) -> tuple[float, Array | None]:
    """A scalar that is kept beyond one call, as a number and an array to multiply it by."""
    if (number := checked(value, name)) is not None:
        return number, None
    with Loan() as loan:
        return 1.0, loan.view(value, name)
