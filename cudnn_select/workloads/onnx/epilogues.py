"""The residual and the activation that follow a convolution's node."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from ...activations import LEAKY, ActivationArgument
from .shapes import Tensors

_PLAIN = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}


def unfuse(graph: Any, onnx: Any) -> None:
    """Write ONNX Runtime's FusedConv as the nodes that it stands for, which inference knows."""
    nodes, make = [], onnx.helper.make_node
    for node in graph.node:
        if node.op_type != "FusedConv" or not node.output:
            nodes.append(node)
            continue
        options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        kind, numbers = (
            options.pop("activation", b"Identity").decode(),
            options.pop("activation_params", []),
        )
        result = f"{node.output[0]}, convolved"
        nodes.append(make("Conv", node.input[:3], [result], node.name, **options))
        if added := "".join(node.input[3:4]):
            nodes.append(make("Add", [result, added], [result := f"{result} and added"]))
        bounds = [f"{result}, bound {i}" for i in range(len(numbers)) if kind == "Clip"]
        nodes += [
            make("Constant", [], [name], value_float=numbers[i]) for i, name in enumerate(bounds)
        ]
        slope = {"alpha": numbers[0]} if kind == "LeakyRelu" and numbers else {}
        nodes.append(make(kind, [result, *bounds], node.output[:1], **slope))
    del graph.node[:]
    graph.node.extend(nodes)


class Epilogues:
    def __init__(self, graph: Any, tensors: Tensors, constants: dict[str, Any]) -> None:
        self._tensors, self._constants, self._taken = tensors, constants, set[str]()
        self._users: dict[str, list[Any]] = defaultdict(list)
        self._kept = {value.name for value in graph.output}
        for node in graph.node:
            for name in set(node.input) if node.op_type != "Shape" and node.output else ():
                self._users[name].append(node)

    def _after(self, name: str) -> list[Any]:
        return [] if name in self._kept else self._users[name]

    def _number(self, name: str) -> float | None:
        value = self._constants.get(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    def of(self, convolution: Any) -> tuple[bool, ActivationArgument]:
        """Of two convolutions that meet in one sum, only the first has it."""
        name = convolution.output[0]
        match self._after(name):
            case [node] if node.op_type == "Add" and node.output[0] not in self._taken:
                shapes = [self._tensors.get(each) for each in set(node.input)]
                if len(shapes) == 2 and shapes[0] == shapes[1]:
                    self._taken.add(node.output[0])
                    return True, self._activation(node.output[0])
        return False, self._activation(name)

    def _activation(self, name: str) -> ActivationArgument:
        users = self._after(name)
        if len(users) == 1 and (found := self._single(users[0])):
            return found
        # SiLU and GELU come as several nodes, which end in a product.
        parts, inside = list[Any](), {name}
        while len(parts) < 5 and (
            ready := [
                n
                for each in inside
                for n in self._after(each)
                if n not in parts
                and all(i in inside or self._number(i) is not None for i in n.input)
            ]
        ):
            parts.append(node := ready[0])
            inside.add(node.output[0])
            kinds = sorted(each.op_type for each in parts)
            if all(user in parts for user in users):
                if kinds == ["Mul", "Sigmoid"] and name in node.input and node.op_type == "Mul":
                    return "silu"
                if kinds in (
                    ["Add", "Div", "Erf", "Mul", "Mul"],
                    ["Add", "Erf", "Mul", "Mul", "Mul"],
                ):
                    return "gelu"
        return None

    def _single(self, node: Any) -> ActivationArgument:
        options = {each.name: each for each in node.attribute}
        if node.op_type == "LeakyRelu":
            slope = float(f"{options['alpha'].f:.7g}") if "alpha" in options else 0.01
            return (LEAKY, slope) if math.isfinite(slope) else None
        if node.op_type == "Clip":
            bounds = [options[each].f for each in ("min", "max") if each in options]
            return (
                "relu6" if (bounds or list(map(self._number, node.input[1:]))) == [0, 6] else None
            )
        if node.op_type == "Swish":
            return "silu" if "alpha" not in options or options["alpha"].f == 1 else None
        if node.op_type == "Gelu":
            return (
                None if "approximate" in options and options["approximate"].s == b"tanh" else "gelu"
            )
        return _PLAIN.get(node.op_type)
