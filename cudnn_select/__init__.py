"""Finds the fastest correct way to run a convolution on an NVIDIA GPU."""

from .calls.prepared import Prepared
from .conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from .errors import CudnnSelectError, CudnnSelectWarning, UnsupportedError
from .runtime.host import hosted
from .tuning.cache import Cache
from .tuning.choice import Choice, Trial

__version__ = "0.3.0"
__all__ = [
    "Cache",
    "Choice",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CudnnSelectError",
    "CudnnSelectWarning",
    "Prepared",
    "Trial",
    "UnsupportedError",
    "hosted",
]
