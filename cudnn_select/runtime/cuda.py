"""Imports CuPy, and says what is missing if the process cannot use a GPU."""

from __future__ import annotations

import os
from typing import Any

from ..errors import InstallationError, NoDeviceError
from ..lowlevel.installation import INSTALL_HINT

_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent used the GPU; "
    "start workers with multiprocessing's 'spawn' or 'forkserver' method"
)
BLOCKING = "CUDA_LAUNCH_BLOCKING"

_module: Any = None
_forked = False


def refuse_if_forked() -> None:
    if _forked:
        raise NoDeviceError(_FORKED)


def cupy() -> Any:
    """The CuPy module, once it is known to have a GPU."""
    global _module
    refuse_if_forked()
    if _module is None:
        try:
            import cupy as module
        except ImportError as error:
            cause = str(error).strip().splitlines()[0]
            raise InstallationError(f"cannot import CuPy: {cause}.\n{INSTALL_HINT}") from error
        try:
            module.cuda.runtime.getDeviceCount()
            module.cuda.runtime.getDevice()
        except RuntimeError as error:
            forked = "cudaErrorInitializationError" in str(error)
            advice = _FORKED if forked else "check that `nvidia-smi` lists one"
            raise NoDeviceError(f"no usable NVIDIA GPU ({error}); {advice}") from error
        _module = module
    return _module


def current_device() -> int:
    return int(cupy().cuda.runtime.getDevice())


def on_device(device: int) -> Any:
    """A context manager."""
    return cupy().cuda.Device(device)


def launches_block() -> bool:
    return os.environ.get(BLOCKING, "").strip() not in ("", "0")


def driver_version() -> int:
    return int(cupy().cuda.runtime.driverGetVersion())


def missing_gpu() -> str | None:
    """Why this process cannot run convolutions, or None if it can."""
    try:
        cupy()
    except (InstallationError, NoDeviceError) as error:
        return str(error)
    return None


def _note_fork() -> None:
    global _forked
    _forked = _module is not None


os.register_at_fork(after_in_child=_note_fork)
