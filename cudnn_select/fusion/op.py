"""What every op says of itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

#: Some elements of a tensor, in float64.
Values = Any

#: Every op, by the name that it is stored under.
OPS: dict[str, type[Op]] = {}


class Operand(NamedTuple):
    """An array that an op reads, or a statistic that it writes. Kernels have it as ``o.NAME``.

    A plane is one channel of one sample.
    """

    name: str
    per: Literal["tensor", "channel", "plane", "pixel", "element", "history", "statistic"]
    dtype: str = ""  # empty for that of the problem
    neutral: float = 0  # with this value it leaves the sums as they are


@dataclass(frozen=True)
class Op:
    """One thing that is done to each value. A subclass is frozen data, with its numbers as fields.

    One that gives `cuda` and `reference` runs everywhere: in a kernel of its own, unless the solver
    absorbs it.
    """

    #: Ops run in the order of their stages.
    stage: ClassVar[int] = 10
    #: Statements that change `value`. They can read `channel`, `index`, and ``o.NAME``,
    #: and in a load op on channels last also `plane` and `pixel`.
    cuda: ClassVar[str] = ""
    #: The fields that sway no choice, and what they are while candidates are compared.
    numbers: ClassVar[Mapping[str, float]] = {}

    def __init_subclass__(cls) -> None:
        OPS[cls.__name__] = cls

    @property
    def typical(self) -> Self:
        return replace(self, **self.numbers)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return ()

    @property
    def arguments(self) -> Mapping[str, float]:
        """The numbers that kernels have as ``o.NAME``."""
        return {name: getattr(self, name) for name in self.numbers}

    @property
    def macros(self) -> Mapping[str, int]:
        """What tells a kernel that absorbs it, so that other kernels pay nothing."""
        return {}

    @property
    def hides_errors(self) -> bool:
        """If so, the check also looks at results with the op turned off."""
        return bool(self.cuda)

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        """What it makes of some results. `operands` also has the old "out"."""
        return values
