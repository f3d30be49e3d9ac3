"""What a choice must respect: memory, precision, repeatability and time."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, SupportsFloat

import numpy as np

from .dtypes import DTYPES
from .errors import ArgumentError, ArgumentTypeError, UnsupportedError, require
from .text import format_size

#: Values of an environment variable that switch something off.
OFF = ("", "0", "off", "none", "false", "no")
#: The fields of a policy that are True or False.
SWITCHES = "allow_tf32", "deterministic", "strict_nan", "allow_transforms"
#: Why an FFT or a Winograd engine is dropped from a ranking.
BARRED_TRANSFORM = "it is a transform, and allow_transforms is False"

_LARGEST = 2**100  # bytes; more limits nothing either
_UNITS = {"": 1, "B": 1}
_UNITS |= {f"{prefix}B": 1000**power for power, prefix in enumerate("KMGT", 1)}
_UNITS |= {f"{prefix}IB": 1024**power for power, prefix in enumerate("KMGT", 1)}


def is_finite(number: SupportsFloat) -> bool:
    try:
        return math.isfinite(number)
    except OverflowError:  # an int that no float holds
        return False


def parse_size(size: int | str | None, name: str = "workspace_limit") -> int | None:
    """Bytes from an int or from text such as ``8MiB`` or ``1.5 GB``."""
    if size is None:
        return None
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([A-Z]*)\s*", size.upper())
        if not match or match[2] not in _UNITS:
            raise ArgumentError(f"{name}={size!r} is not a size; write it like '8MiB' or '1.5GB'")
        return int(min(Decimal(match[1]), Decimal(_LARGEST)) * _UNITS[match[2]])
    if isinstance(size, bool) or not isinstance(size, Integral):
        raise ArgumentTypeError(f"{name} must be an int of bytes or text like '8MiB', not {size!r}")
    if size < 0:
        raise ArgumentError(f"{name}={size} is negative; use None for no limit")
    return min(int(size), _LARGEST)


@dataclass(frozen=True)
class Policy:
    workspace_limit: int | None = None
    allow_tf32: bool = False
    deterministic: bool = False
    strict_nan: bool = True
    time_budget: float = 1.0
    allow_transforms: bool = False
    frugal: bool = False  # within a model, whose activations leave little room for workspace

    def __post_init__(self) -> None:
        for name in SWITCHES:
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise ArgumentTypeError(
                    f"{name} must be True or False, not {getattr(self, name)!r}"
                )
            object.__setattr__(self, name, bool(getattr(self, name)))
        budget: object = self.time_budget
        if not isinstance(budget, Real):
            raise ArgumentTypeError(f"time_budget must be a number of seconds, not {budget!r}")
        if not is_finite(budget) or budget < 0:
            raise ArgumentError(f"time_budget must be finite and not negative, not {budget}")
        object.__setattr__(self, "time_budget", float(budget))

    @property
    def arguments(self) -> dict[str, Any]:
        """As a layer takes them."""
        return {name: value for name, value in vars(self).items() if name != "frugal"}

    def fits(self, workspace: int) -> bool:
        return self.workspace_limit is None or workspace <= self.workspace_limit

    def require_fit(self, workspace: int) -> None:
        if not self.fits(workspace):
            raise UnsupportedError(
                f"it needs {format_size(workspace)} of workspace, more than the limit of "
                f"{format_size(self.workspace_limit)}"
            )

    @property
    def takes_transforms(self) -> bool:
        return self.allow_transforms or not self.strict_nan

    def require_transforms(self) -> None:
        require(self.takes_transforms, BARRED_TRANSFORM)

    def within(self, room: int) -> Policy:
        """This policy with at most `room` bytes of workspace."""
        return replace(self, workspace_limit=room) if self.fits(room) else self

    def uses_tf32(self, dtype: str) -> bool:
        return self.allow_tf32 and DTYPES[dtype].has_tf32

    def numerics(self, dtype: str) -> tuple[bool, ...]:
        """The rules that decide which candidates may run on `dtype`."""
        return self.uses_tf32(dtype), self.deterministic, self.strict_nan, self.takes_transforms
