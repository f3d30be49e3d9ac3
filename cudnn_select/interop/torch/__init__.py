"""cudnn_select for PyTorch: a back end for torch.compile, `accelerate`, and the functions.

A call of PyTorch's (`calls.py`) becomes a `Task` (`task.py`) for each pass, which a `Runner`
(`runner.py`) launches through a plan. `comparison.py` times it against PyTorch's own, `verdicts.py`
keeps the result and says whether ours is worth it, and `precision.py` settles TF32. `budget.py`
says what is measured first, and `payback.py` when a new size is. `eager/` and `compiler/` are the
two ways in, and `reports.py` shows what they decided.
"""

from .compiler.backend import backend
from .eager.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from .eager.models import accelerate, restore, trial
from .reports import Decision, decisions, report

__all__ = [
    "Decision",
    "accelerate",
    "backend",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "decisions",
    "report",
    "restore",
    "trial",
]
