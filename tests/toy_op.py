"""An op that the package has never heard of."""

from dataclasses import dataclass
from typing import ClassVar

from cudnn_select.fusion import Op, Operand


@dataclass(frozen=True)
class Tilt(Op):
    """Each channel's own gain, and then one offset."""

    offset: float = 0.25

    numbers: ClassVar = {"offset": offset}
    operands = (Operand("gain", "channel"),)
    cuda = "value = value * widen(o.gain[channel]) + Real(o.offset);"

    def reference(self, values, operands):
        return values * operands["gain"] + self.offset
