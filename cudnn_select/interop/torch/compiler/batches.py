"""Keeps a short last batch from slowing the full ones down.

It makes Dynamo compile a graph for any batch, which is slower than that for the first size. Dynamo
tries the newest graph first, so it would serve the full batches too.
"""

from __future__ import annotations

from torch.fx import GraphModule

from ....table import Table
from . import inductor
from .nodes import is_symbolic
from .rules.calls import are_ints, example

#: The first batch that each input of each function was compiled for.
_fixed: Table[object, int] = Table(4096)


def leave_to_fixed_graphs(module: GraphModule, circumstances: object) -> None:
    """Have a graph for any batch refuse the one that already has a graph of its own."""
    inputs = {node.name: example(node) for node in module.graph.find_nodes(op="placeholder")}
    tensors = {name: each for name, each in inputs.items() if each is not None and each.dim() > 2}
    is_fixed = not any(map(is_symbolic, tensors.values()))
    for name, tensor in tensors.items():
        batch, *rest = tensor.shape
        if not are_ints(rest):
            continue
        key = inductor.frame_being_compiled(), circumstances, name, tensor.dtype, *rest
        if is_fixed and _fixed.get(key) is None:
            _fixed.put(key, batch)
        elif not is_fixed and _fixed.get(key) not in (None, inductor.hint(batch)):
            bool(batch != _fixed.get(key))  # asking makes it a guard
