"""Finds the gradient of a ReLU after a backward-data pass, which the pass can apply."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from ....fusion import Gate
from .nodes import CAST, name_of, same_shape, value
from .tails import Tail, keeps_precision


def _uncast(node: Any, dtype: torch.dtype) -> Any:
    is_cast = isinstance(node, Node) and name_of(node) == CAST
    return node.args[0] if is_cast and keeps_precision(node, dtype) else node


def _op_of(choice: Node, gradient: Node) -> Gate | None:
    """``where(x <= 0, 0, gradient)`` or ``where(x > 0, gradient, gradient * leak)``."""
    stated: Any = choice.args
    (test, first, second), dtype = stated, value(gradient).dtype
    if name_of(test) == "le" and test.args[1] == 0:
        is_zero = name_of(first) == "full" and first.args[1] == 0
        return Gate() if is_zero and _uncast(second, dtype) is gradient else None
    if name_of(test) == "gt" and test.args[1] == 0 and name_of(second) == "mul":
        scaled, leak = second.args
        both = all(_uncast(each, dtype) is gradient for each in (first, scaled))
        return Gate(True, leak) if both and isinstance(leak, float) else None
    return None


def gate_of(gradient: Node, stored: Collection[Node]) -> tuple[Gate, Tail] | None:
    """What opens it must be `stored` in memory anyway, and nothing else may read the gradient."""
    covered, ahead = list[Node](), sorted(gradient.users)
    while ahead and name_of(ahead[0]) in (CAST, "mul"):
        covered.append(node := ahead.pop(0))
        ahead = sorted({*ahead, *node.users})
    if list(map(name_of, ahead)) != ["where"] or not (op := _op_of(ahead[0], gradient)):
        return None
    (choice,), like = ahead, value(gradient)
    covered.append(choice)
    if value(choice).dtype != like.dtype and list(map(name_of, choice.users)) == [CAST]:
        covered += choice.users
    gate = _uncast(choice.all_input_nodes[0].args[0], like.dtype)
    tensors = value(gate), value(covered[-1])
    alike = all(each.dtype == like.dtype and same_shape(each, like) for each in tensors)
    return (
        (op, Tail(gradient).through(*covered, operand=gate)) if alike and gate in stored else None
    )
