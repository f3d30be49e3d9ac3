"""What happens to a result on its way out."""

from __future__ import annotations

from typing import NamedTuple

from ..problem import Problem


class Epilogue(NamedTuple):
    """``out = alpha * value + bias * (the bias of its channel) + beta * out``.

    With `bias` None there is no bias, and with `beta` 0 the old `out` is never read.
    """

    alpha: float = 1.0
    beta: float = 0.0
    bias: float | None = None

    @classmethod
    def of(cls, alpha: float, beta: float, biased: bool) -> Epilogue:
        """That of a layer's call, whose alpha scales the bias too."""
        return cls(alpha, beta, alpha if biased else None)

    @classmethod
    def trial(cls, p: Problem) -> Epilogue:
        """What stands for the caller's while candidates are compared."""
        return cls.of(1.5, 0.5, True).share(p)

    def share(self, p: Problem) -> Epilogue:
        """The part of this that a problem says that it has."""
        return Epilogue(
            self.alpha if p.scaled else 1.0,
            self.beta if p.accumulates else 0.0,
            (self.alpha if p.scaled else 1.0) if p.bias else None,
        )


PLAIN = Epilogue()
