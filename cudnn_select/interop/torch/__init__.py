"""cudnn_select for PyTorch: a back end for torch.compile, `accelerate`, and the functions."""

from .compiler.backend import backend
from .functional import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from .modules import accelerate, restore, trial
from .reports import report

__all__ = [
    "accelerate",
    "backend",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "report",
    "restore",
    "trial",
]
