"""Turns a workload's name or path into layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import ArgumentError
from ..problem import Shape
from ..runtime.files import expanded
from .layer import Layer, merged
from .onnx.model import read_onnx
from .table import read_csv

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.csv"))}


def read(
    workload: str, batch: int | None = None, input_shapes: Mapping[str, Shape] | None = None
) -> list[Layer]:
    """The layers of a built-in workload, a CSV file or an ONNX model, as they are written."""
    path = BUILT_IN.get(workload) or expanded(workload)
    try:
        if path.suffix.lower() == ".onnx":
            return read_onnx(path, batch, input_shapes or {})
        if input_shapes:
            raise ArgumentError("--input-shape is for ONNX models")
        layers = read_csv(path)
    except FileNotFoundError:
        raise ArgumentError(
            f"{workload} is neither a file nor a built-in workload ({', '.join(BUILT_IN)})"
        ) from None
    except MemoryError:
        raise ArgumentError(f"cannot read {path}: there is too little memory for it") from None
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    return [replace(layer, n=batch) for layer in layers] if batch else layers


def settled(layers: list[Layer], **overrides: Any) -> list[Layer]:
    """The layers with the `overrides` that are not None, with defaults filled in, and merged."""
    changes = {name: value for name, value in overrides.items() if value is not None}
    if "layout" in changes:
        changes.setdefault("memory_order", None)
    layers = [replace(layer, **changes) for layer in layers]
    return merged(
        replace(
            layer,
            dtype=layer.dtype or "float32",
            layout=layer.layout or "NCHW",
            memory_order=layer.memory_order or layer.layout or "NCHW",
        )
        for layer in layers
    )
