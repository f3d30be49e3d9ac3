"""cuDNN's own convolution calls, on GPU arrays or plain addresses. It does not import CuPy."""

from ..errors import CudnnError
from .classic import AlgorithmResult, Convolution, Preference
from .descriptors import ConvolutionDescriptor, FilterDescriptor, TensorDescriptor
from .enums import (
    BackwardDataAlgorithm,
    BackwardFilterAlgorithm,
    BehaviorNote,
    ConvolutionMode,
    DataType,
    ForwardAlgorithm,
    HeuristicMode,
    KnobType,
    MathType,
    NumericalNote,
    TensorFormat,
)
from .graph import Engine, EngineConfig, Graph, TensorSpec
from .handle import Handle
from .library import library_path, version
from .plan import Plan
from .profile import DeviceProfile

__all__ = [
    "AlgorithmResult",
    "BackwardDataAlgorithm",
    "BackwardFilterAlgorithm",
    "BehaviorNote",
    "Convolution",
    "ConvolutionDescriptor",
    "ConvolutionMode",
    "CudnnError",
    "DataType",
    "DeviceProfile",
    "Engine",
    "EngineConfig",
    "FilterDescriptor",
    "ForwardAlgorithm",
    "Graph",
    "Handle",
    "HeuristicMode",
    "KnobType",
    "MathType",
    "NumericalNote",
    "Plan",
    "Preference",
    "TensorDescriptor",
    "TensorFormat",
    "TensorSpec",
    "library_path",
    "version",
]
