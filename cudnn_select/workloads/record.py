"""Writes down the convolutions that a program runs, when CUDNN_SELECT_RECORD names a file."""

from __future__ import annotations

import os

from ..errors import warn_once
from .fields import PARSERS, format_layer
from .layer import Layer

VARIABLE = "CUDNN_SELECT_RECORD"
_HEADER = ",".join(PARSERS) + "\n"


def destination() -> str | None:
    return os.environ.get(VARIABLE) or None


def append(path: str, layer: Layer) -> None:
    """Add a row with a single write, so that processes can share the file and a kill loses none."""
    cells = format_layer(layer)
    try:
        with open(os.path.expanduser(path), "a+b", buffering=0) as file:
            file.seek(0)
            start = file.read(len(_HEADER))
            if start and start != _HEADER.encode():
                raise OSError("it exists, and is not a recording of this release")
            row = ",".join(cells.values()) + "\n"
            file.write((row if start else _HEADER + row).encode())
    except OSError as error:
        warn_once(f"record {path}", f"cannot record convolutions in {path}: {error}")
