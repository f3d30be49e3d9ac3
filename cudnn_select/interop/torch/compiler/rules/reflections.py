"""A reflected or replicated border is written once, by the kernel that makes the tensor.

PyTorch gathers one axis at a time. After a norm that is too long for one kernel, so Inductor writes
out a tensor that has only some of its borders. One gather along every axis leaves no such halfway.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ..editor import Editor
from ..nodes import CAST, aten, name_of, value

NAME = "the border is written with its tensor"


def _gather(node: Any) -> tuple[Node, int, Node] | None:
    """Its source, its axis and its indices, if it gathers along one axis."""
    if node.target is not aten._unsafe_index.Tensor:
        return None
    source, indices = node.args
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    if len(axes) != 1 or value(indices[axes[0]]).dim() != 1:
        return None
    return source, axes[0], indices[axes[0]]


def join(editor: Editor, convolution: Node) -> bool:
    """For a forward pass, ours or Inductor's. Says whether it reads such a border."""
    padded = convolution.all_input_nodes[0]
    while name_of(padded) in (CAST, "clone"):
        padded = padded.all_input_nodes[0]
    rank, source, chain, indices = value(padded).dim(), padded, list[Node](), list[Node]()
    while found := _gather(source):
        if found[1] != rank - 1 - len(chain) or (chain and len(source.users) > 1):
            break
        chain.append(source)
        source = found[0]
        indices.insert(0, found[2])
    if len(chain) < 2:
        return False
    with editor.graph.inserting_before(padded):
        grid = [editor.along(each, axis, len(indices)) for axis, each in enumerate(indices)]
        whole = editor.emit(aten._unsafe_index.Tensor, source, [None] * (rank - len(grid)) + grid)
    padded.replace_all_uses_with(whole)
    for each in chain:
        editor.graph.erase_node(each)
    return True
