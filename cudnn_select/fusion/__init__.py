"""What a pass does to values as it reads and writes them.

`op.py` says what an op is, and `fusion.py` holds several as one value. `blend.py` has the ops of a
layer's epilogue, `stored.py` those about the form in memory, and `borders.py` those of filters.
"""

from .blend import Accumulate, Activation, Bias, Blended, Factor, Residual, Scale
from .borders import Border, Sparse
from .fusion import PLAIN, Fusion
from .op import Op, Operand, Values
from .stored import ConvertInput, ConvertOutput, ConvertWeights, Pitch, Stored, Unrounded, Whole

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
    "Op",
    "Operand",
    "Pitch",
    "Residual",
    "Scale",
    "Sparse",
    "Stored",
    "Unrounded",
    "Values",
    "Whole",
]
