"""The mean and the variance that a norm takes of a pass's result, which the pass can write too."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ....fusion import Statistics
from .editor import Editor
from .lowerings import operators
from .nodes import CAST, aten, name_of, value


class Moments(NamedTuple):
    node: Node  # a `var_mean`
    op: Statistics


def _op_of(node: Node) -> Statistics | None:
    if node.target is not aten.var_mean.correction or node.kwargs.get("correction") != 0:
        return None
    stated: Any = (*node.args, None)
    x, axes = value(stated[0]), stated[1]
    if x.dtype != torch.float32 or not axes or {name_of(each) for each in node.users} - {"getitem"}:
        return None
    kept = set(range(x.dim())) - {axis % x.dim() for axis in axes}
    return Statistics(pooled=0 not in kept) if kept in ({1}, {0, 1}) else None


def moments_of(result: Node) -> Moments | None:
    """Over space, or over the batch too. Other axes and other corrections are left alone."""
    widened = (each for each in result.users if name_of(each) == CAST)
    users = (user for each in (result, *widened) for user in each.users)
    return next((Moments(user, op) for user in users if (op := _op_of(user))), None)


def replace(editor: Editor, node: Node, op: Statistics, site: Node) -> None:
    """Replace a `var_mean`. `site` is our operator, with `op` in its task."""
    with editor.graph.inserting_before(node):
        both = editor.emit(operators().statistics, site, op.pooled)
        for old in list(node.users):
            shape = [-1, *value(old).shape[1:]]
            row = editor.emit(aten.select.int, both, 0, 0 if old.args[1] else 1)
            old.replace_all_uses_with(new := editor.emit(aten.reshape.default, row, shape))
            editor.successors[old] = new
            editor.graph.erase_node(old)
    (read,) = node.all_input_nodes
    editor.graph.erase_node(node)
    if name_of(read) == CAST and not read.users:
        editor.graph.erase_node(read)
