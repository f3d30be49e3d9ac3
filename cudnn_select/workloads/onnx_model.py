"""Reads the convolutions of an ONNX model, through shape inference and without external weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, InstallationError
from ..problem import Padding, Shape, ceil_div
from .fields import default_name, plain_name
from .layer import Layer

LARGEST_MODEL = 2**31  # protobuf's own limit
_DTYPES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}
_SHAPE_DATA = 1024  # elements; larger constants are weights, which no shape depends on

_Tensors = dict[str, tuple[int, list[int | None]]]


def _onnx() -> Any:
    try:
        import onnx
        import onnx.inliner
    except ImportError:
        raise InstallationError("reading an ONNX model needs `pip install onnx`") from None
    return onnx


def _fix_inputs(graph: Any, batch: int | None, shapes: Mapping[str, Shape], path: Path) -> None:
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in constants}
    if "" in shapes and len(inputs) == 1:
        shapes = {next(iter(inputs)): shapes[""]}
    if shapes.keys() - inputs.keys():
        names = plain_name(", ".join(inputs))
        raise ArgumentError(f"write --input-shape NAME=SHAPE with an input of {path}: {names}")
    for place, (name, value) in enumerate(inputs.items()):
        shape = value.type.tensor_type.shape
        if name in shapes:
            if shape.dim and len(shape.dim) != len(shapes[name]):
                raise ArgumentError(f"input {name!r} of {path} has {len(shape.dim)} axes")
            del shape.dim[:]
            for size in shapes[name]:
                shape.dim.add().dim_value = size
        if batch and shape.dim and (place == 0 or shape.dim[0].dim_value < 1):
            shape.dim[0].dim_value = batch
    if batch or shapes:  # shapes that were saved with the model no longer hold
        del graph.value_info[:]
        for value in graph.output:
            value.type.tensor_type.ClearField("shape")


def _drop_weights(graph: Any, onnx: Any) -> None:
    """Turn weights into inputs, so that inference neither copies nor looks for their data."""
    declared = {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if prod(tensor.dims) > _SHAPE_DATA or tensor.data_location == tensor.EXTERNAL:
            if tensor.name not in declared:
                info = onnx.helper.make_tensor_value_info(
                    tensor.name, tensor.data_type, tensor.dims
                )
                graph.input.append(info)
            del graph.initializer[index]


def _convolutions(graph: Any, outer: _Tensors) -> Iterator[tuple[Any, _Tensors]]:
    tensors = dict(outer)
    for value in (*graph.input, *graph.value_info, *graph.output):
        kind = value.type.tensor_type
        sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim]
        tensors[value.name] = kind.elem_type, sizes
    tensors |= {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and node.domain in ("", "ai.onnx"):
            yield node, tensors
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _convolutions(attribute.g, tensors)


def _shape(tensors: _Tensors, name: str) -> list[int]:
    sizes = tensors.get(name, (0, []))[1]
    known = [size for size in sizes if size]
    if not sizes or len(known) < len(sizes):
        flag = "--batch N" if sizes and all(sizes[1:]) else "--input-shape [NAME=]1x3x224x224"
        shown = "x".join(str(size or "?") for size in sizes) or "unknown"
        raise ValueError(f"the shape of {name!r} is {shown}; give {flag}")
    return known


def _split(totals: Sequence[int], odd_cell_after: bool) -> Padding:
    halves = [(total // 2, total - total // 2) for total in totals]
    return tuple(pair if odd_cell_after else (pair[1], pair[0]) for pair in halves)


def _layer(node: Any, tensors: _Tensors, options: Mapping[str, Any]) -> Layer:
    (n, c, *size), (first, second, *kernel) = (_shape(tensors, name) for name in node.input[:2])
    rank, groups, transposed = len(size), options.get("group", 1), node.op_type == "ConvTranspose"
    stride, dilation = (tuple(options.get(name, [1] * rank)) for name in ("strides", "dilations"))
    extra, pads = (
        tuple(options.get("output_padding", [0] * rank)),
        options.get("pads", [0] * 2 * rank),
    )
    if not 1 <= rank <= 3 or groups < 1 or min(stride) < 1:
        raise ValueError(
            "only 1-D to 3-D convolutions with positive strides and groups are supported"
        )
    spans = [d * (r - 1) + 1 for r, d in zip(kernel, dilation, strict=True)]
    axes, auto = list(zip(size, stride, spans, extra, strict=True)), options.get("auto_pad", b"")
    padding: Padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    if transposed and ("output_shape" in options or auto.startswith(b"SAME")):
        wanted = options.get("output_shape", [i * s for i, s, _, _ in axes])[-rank:]
        natural = [(i - 1) * s + span + e for i, s, span, e in axes]
        totals = [have - want for have, want in zip(natural, wanted, strict=True)]
        extra = tuple(e + max(0, -total) for e, total in zip(extra, totals, strict=True))
        padding = _split([max(0, total) for total in totals], auto == b"SAME_UPPER")
    elif auto.startswith(b"SAME"):
        totals = [max(0, (ceil_div(i, s) - 1) * s + span - i) for i, s, span, _ in axes]
        padding = _split(totals, auto == b"SAME_UPPER")
    if c != (first if transposed else second * groups):
        raise ValueError(f"its input has {c} channels, which its weights do not take")
    layer = Layer(
        n,
        c,
        tuple(size),
        second * groups if transposed else first,
        tuple(kernel),
        stride,
        padding,
        dilation,
        extra,
        groups=groups,
        transposed=transposed,
        bias=len(node.input) > 2 and bool(node.input[2]),
        dtype=_DTYPES.get(tensors[node.input[0]][0]),
    )
    return replace(layer, name=plain_name(node.name) or default_name(layer))


def read_onnx(path: Path, batch: int | None, input_shapes: Mapping[str, Shape]) -> list[Layer]:
    """`input_shapes` are by name; the name "" stands for a model's only input."""
    if path.stat().st_size >= LARGEST_MODEL:
        raise ArgumentError(f"{path} is 2 GiB or more; save the model with external weights")
    onnx = _onnx()
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        _fix_inputs(model.graph, batch, input_shapes, path)
        _drop_weights(model.graph, onnx)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (ArgumentError, OSError):
        raise
    except Exception as error:  # onnx and protobuf have no common base for theirs
        raise ArgumentError(f"{path} is not a readable ONNX model: {error}") from error
    layers = []
    for node, tensors in _convolutions(model.graph, {}):
        try:
            options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            layers.append(_layer(node, tensors, options))
        except (ValueError, TypeError, AttributeError) as error:
            name = plain_name(node.name or "".join(node.output[:1]))
            raise ArgumentError(f"{path}, node {name!r}: {error}") from None
    if not layers:
        raise ArgumentError(f"{path} has no Conv or ConvTranspose node")
    return layers
