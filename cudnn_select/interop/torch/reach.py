"""The classes that models saved by release 0.2 name."""

from .eager.hooks import Accelerator
from .eager.hooks import Hook as Reach

__all__ = ["Accelerator", "Reach"]
