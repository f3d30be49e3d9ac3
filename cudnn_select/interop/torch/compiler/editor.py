"""Adds nodes to a graph that Inductor has already traced."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from . import inductor
from .nodes import aten, is_pointwise, prims, value


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.placed: dict[Node, bool] = {}  # our operators, and whether they have channels last
        self.left: dict[Node, bool] = {}  # the same, of the convolutions that Inductor runs
        self.successors: dict[Node, Node] = {}

    def emit(self, target: Callable[..., Any], *arguments: Any, **options: Any) -> Node:
        node = self.graph.call_function(target, map_arg(arguments, self._current), options)
        node.meta["val"] = inductor.faked(partial(target, **options), *map_arg(node.args, value))
        return node

    def _current(self, node: Node) -> Node:
        return self.successors.get(node, node)

    def drop_unread(self) -> None:
        """The pads, concatenations and heads whose readers now read something else."""
        for node in reversed(self.graph.nodes):
            is_joining = node.target in (aten.cat.default, aten.constant_pad_nd.default)
            if (is_joining or is_pointwise(node)) and not (node.users or inductor.mutates(node)):
                self.graph.erase_node(node)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return (
            node
            if value(node).dtype == dtype
            else self.emit(prims.convert_element_type.default, node, dtype)
        )

    def along(self, node: Node, axis: int, rank: int) -> Node:
        return self.emit(aten.reshape.default, node, [-1 if i == axis else 1 for i in range(rank)])
