"""Gives each tensor of a model its shape, by onnx's inference and its evaluator in turn."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ArgumentError
from ...problem import Shape
from ..fields import plain_name

#: The element type and the sizes, by name.
Tensors = dict[str, tuple[int, list[int | None]]]

_SHAPE_DATA = 1024  # elements; larger constants are weights, which no shape depends on
_MOST_ROUNDS = 1000
_GROWING = {"ConstantOfShape", "Expand", "Range", "Tile"}  # run only once their size is known
_FOLDED = _GROWING | {"Constant", "Identity", "Cast", "Concat", "Gather", "Slice", "Split"}
_FOLDED |= {"Reshape", "Squeeze", "Transpose", "Unsqueeze", "ReduceProd", "Where"}
_FOLDED |= {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Ceil", "Floor", "Max", "Min", "Clip"}
_FOLDED |= {"Equal", "Greater", "Less", "Not", "And", "Or"}


def subgraphs(node: Any) -> dict[str, Any]:
    return {each.name: each.g for each in node.attribute if each.HasField("g")}


def graphs_in(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node).values():
            yield from graphs_in(inner)


def _stated(types: Iterable[tuple[str, Any]]) -> Tensors:
    tensors: Tensors = {}
    for name, each in types:
        if (kind := each.tensor_type).HasField("shape"):
            sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim]
            tensors[name] = kind.elem_type, sizes
    return tensors


def tensors_of(graph: Any) -> Tensors:
    values = *graph.input, *graph.value_info, *graph.output
    tensors = _stated((value.name, value.type) for value in values)
    return tensors | {each.name: (each.data_type, list(each.dims)) for each in graph.initializer}


def inputs_of(graph: Any) -> dict[str, Any]:
    """Those that a caller feeds, and that are no convolution's weights."""
    constants = {tensor.name for tensor in graph.initializer}
    constants.update(
        name for node in graph.node if "Conv" in node.op_type for name in node.input[1:3]
    )
    return {value.name: value for value in graph.input if value.name not in constants}


def fix_inputs(
    graph: Any, batch: int | None, given: Mapping[str, Shape], path: Path
) -> tuple[int, int]:
    """Set the sizes. Return the batch that the model was exported at, and the one that is wanted.

    A fixed batch is left as it is, since the model's constants hold it too.
    """
    inputs, constants = inputs_of(graph), {tensor.name for tensor in graph.initializer}
    if "" in given and len(inputs) == 1:
        given = {next(iter(inputs)): given[""]}
    declared = {value.name: value for value in graph.input if value.name not in constants}
    if given.keys() - declared.keys():
        names = plain_name(", ".join(inputs))
        raise ArgumentError(f"write --input-shape NAME=SHAPE with an input of {path}: {names}")
    exported = wanted = 0
    for place, (name, value) in enumerate((inputs | declared).items()):
        dims = value.type.tensor_type.shape.dim
        fixed = dims[0].dim_value if dims else 0
        if name in given:
            if dims and len(dims) != len(given[name]):
                raise ArgumentError(f"input {name!r} of {path} has {len(dims)} axes")
            del dims[:]
            for size in given[name]:
                dims.add().dim_value = size
        if place == 0 and fixed > 0:
            exported, wanted = fixed, batch or dims[0].dim_value
        if dims and fixed == exported > 0:
            dims[0].dim_value = exported
        elif dims and batch and (place == 0 or dims[0].dim_value < 1):
            dims[0].dim_value = batch
    if batch or given:  # shapes that were saved with the model no longer hold
        for each in graphs_in(graph):
            del each.value_info[:]
            for value in each.output:
                value.type.tensor_type.ClearField("shape")
    return exported, wanted


