"""The ``cudnn-select`` command."""

from .app import main

__all__ = ["main"]
