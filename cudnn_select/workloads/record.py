"""Writes down the convolutions that a program runs, when CUDNN_SELECT_RECORD names a file."""

from __future__ import annotations

import os

from ..errors import warn_once
from .fields import PARSERS, format_layer
from .layer import Layer

VARIABLE = "CUDNN_SELECT_RECORD"
_HEADER = ",".join(PARSERS) + "\n"
_LATER = "residual", "activation", "mixed"  # columns that earlier recordings do not have
_FIRST_HEADER = ",".join(name for name in PARSERS if name not in _LATER) + "\n"


def destination() -> str | None:
    return os.environ.get(VARIABLE) or None


def append(path: str, layer: Layer) -> None:
    """Add a row with a single write, so that processes can share the file and a kill loses none."""
    cells = format_layer(layer)
    try:
        with open(os.path.expanduser(path), "a+b", buffering=0) as file:
            file.seek(0)
            start = file.read(len(_HEADER))
            if start.startswith(_FIRST_HEADER.encode()):
                if any(cells.pop(name) not in ("", "false") for name in _LATER):
                    raise OSError(f"it lacks the columns {', '.join(_LATER)}; start a new one")
            elif start and start != _HEADER.encode():
                raise OSError("it exists, and is not a recording")
            row = ",".join(cells.values()) + "\n"
            file.write((row if start else _HEADER + row).encode())
    except OSError as error:
        warn_once(f"record {path}", f"cannot record convolutions in {path}: {error}")
