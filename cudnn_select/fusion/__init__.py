"""What a pass does to values as it reads and writes them.

`op.py` says what an op is, and `fusion.py` holds several as one value. `blend.py` has the ops of a
layer's epilogue, `stored.py` those about the form in memory, `borders.py` those of filters, and
`neighbours.py` those of the layers around it.
"""

from .blend import Accumulate, Activation, Bias, Blended, Factor, Residual, Scale
from .borders import Border, Sparse
from .fusion import PLAIN, Fusion
from .neighbours import Gain, Gate, Shortcut, Statistics
from .op import Op, Operand, Values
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
    "ConvertInput",
    "ConvertOutput",
    "ConvertWeights",
    "Factor",
    "Fusion",
    "Gain",
    "Gate",
    "Op",
    "Operand",
    "OutputPitch",
    "Pitch",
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
