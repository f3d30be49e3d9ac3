"""What the nodes of Inductor's graphs are, and what it would make of them."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from . import inductor

aten, prims = torch.ops.aten, torch.ops.prims

CAST = "convert_element_type"
_VIEWS = {
    "alias",
    "expand",
    "permute",
    "reshape",
    "select",
    "slice",
    "split",
    "squeeze",
    "unsqueeze",
}
_VIEWS |= {"getitem", "split_with_sizes", "unbind", "view"}
# Inductor reads through whatever pointwise work precedes these, without writing that out.
_READERS = {CAST, "clone", "copy", "cat", "constant_pad_nd", "index", "_unsafe_index", "rev"}
_READERS |= {"sum", "mean", "var", "var_mean", "amax", "amin", "full", "slice_scatter"}


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else None


def name_of(node: Node) -> str:
    """Of its operator, if that is one of PyTorch's own."""
    if node.target is operator.getitem:
        return "getitem"
    space, _, rest = str(node.target).partition(".")
    return (
        rest.partition(".")[0] if node.op == "call_function" and space in ("aten", "prims") else ""
    )


def layer_of(node: Node) -> str:
    """The name of the module that it comes from."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    *_, (path, _) = (stack or {0: ("", 0)}).values()
    names = [each for each in re.findall(r"\w+", path) if each not in ("L", "_modules", "getattr")]
    return ".".join(names[1:]) or node.name


def is_view(node: Node) -> bool:
    return name_of(node) in _VIEWS


def is_pointwise(node: Node) -> bool:
    return name_of(node) == CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def fuses(node: Node) -> bool:
    """Whether Inductor can do the pointwise work before it within the same kernel."""
    return is_pointwise(node) or name_of(node) in _READERS


def is_generated(node: Node) -> bool:
    """Whether Inductor writes its code, which then takes tensors in any memory order."""
    return fuses(node) or is_view(node) or is_scatter(node) or "pool" in name_of(node)


def is_scatter(node: Node) -> bool:
    """As the gradient of an upsampling is."""
    return name_of(node) in ("index_put", "_unsafe_index_put")


def readers(node: Node) -> Iterator[Node]:
    """Its users, and those of its views in their place."""
    for user in node.users:
        if is_view(user):
            yield from readers(user)
        elif name_of(user) != "sym_size":
            yield user


def sizes(tensor: Any) -> tuple[Any, ...]:
    """None stands for one that depends on the data."""
    return tuple(map(inductor.hint, tensor.shape))


def is_symbolic(tensor: Any) -> bool:
    return not all(isinstance(size, int) for size in tensor.shape)


def has_fixed_strides(tensor: Any) -> bool:
    """In either memory order: at most its batch changes from call to call."""
    return all(isinstance(size, int) for size in tensor.shape[1:])


def same_shape(first: Any, second: Any) -> bool:
    """At every size that the graph may run on."""
    return list(map(str, first.shape)) == list(map(str, second.shape))


def is_last(tensor: Any) -> bool:
    """Whether its channels plainly lie last."""
    shape, strides = sizes(tensor), tuple(map(inductor.hint, tensor.stride()))
    if len(shape) < 3 or None in shape + strides:
        return False
    return bool(strides[1] == 1 and shape[1] > 1 and max(shape[2:]) > 1)
