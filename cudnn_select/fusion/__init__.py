"""What a pass does to values as it reads and writes them.

`op.py` says what an op is, and `fusion.py` holds several as one value. `blend.py` has the ops of a
layer's epilogue, `stored.py` those about the form in memory, `borders.py` those of filters, and
`prologue.py` and `neighbours.py` those of the layers before and after it.
"""

from .blend import Accumulate, Activation, Bias, Blended, Factor, Residual, Scale
from .borders import Border, Sparse
from .fusion import PLAIN, Fusion
from .neighbours import Gain, Gate, Shortcut, Statistics
from .op import Op, Operand, Values
from .prologue import Centre, History, PixelScale, PlaneScale, PlaneShift, Preactivation
from .stored import (
    ConvertInput,
    ConvertOutput,
    ConvertWeights,
    OutputPitch,
    Pitch,
    Stored,
    Unrounded,
    Whole,
)

__all__ = [
    "PLAIN",
    "Accumulate",
    "Activation",
    "Bias",
    "Blended",
    "Border",
    "Centre",
    "ConvertInput",
    "ConvertOutput",
    "ConvertWeights",
    "Factor",
    "Fusion",
    "Gain",
    "Gate",
    "History",
    "Op",
    "Operand",
    "OutputPitch",
    "Pitch",
    "PixelScale",
    "PlaneScale",
    "PlaneShift",
    "Preactivation",
    "Residual",
    "Scale",
    "Shortcut",
    "Sparse",
    "Statistics",
    "Stored",
    "Unrounded",
    "Values",
    "Whole",
]
