"""Puts our operator in place of the sites that we have won."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ....problem import dense_strides
from .. import private
from ..task import Task, Tensor
from . import launches
from .nodes import aten, is_generated, is_last, is_pointwise, is_symbolic, is_view, prims, value
from .plan import Decision
from .sites import GRADIENTS, can_move

_BATCH, _BATCH_BYTES = 32, 2**26  # of the parameters that one kernel gets ready
_STEPS = {name: getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")}


def _in_order(like: Tensor, shape: Any, last: bool) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(tuple(shape), last))


def _fake_result(
    inputs: list[Tensor], text: str, _: bool, like: Tensor | None, says_last: bool
) -> Tensor:
    """It says that it has the order of the node that it replaces, as Inductor's convolutions do."""
    geometry = Task.parse(text).spec.geometry
    like = torch.convolution(inputs[0], inputs[1], None, *geometry) if like is None else like
    return _in_order(inputs[0], like.shape, says_last)


@functools.cache
def operators() -> tuple[Any, Any, Any, object]:
    """A pass, a tensor in a memory order, and a subgraph's input. They exist only to be lowered."""
    library: Any = torch.library.Library("cudnn_select", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define(
        "site(Tensor[] inputs, str task, bool last, Tensor? like, bool says_last) -> Tensor"
    )
    library.define("ordered(Tensor tensor, bool last) -> Tensor")
    library.define("lent(Tensor tensor) -> Tensor")
    lent = torch.ops.cudnn_select.lent.default
    site, ordered = torch.ops.cudnn_select.site.default, torch.ops.cudnn_select.ordered.default
    torch.library.register_fake(site, _fake_result, lib=library)
    torch.library.register_fake(ordered, lambda t, last: _in_order(t, t.shape, last), lib=library)
    torch.library.register_fake(
        lent, lambda t: t.new_empty_strided(t.shape, t.stride()), lib=library
    )
    private.lower_to_lent(lent)
    private.lower_to_call(site, launches.run)
    private.lower_to_order(ordered)
    return site, ordered, lent, library


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.placed: dict[Node, bool] = {}  # our operators, and whether they have channels last
        self._successors: dict[Node, Node] = {}

    def emit(self, target: Callable[..., Any], *arguments: Any) -> Node:
        node = self._graph.call_function(target, map_arg(arguments, self._current))
        node.meta["val"] = private.faked(target, *map_arg(node.args, value))
        return node

    def _current(self, node: Node) -> Node:
        return self._successors.get(node, node)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        return (
            node
            if value(node).dtype == dtype
            else self.emit(prims.convert_element_type.default, node, dtype)
        )

    def _along(self, node: Node, axis: int, rank: int) -> Node:
        return self.emit(aten.reshape.default, node, [-1 if i == axis else 1 for i in range(rank)])

    def _folded(self, decision: Decision) -> tuple[Node, Node | None]:
        """The weights and the bias, with the tail's steps in them."""
        site, dtype = decision.site, value(decision.site.w).dtype
        assert site.tail
        wide, w = torch.promote_types(dtype, torch.float32), site.w
        scale, bias = (
            None,
            site.bias and (self._cast(site.bias, wide) if site.tail.steps else site.bias),
        )
        for step, operand in site.tail.steps:
            values = self._cast(self._along(operand, 0, 1), wide)
            if step in ("mul", "div"):
                alone = values if step == "mul" else self.emit(aten.reciprocal.default, values)
                scale = self.emit(_STEPS["mul"], scale, alone) if scale else alone
            if bias:
                bias = self.emit(_STEPS[step], bias, values)
            elif step in ("add", "sub"):
                bias = values if step == "add" else self.emit(aten.neg.default, values)
        if scale:
            factors = self._along(scale, int(decision.task.spec.transposed), value(w).dim())
            w = self._cast(self.emit(_STEPS["mul"], self._cast(w, wide), factors), dtype)
        return w, bias and self._cast(bias, dtype)

    def replace(self, decision: Decision) -> None:
        site, task = decision.site, decision.task
        tail, last = site.tail if decision.fused else None, task.spec.channels_last
        old = tail.end if tail else site.result
        inputs: list[Node | None] = list(site.inputs)
        like = {"backward_data": site.x, "backward_filter": site.w}.get(site.pass_)
        with self._graph.inserting_before(old):
            if tail:
                inputs[1:] = *self._folded(decision), tail.residual
            present = [each for each in inputs if each]
            new = self.emit(operators()[0], present, task.text, last, like, is_last(value(old)))
            new.meta |= {
                name: site.node.meta[name] for name in ("stack_trace",) if name in site.node.meta
            }
            new.meta["dislike_padding"], self.placed[new] = True, last
            if site.bias and not tail:  # Inductor adds it in its next kernel
                new = self.emit(_STEPS["add"], new, self._along(site.bias, 1, value(new).dim()))
        old.replace_all_uses_with(new)
        self._successors[old] = new
        for node in reversed((site.result, *tail.covered) if tail else (site.result,)):
            self._graph.erase_node(node)
        if site.pass_ != "forward":
            needed: Any = site.node.args[10]
            site.node.update_arg(
                10, [each and i != GRADIENTS.index(site.pass_) for i, each in enumerate(needed)]
            )
            if not site.node.users:
                self._graph.erase_node(site.node)

    def gather(self) -> dict[Node, Node]:
        """Cast, fold and reorder the parameters in a few kernels, and not in one each."""
        early, wanted = set[Node](), dict[Node, bool]()
        for node in self._graph.nodes:
            cheap = is_pointwise(node) or is_view(node)
            if node.op in ("placeholder", "get_attr") or (
                cheap and early.issuperset(node.all_input_nodes)
            ):
                early.add(node)
            elif node in self.placed:
                task = Task.parse(node.args[1])
                for each in node.args[0][1 : 2 + task.bias] * (task.pass_ != "backward_filter"):
                    if each in early and _needs_a_kernel(each, self.placed[node]):
                        wanted[each] = self.placed[node]
        copies, batch = dict[Node, Node](), list[Node]()
        for place, node in enumerate(wanted, 1):
            batch.append(node)
            size = sum(value(each).numel() * value(each).dtype.itemsize for each in batch)
            if (
                len(batch) == _BATCH
                or size > _BATCH_BYTES
                or (place == len(wanted) and len(batch) > 1)
            ):
                copies |= self._gathered(batch)
                batch = []
        return copies

    def _gathered(self, batch: list[Node]) -> dict[Node, Node]:
        users = [user for node in batch for user in node.users if user in self.placed]
        first = min(users)

        def hoist(node: Node) -> None:
            if first < node:
                for each in node.all_input_nodes:
                    hoist(each)
                first.prepend(node)

        for node in batch:
            hoist(node)
        with self._graph.inserting_before(first):
            together = self.emit(aten._foreach_copy.default, batch, batch)
            copies = {
                node: self.emit(operator.getitem, together, i) for i, node in enumerate(batch)
            }
        for user in users:
            user.update_arg(0, map_arg(user.args[0], lambda node: copies.get(node, node)))
        return copies

    def order_saved(self, first: int, copies: dict[Node, Node]) -> None:
        """Save tensors for the backward pass in the order that we use, and not in a second one."""
        orders: dict[Node, bool] = {}
        for placed, last in self.placed.items():
            rank, todo = value(placed).dim(), [placed, *placed.all_input_nodes]
            while todo:
                node = todo.pop()
                tensor = value(node)
                if node not in orders and isinstance(tensor, Tensor) and tensor.dim() == rank:
                    orders[node] = last
                    nearby = [*node.users, *node.all_input_nodes * (node not in self.placed)]
                    todo += [each for each in nearby if is_generated(each) and not is_view(each)]
        output = self._graph.output_node()
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        with self._graph.inserting_before(output):
            for place, given in enumerate(results[first:], first):
                node = copies.get(given, given)
                if node not in orders or given.op != "call_function" or given in results[:first]:
                    continue
                aliased = any(
                    is_view(each) and output in each.users for each in (given, *given.users)
                )
                if not (aliased or is_symbolic(value(given))):
                    results[place] = self.emit(operators()[1], node, orders[node])
        output.args = (tuple(results),)

    def guard_subgraphs(self) -> None:
        """Inductor takes two things for granted of a subgraph's inputs, which we would upset.

        `torch.cond` assumes the strides that they were traced with. And a nested region may return
        one as it is, while the graph around it reuses that memory, as for a result of ours.
        """
        for node in list(filter(private.calls_a_subgraph, self._graph.nodes)):
            with self._graph.inserting_before(node):
                for given in filter(_is_computed_tensor, node.all_input_nodes):
                    node.replace_input_with(given, self.emit(operators()[2], given))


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


def rewrite(graph: Graph, decisions: list[Decision], first_saved: int | None) -> None:
    rewriter, movable = _Rewriter(graph), can_move(graph, [each.site for each in decisions])
    for decision in decisions:
        rewriter.replace(decision)
    copies = rewriter.gather() if movable else {}
    if first_saved is not None:
        rewriter.order_saved(first_saved, copies)
    rewriter.guard_subgraphs()
    graph.lint()  # type: ignore[no-untyped-call]
