"""Paths, and writing a file so that readers, and a kill halfway, never see part of it."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path

from ..errors import ArgumentError

PARTIAL = ".partial"


def expanded(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ArgumentError(f"the path {path} names a home folder that does not exist") from None


def read_at_most(path: Path, largest: int) -> bytearray:
    """Raises ValueError for more. A pipe or a device does not say its size."""
    data = bytearray()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            data += chunk
            if len(data) > largest:
                raise ValueError(f"it is larger than {largest >> 20} MiB")
    return data


def write_whole(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Write beside `path`, then rename. The name is unique across the hosts of a shared disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
