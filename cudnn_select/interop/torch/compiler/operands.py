"""Has Inductor make the tensors around our operators at little cost, and in the right order."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from ....fusion import Bias
from ..task import Task, Tensor
from . import inductor
from .editor import Editor
from .lowerings import operators
from .nodes import aten, is_generated, is_pointwise, is_symbolic, is_view, value

_BATCH, _BATCH_BYTES = 32, 2**26  # of the parameters that one kernel gets ready


def gather(editor: Editor) -> dict[Node, Node]:
    """Cast, fold and reorder the parameters in a few kernels, and not in one each."""
    early, wanted = set[Node](), dict[Node, bool]()
    for node in editor.graph.nodes:
        cheap = is_pointwise(node) or is_view(node)
        if node.op in ("placeholder", "get_attr") or (
            cheap and early.issuperset(node.all_input_nodes)
        ):
            early.add(node)
        elif node in editor.placed:
            task = Task.parse(node.args[1])
            parameters = node.args[0][1 : 3 if Bias in task.fusion else 2]
            for each in () if task.pass_ == "backward_filter" else parameters:
                if each in early and _needs_a_kernel(each, editor.placed[node]):
                    wanted[each] = editor.placed[node]
    copies, batch = dict[Node, Node](), list[Node]()
    for place, node in enumerate(wanted, 1):
        batch.append(node)
        size = sum(value(each).numel() * value(each).dtype.itemsize for each in batch)
        if len(batch) == _BATCH or size > _BATCH_BYTES or (place == len(wanted) and len(batch) > 1):
            copies |= _gathered(editor, batch)
            batch = []
    return copies


def _gathered(editor: Editor, batch: list[Node]) -> dict[Node, Node]:
    users = [user for node in batch for user in node.users if user in editor.placed]
    first = min(users)

    def hoist(node: Node) -> None:
        if first < node:
            for each in node.all_input_nodes:
                hoist(each)
            first.prepend(node)

    for node in batch:
        hoist(node)
    with editor.graph.inserting_before(first):
        together = editor.emit(aten._foreach_copy.default, batch, batch)
        copies = {node: editor.emit(operator.getitem, together, i) for i, node in enumerate(batch)}
    for user in users:
        user.update_arg(0, map_arg(user.args[0], lambda node: copies.get(node, node)))
    return copies


def order_saved(editor: Editor, first: int, copies: dict[Node, Node]) -> None:
    """Save tensors for the backward pass in the order that we use, and not in a second one."""
    orders: dict[Node, bool] = {}
    for placed, last in editor.placed.items():
        rank, todo = value(placed).dim(), [placed, *placed.all_input_nodes]
        while todo:
            node = todo.pop()
            tensor = value(node)
            if node not in orders and isinstance(tensor, Tensor) and tensor.dim() == rank:
                orders[node] = last
                nearby = [*node.users, *(() if node in editor.placed else node.all_input_nodes)]
                todo += [each for each in nearby if is_generated(each) and not is_view(each)]
    output = editor.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    with editor.graph.inserting_before(output):
        for place, given in enumerate(results[first:], first):
            node = copies.get(given, given)
            if node not in orders or given.op != "call_function" or given in results[:first]:
                continue
            aliased = any(is_view(each) and output in each.users for each in (given, *given.users))
            if not (aliased or is_symbolic(value(given))):
                results[place] = editor.emit(operators()[1], node, orders[node])
    output.args = (tuple(results),)


def guard_subgraphs(editor: Editor) -> None:
    """Inductor takes two things for granted of a subgraph's inputs, which we would upset.

    `torch.cond` assumes the strides that they were traced with. And a nested region may return
    one as it is, while the graph around it reuses that memory, as for a result of ours.
    """
    for node in list(filter(inductor.calls_a_subgraph, editor.graph.nodes)):
        with editor.graph.inserting_before(node):
            for given in filter(_is_computed_tensor, node.all_input_nodes):
                node.replace_input_with(given, editor.emit(operators()[2], given))


def _is_computed_tensor(node: Node) -> bool:
    return node.op == "call_function" and isinstance(value(node), Tensor)


def _needs_a_kernel(node: Node, last: bool) -> bool:
    tensor, base = value(node), node
    while is_view(base):
        base = base.all_input_nodes[0]
    if is_symbolic(tensor) or (
        base is not node and base.op == "call_function" and len(base.users) > 1
    ):
        return False
    moved = tensor.movedim(1, -1) if last and tensor.dim() > 1 else tensor
    return base.op == "call_function" or not moved.is_contiguous()