def drop_weights(graph: Any, onnx: Any) -> None:
    """Turn weights into inputs, so that inference neither copies nor looks for their data."""
    declared = {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if not _is_at_hand(tensor):
            if tensor.name not in declared:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[index]


def _is_at_hand(tensor: Any) -> bool:
    return bool(prod(tensor.dims) <= _SHAPE_DATA and tensor.data_location != tensor.EXTERNAL)


def constants_of(graph: Any, onnx: Any) -> dict[str, Any]:
    found = {}
    for tensor in filter(_is_at_hand, graph.initializer):
        with contextlib.suppress(ValueError, TypeError, KeyError):
            found[tensor.name] = onnx.numpy_helper.to_array(tensor)
    return found


def _evaluated(
    node: Any, known: dict[str, Any], tensors: Tensors, opsets: dict[str, int], onnx: Any
) -> list[Any]:
    """Its outputs, or none if they are not small constants."""
    inputs = [name for name in node.input if name]
    if node.domain not in ("", "ai.onnx") or not all(
        _is_at_hand(each.t) for each in node.attribute
    ):
        return []
    if node.op_type == "Shape" and inputs and all(sizes := tensors.get(inputs[0], (0, [None]))[1]):
        ends = {each.name: each.i for each in node.attribute}
        return [np.array(sizes[ends.get("start") : ends.get("end")], np.int64)]
    if node.op_type not in _FOLDED or not known.keys() >= set(inputs):
        return []
    if node.op_type == "ConstantOfShape":
        sizes = known[inputs[0]].ravel().tolist()
    elif node.op_type in _GROWING:
        sizes = tensors.get(node.output[0], (0, [None]))[1]
    else:
        sizes = []
    if None in sizes or prod(sizes) > _SHAPE_DATA:  # type: ignore[arg-type]
        return []
    try:
        evaluator = onnx.reference.ReferenceEvaluator(node, opsets=opsets)
        results = list(map(np.asarray, evaluator.run(None, {name: known[name] for name in inputs})))
    except Exception:  # it raises whatever NumPy does; the node's shape then stays unknown
        return []
    return results if all(each.size <= _SHAPE_DATA for each in results) else []


def _infer(
    node: Any, known: dict[str, Any], tensors: Tensors, opsets: dict[str, int], onnx: Any
) -> None:
    """Its outputs' shapes, so that a chain of computed reshapes needs no round for each link."""
    inputs = [name for name in node.input if name]
    is_open = any(None in tensors.get(name, (0, [None]))[1] for name in node.output)
    if not is_open or subgraphs(node) or not all(name in tensors for name in inputs):
        return
    types = {name: onnx.helper.make_tensor_type_proto(*tensors[name]) for name in inputs}
    data = {name: onnx.numpy_helper.from_array(known[name]) for name in inputs if name in known}
    imports = [onnx.helper.make_opsetid(*each) for each in opsets.items()]
    with contextlib.suppress(Exception):  # onnx has no common base; a later round may do better
        schema = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, imports)
        tensors |= _stated(found.items())


def _fold(
    graph: Any, known: dict[str, Any], outer: Tensors, opsets: dict[str, int], onnx: Any
) -> bool:
    """Put constants in the place of the nodes that make them, and say if there were any."""
    known, tensors, left, changed = (
        known | constants_of(graph, onnx),
        outer | tensors_of(graph),
        [],
        False,
    )
    for node in graph.node:
        for inner in subgraphs(node).values():
            changed |= _fold(inner, known, tensors, opsets, onnx)
        if not (results := _evaluated(node, known, tensors, opsets, onnx)):
            left.append(node)
            if changed:
                _infer(node, known, tensors, opsets, onnx)
        for name, result in zip(node.output, results, strict=False):
            known[name], changed = result, True
            graph.initializer.append(tensor := onnx.numpy_helper.from_array(result, name))
            tensors[name] = tensor.data_type, list(tensor.dims)
    del graph.node[:]
    graph.node.extend(left)
    return changed


def inferred(model: Any, onnx: Any) -> Any:
    opsets = {each.domain: each.version for each in model.opset_import}
    model.ir_version = max(4, model.ir_version)  # before it, each constant had to be an input
    for _ in range(_MOST_ROUNDS):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        if not _fold(model.graph, {}, {}, opsets, onnx):
            break
    return model
