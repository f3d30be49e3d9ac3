"""Has Inductor make the tensors around our operators at little cost, and in the right order."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from ....fusion import Bias, Gain
from ..task import Task, Tensor
from . import inductor
from .editor import Editor
from .lowerings import operators
from .nodes import (
    aten,
    has_fixed_strides,
    is_generated,
    is_last,
    is_pointwise,
    is_scatter,
    is_symbolic,
    is_view,
    value,
)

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
            parameters = node.args[0][1 : 2 + len(task.fusion.only(Bias, Gain).store)]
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


def _orders(editor: Editor) -> dict[Node, bool]:
    """Whether channels lie last, for each tensor that Inductor's code links to a convolution."""
    orders: dict[Node, bool] = {}
    convolutions = editor.placed | {node: True for node, last in editor.left.items() if last}
    for start, last in convolutions.items():
        todo = [start, *start.all_input_nodes]
        rank = value(todo[1]).dim()
        todo += [each for each in start.users if each.target is operator.getitem]
        while todo:
            node = todo.pop()
            tensor = value(node)
            if node not in orders and isinstance(tensor, Tensor) and tensor.dim() == rank:
                orders[node] = last
                nearby = [*node.users, *(() if node in convolutions else node.all_input_nodes)]
                todo += [each for each in nearby if is_generated(each) and not is_view(each)]
                todo += node.all_input_nodes if node.target is operators().ordered else []
    return orders


def order_inductors_operands(editor: Editor) -> None:
    """Inductor writes a convolution's inputs in the order that they were traced in.

    If the weights have channels last, it then copies them again.
    """
    for node, last in editor.left.items():
        stated: Any = node.args
        for given in stated[: 1 if node.target is aten.convolution.default else 2]:
            if last and _is_computed_tensor(given) and not is_last(value(given)):
                with editor.graph.inserting_before(node):
                    node.replace_input_with(given, editor.emit(operators().ordered, given, True))


def order_scatters(editor: Editor) -> None:
    """A scatter from channels last into another order makes each atomic addition touch a line."""
    for node, last in _orders(editor).items():
        stated: Any = node.args
        if last and is_scatter(node) and not any(stated[1][:2]):
            with editor.graph.inserting_before(node):
                own = editor.emit(aten.clone.default, stated[0])  # Inductor adds into it
                node.update_arg(0, editor.emit(operators().ordered, own, True))


def copy_slices_once(editor: Editor) -> None:
    """Such as the gradient of a part of a concatenation, which both gradients of a layer read."""
    for view in list(filter(is_view, editor.graph.nodes)):
        users = [each for each in view.users if each in editor.placed and view in each.args[0]]
        if len(users) > 1 and len(orders := {editor.placed[each] for each in users}) == 1:
            with editor.graph.inserting_before(min(users)):
                dense = editor.emit(operators().ordered, view, *orders)
            for each in users:
                each.replace_input_with(view, dense)


def order_saved(editor: Editor, first: int, copies: dict[Node, Node]) -> None:
    """Save tensors for the backward pass in the order that we use, and not in a second one."""
    orders = _orders(editor)
    output = editor.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    with editor.graph.inserting_before(output):
        for place, given in enumerate(results[first:], first):
            node = copies.get(given, given)
            if node not in orders or given.op != "call_function" or given in results[:first]:
                continue
            aliased = any(is_view(each) and output in each.users for each in (given, *given.users))
            if not aliased and has_fixed_strides(value(given)):
                results[place] = editor.emit(operators().ordered, node, orders[node])
    output.args = (tuple(results),)


def guard_subgraphs(editor: Editor) -> None:
    """Inductor takes two things for granted of a subgraph's inputs, which we would upset.

    `torch.cond` assumes the strides that they were traced with. And a nested region may return
    one as it is, while the graph around it reuses that memory, as for a result of ours.
    """
    for node in list(filter(inductor.calls_a_subgraph, editor.graph.nodes)):
        with editor.graph.inserting_before(node):
            for given in filter(_is_computed_tensor, node.all_input_nodes):
                node.replace_input_with(given, editor.emit(operators().lent, given))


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
