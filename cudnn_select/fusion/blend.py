"""A layer's epilogue: ``activation(alpha * (sums + bias) + beta * out + residual)``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from ..activations import FUNCTIONS, LEAKY
from .op import Op, Operand, Values


@dataclass(frozen=True)
class Blended(Op):
    """`Blend` in element.cuh does these, in any kernel of ours that writes a result."""

    @property
    def arguments(self) -> Mapping[str, float]:
        return {}  # every kernel has alpha, beta and the bias's scale


@dataclass(frozen=True)
class Bias(Blended):
    """`scale` is not 1 only after steps that have applied alpha without it."""

    dtype: str = ""
    scale: float = 1.0
    stage = 0

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Operand("bias", "channel", self.dtype),)

    @property
    def macros(self) -> Mapping[str, int]:
        return {"WIDE_BIAS": 1} if self.dtype else {}

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        return values + self.scale * operands["bias"]


@dataclass(frozen=True)
class Scale(Blended):
    alpha: float = 0.75
    stage = 1
    numbers: ClassVar = {"alpha": alpha}

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        return self.alpha * values


@dataclass(frozen=True)
class Factor(Blended):
    """Alpha and beta are multiplied by factors that come with each launch.

    Those with a dtype are on the GPU. Two more may follow a launch's addresses, as numbers.
    """

    of_alpha: str = ""
    of_beta: str = ""
    stage = 2

    @property
    def operands(self) -> tuple[Operand, ...]:
        dtypes = {"of_alpha": self.of_alpha, "of_beta": self.of_beta}
        return tuple(Operand(name, "tensor", dtype) for name, dtype in dtypes.items() if dtype)

    @property
    def macros(self) -> Mapping[str, int]:
        return {each.name.upper(): 1 for each in self.operands}

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        return operands.get("of_alpha", 1) * values


@dataclass(frozen=True)
class Accumulate(Blended):
    """Adds beta times the old `out`, which is otherwise never read."""

    beta: float = 0.5
    stage = 3
    numbers: ClassVar = {"beta": beta}

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        return values + self.beta * operands.get("of_beta", 1) * operands["out"]


@dataclass(frozen=True)
class Residual(Blended):
    """Adds a tensor that is laid out as `out`, which it may be."""

    stage = 4
    operands = (Operand("residual", "element"),)
    macros: ClassVar = {"RESIDUAL": 1}

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        return values + operands["residual"]


@dataclass(frozen=True)
class Activation(Blended):
    name: str
    slope: float = 0.0
    stage = 5

    hides_errors = True

    @property
    def arguments(self) -> Mapping[str, float]:
        return {"slope": self.slope}

    @property
    def typical(self) -> Activation:
        return replace(self, slope=0.25) if self.name == LEAKY else self

    @property
    def macros(self) -> Mapping[str, int]:
        return {"ACTIVATION": 1, self.name.upper(): 1}

    def reference(self, values: Values, operands: Mapping[str, Values]) -> Values:
        return FUNCTIONS[self.name](values, self.slope)
