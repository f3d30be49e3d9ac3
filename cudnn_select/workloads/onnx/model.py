"""From a model's nodes to layers. What cannot become one is named in a warning."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from ...errors import ArgumentError, CudnnSelectWarning, InstallationError
from ...problem import Padding, Shape, ceil_div
from ..fields import default_name, plain_name
from ..layer import Layer
from . import epilogues, shapes
from .shapes import Tensors

LARGEST_MODEL = 2**31  # protobuf's own limit
_DTYPES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}
_QUANTISED = "QLinearConv", "ConvInteger", "QLinearConvTranspose"


def _onnx() -> Any:
    try:
        import onnx
        import onnx.inliner
        import onnx.reference
    except ImportError:
        raise InstallationError("reading an ONNX model needs `pip install onnx`") from None
    return onnx


def _shape(tensors: Tensors, name: str) -> list[int]:
    sizes = tensors.get(name, (0, []))[1]
    known = [size for size in sizes if size]
    if not sizes or len(known) < len(sizes):
        shown = "x".join(str(size or "?") for size in sizes) or "unknown"
        raise LookupError(f"the shape of {plain_name(name)!r} is {shown}")
    return known


def _split(totals: Sequence[int], odd_cell_after: bool) -> Padding:
    halves = [(total // 2, total - total // 2) for total in totals]
    return tuple(pair if odd_cell_after else (pair[1], pair[0]) for pair in halves)


def _layer(node: Any, tensors: Tensors, options: Mapping[str, Any]) -> Layer:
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


def _name(node: Any) -> str:
    return repr(plain_name(node.name or "".join(node.output[:1])))


def _work(layers: list[Layer]) -> int:
    return sum(
        each.n * each.c * each.k * prod(each.size + each.kernel) // each.groups for each in layers
    )


class _Reader:
    """`fed` are the inputs that hold a batch. What follows from them grows with it."""

    def __init__(self, path: Path, fed: set[str], batches: tuple[int, int], advice: str) -> None:
        self._path, self._fed, self._advice, self._onnx = path, fed, advice, _onnx()
        (self._exported, self._wanted), self._stale = batches, set[str]()
        self.remarks: list[str] = []

    def read(self, graph: Any, outer: Tensors, known: dict[str, Any]) -> list[Layer]:
        tensors, known = (
            outer | shapes.tensors_of(graph),
            known | shapes.constants_of(graph, self._onnx),
        )
        endings, layers = epilogues.Epilogues(graph, tensors, known), list[Layer]()
        for node in graph.node:
            inner = shapes.subgraphs(node)
            if inner or not self._fed.isdisjoint(node.input):
                self._fed.update(node.output)
                self._fed.update(value.name for each in inner.values() for value in each.input)
            if not self._stale.isdisjoint(node.input) or _misshapes(node, tensors):
                self._stale.update(node.output)
            if node.op_type == "If":
                layers += self._branch(node, inner, tensors, known)
                continue
            layers += [
                layer for each in inner.values() for layer in self.read(each, tensors, known)
            ]
            if (
                node.op_type in ("Conv", "ConvTranspose")
                and node.domain in ("", "ai.onnx")
                and node.output
            ):
                residual, activation = endings.of(node)
                layers += [
                    replace(each, residual=residual, activation=activation)
                    for each in self._convolution(node, tensors)
                ]
            elif "Conv" in node.op_type:
                why = (
                    "it is quantised"
                    if node.op_type in _QUANTISED
                    else f"it is a {plain_name(node.op_type)}"
                )
                self.remarks.append(f"node {_name(node)} is skipped: {why}")
        return layers

    def _branch(
        self, node: Any, inner: dict[str, Any], tensors: Tensors, known: dict[str, Any]
    ) -> list[Layer]:
        """A run takes only one."""
        if (condition := known.get("".join(node.input[:1]))) is not None:
            inner = {
                k: v for k, v in inner.items() if (k == "then_branch") == bool(condition.any())
            }
        branches = [self.read(each, tensors, known) for each in inner.values()]
        if len(branches) > 1 and all(branches):
            self.remarks.append(
                f"of the two branches of node {_name(node)}, only the heavier is counted"
            )
        return max(branches, key=_work, default=[])

    def _convolution(self, node: Any, tensors: Tensors) -> list[Layer]:
        try:
            if not self._stale.isdisjoint(node.input):
                raise LookupError(
                    "a Reshape before it is fixed to the size that it was exported at"
                )
            options = {a.name: self._onnx.helper.get_attribute_value(a) for a in node.attribute}
            layer = _layer(node, tensors, options)
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            if not isinstance(error, LookupError) or self._advice:
                advice = self._advice * isinstance(error, LookupError)
                raise ArgumentError(f"{self._path}, node {_name(node)}: {error}{advice}") from None
            self.remarks.append(f"node {_name(node)} is skipped: {error}")
            return []
        if self._wanted == self._exported or self._fed.isdisjoint(node.input[:2]):
            return [layer]
        if node.input[1] in self._fed or layer.n % self._exported:
            self.remarks.append(
                f"node {_name(node)} cannot follow the batch, and stays as it was exported"
            )
            return [layer]
        return [replace(layer, n=layer.n // self._exported * self._wanted)]


def _misshapes(node: Any, tensors: Tensors) -> bool:
    if node.op_type != "Reshape" or not (node.input and node.output):
        return False
    before, after = (tensors.get(name, (0, [None]))[1] for name in (node.input[0], node.output[0]))
    return None not in before + after and prod(filter(None, before)) != prod(filter(None, after))


def _advice(inputs: list[list[int | None]]) -> str:
    """The flag that is missing, if one is."""
    if not (open_ones := [sizes for sizes in inputs if None in sizes]):
        return ""
    only_batch = all(len(sizes) > 1 and all(sizes[1:]) for sizes in open_ones)
    return "; give " + ("--batch N" if only_batch else "--input-shape [NAME=]1x3x224x224")


def read_onnx(path: Path, batch: int | None, input_shapes: Mapping[str, Shape]) -> list[Layer]:
    """`input_shapes` are by name; the name "" stands for a model's only input."""
    if path.stat().st_size >= LARGEST_MODEL:
        raise ArgumentError(f"{path} is 2 GiB or more; save the model with external weights")
    onnx = _onnx()
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        names = list(shapes.inputs_of(model.graph))
        batches = shapes.fix_inputs(model.graph, batch, input_shapes, path)
        shapes.drop_weights(model.graph, onnx)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        for graph in list(shapes.graphs_in(model.graph))[::-1]:
            epilogues.unfuse(graph, onnx)
        model = shapes.inferred(model, onnx)
    except (ArgumentError, OSError, MemoryError):
        raise
    except Exception as error:  # onnx and protobuf have no common base for theirs
        raise ArgumentError(f"{path} is not a readable ONNX model: {error}") from error
    tensors = shapes.tensors_of(model.graph)
    inputs = {name: tensors.get(name, (0, [None]))[1] for name in names}
    fed = {name for name, sizes in inputs.items() if sizes[:1] == [batches[0]]}
    reader = _Reader(path, fed, batches, _advice(list(inputs.values())))
    if not (layers := reader.read(model.graph, {}, {})):
        why = f" that can be read: {reader.remarks[0]}" if reader.remarks else ""
        raise ArgumentError(f"{path} has no Conv or ConvTranspose node{why}")
    for remark in reader.remarks:
        warnings.warn(f"{path}: {remark}", CudnnSelectWarning, stacklevel=2)
    return layers
