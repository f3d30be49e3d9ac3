"""The exceptions and warnings that the package raises."""

from __future__ import annotations

import warnings


class CudnnSelectError(Exception):
    """Base of every error raised by this package."""


class ArgumentError(CudnnSelectError, ValueError):
    """An argument has a value that cannot be used."""


class ArgumentTypeError(CudnnSelectError, TypeError):
    """An argument has a type or dtype that cannot be used."""


class InstallationError(CudnnSelectError, RuntimeError):
    """CuPy, cuDNN or another library is missing or broken."""


class NoDeviceError(CudnnSelectError, RuntimeError):
    """This process has no GPU that it can use."""


class UnsupportedError(CudnnSelectError, RuntimeError):
    """A candidate, or every candidate, cannot run a problem under the policy."""


class WrongResultError(UnsupportedError):
    """A candidate could run a problem, but its results cannot be trusted."""


class StorageError(CudnnSelectError, OSError):
    """A cache's folder cannot be changed."""


class FrozenError(CudnnSelectError, AttributeError):
    """A layer's argument cannot be changed."""


class OutOfMemoryError(CudnnSelectError, MemoryError):
    """The GPU has too little free memory."""


class CudnnError(CudnnSelectError, RuntimeError):
    """A call into cuDNN, cuBLAS or the CUDA driver failed.

    Attributes
    ----------
    function, status, detail : str
        The C function, the name of the status that it returned, and the library's explanation.
    """

    def __init__(self, function: str, status: str, detail: str = "") -> None:
        super().__init__(function, status, detail)
        self.function, self.status, self.detail = function, status, detail

    def __str__(self) -> str:
        summary = f"{self.function} failed with {self.status}"
        return f"{summary}: {self.detail}" if self.detail else summary


class CudnnMemoryError(CudnnError, OutOfMemoryError):
    """A native library could not allocate memory of its own."""


class CudnnSelectWarning(RuntimeWarning):
    """Something went wrong that costs speed, or that costs precision if it says so."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Warn about `topic` the first time that it comes up in this process."""
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, CudnnSelectWarning, stacklevel=2)
