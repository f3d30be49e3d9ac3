"""The activations that an epilogue can end with, and what each computes."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from .errors import ArgumentError, ArgumentTypeError

#: None, a name, or ``("leaky_relu", slope)``.
ActivationArgument = str | tuple[str, float] | None

LEAKY = "leaky_relu"
_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


#: In float64, from values and the slope. element.cuh has the same names.
FUNCTIONS: dict[str, Callable[[Any, float], Any]] = {
    "": lambda x, _: x,
    "relu": lambda x, _: np.maximum(x, 0),
    "relu6": lambda x, _: np.clip(x, 0, 6),
    "silu": lambda x, _: x * _sigmoid(x),
    "gelu": lambda x, _: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "tanh": lambda x, _: np.tanh(x),
    "sigmoid": lambda x, _: _sigmoid(x),
    LEAKY: lambda x, slope: np.where(x < 0, slope * x, x),
}
NAMES = tuple(name for name in FUNCTIONS if name not in ("", LEAKY))


def parse(activation: object) -> tuple[str, float]:
    """Its name, which is empty for None, and its slope."""
    match activation:
        case None:
            return "", 0.0
        case str() if activation in NAMES:
            return activation, 0.0
        case tuple(("leaky_relu", Real() as slope)) if math.isfinite(float(slope)):
            return LEAKY, float(slope)
    error = ArgumentError if isinstance(activation, str | tuple) else ArgumentTypeError
    names = ", ".join(map(repr, NAMES))
    raise error(f"activation must be None, {names} or ({LEAKY!r}, slope), not {activation!r}")


def argument(name: str, slope: float) -> ActivationArgument:
    """The reverse of `parse`."""
    return (name, slope) if name == LEAKY else name or None
