"""What happens to a result on its way out."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import activations
from ..problem import Problem


class Epilogue(NamedTuple):
    """``out = activation(alpha * value + bias * (its channel's bias) + beta * out + residual)``.

    With `bias` None there is no bias, and with `beta` 0 the old `out` is never read. A `variable`
    one multiplies alpha and bias by one factor of each launch, and beta by another.
    """

    alpha: float = 1.0
    beta: float = 0.0
    bias: float | None = None
    residual: bool = False
    activation: str = ""
    slope: float = 0.0
    wide_bias: bool = False  # it is held in the type of the sums
    variable: bool = False

    @classmethod
    def of(
        cls, alpha: float, beta: float, biased: bool, activation: object = None, **rest: bool
    ) -> Epilogue:
        """That of a layer's call, whose alpha scales the bias too."""
        name, slope = activations.parse(activation)
        return cls(alpha, beta, alpha if biased else None, activation=name, slope=slope, **rest)

    @classmethod
    def trial(cls, p: Problem) -> Epilogue:
        """What stands for the caller's while candidates are compared."""
        return cls(0.75, 0.5, slope=0.25).share(p)

    def share(self, p: Problem) -> Epilogue:
        """The part of this that a problem says that it has."""
        alpha, beta = self.alpha if p.scaled else 1.0, self.beta if p.accumulates else 0.0
        slope = self.slope if p.activation == activations.LEAKY else 0.0
        bias = alpha if p.bias else None
        return Epilogue(alpha, beta, bias, p.residual, p.activation, slope, p.wide_bias, p.variable)

    @property
    def flags(self) -> dict[str, Any]:
        """What a problem says of it."""
        names = "residual", "activation", "wide_bias", "variable"
        said = {"bias": self.bias is not None, "accumulates": self.beta != 0}
        said["scaled"] = self.alpha != 1 or self.variable
        return said | {name: getattr(self, name) for name in names}

    @property
    def macros(self) -> tuple[tuple[str, int], ...]:
        """What element.cuh compiles in, so that a plain kernel pays for none of it."""
        names = ["RESIDUAL"] * self.residual + ["WIDE_BIAS"] * self.wide_bias
        names += ["VARIABLE"] * self.variable
        names += ["ACTIVATION", self.activation.upper()] * bool(self.activation)
        return tuple((name, 1) for name in names)


PLAIN = Epilogue()
