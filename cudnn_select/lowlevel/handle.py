"""The cuDNN handle."""

from __future__ import annotations

from typing import Any

from ..errors import CudnnError, CudnnMemoryError, NoDeviceError
from .library import call, ffi, version_text
from .native import Native, create, stream_address


class Handle(Native):
    """cuDNN's context on the current device. It serves one thread at a time.

    Parameters
    ----------
    stream : int or stream object, optional
        Where its work is queued; the default stream if omitted.
    """

    __slots__ = ()

    def __init__(self, stream: Any = None) -> None:
        try:
            super().__init__(*create("cudnnHandle_t", ""))
        except CudnnError as error:
            if "ARCH_MISMATCH" in error.status:
                raise NoDeviceError(f"cuDNN {version_text()} has dropped this GPU") from error
            if isinstance(error, CudnnMemoryError) or "NOT_INITIALIZED" not in error.status:
                raise
            raise NoDeviceError(f"cuDNN found no usable GPU or driver: {error}") from error
        if stream is not None:
            self.stream = stream

    @property
    def stream(self) -> int:
        """The stream's address. It can be set from an address or a stream object."""
        out = ffi.new("cudaStream_t *")
        call("cudnnGetStream", self.pointer, out)
        return int(ffi.cast("uintptr_t", out[0]))

    @stream.setter
    def stream(self, stream: Any) -> None:
        call("cudnnSetStream", self.pointer, ffi.cast("cudaStream_t", stream_address(stream)))
