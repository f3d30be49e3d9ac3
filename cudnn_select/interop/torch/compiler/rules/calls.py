"""Reads the calls in Dynamo's graph, and puts others in their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .....problem import Padding, Shape
from ... import precision, private
from ...calls import PYTORCHS, ordinary_call, per_axis
from ...task import DTYPES, Tensor
from .. import inductor
from ..nodes import sizes

_PADS = F.pad, private.pad
_MARKS_OF_A_TRANSFORM = "functorch", "nesting", "dual_level"

#: A convolution's stride, padding, dilation and groups.
Geometry = tuple[Shape, Padding, Shape, int]


def example(node: Any) -> Any:
    """The tensor that a node gives, if it is an ordinary one on a GPU."""
    found: Any = node.meta.get("example_value") if isinstance(node, Node) else None
    is_ordinary = inductor.is_fake(found) and found.layout == torch.strided and not found.is_nested
    is_ordinary = is_ordinary and found.dtype in DTYPES and found.device.type == private.DEVICE
    return found if is_ordinary and all(sizes(found)) else None


def input_shape(node: Node) -> Shape:
    tensors = (each for each in map(example, node.all_input_nodes) if each is not None)
    return next(map(sizes, tensors), ())


def is_open_to_rules(nodes: Sequence[Node]) -> bool:
    """Whether a graph convolves at all, and not under vmap or forward-mode differentiation."""
    targets = [node.target for node in nodes if node.op == "call_function"]
    names = [f"{each.__module__}.{getattr(each, '__name__', '')}" for each in targets]
    if any(mark in name for name in names for mark in _MARKS_OF_A_TRANSFORM):
        return False
    convolutions = *PYTORCHS[0], *PYTORCHS[1], torch.convolution
    return not private.flags()[1] and any(each in convolutions for each in targets)


def are_ints(*values: Any) -> bool:
    """Whether each is an int, or a sequence of ints, that is the same on every call."""
    items = (n for each in values for n in (each if isinstance(each, list | tuple) else [each]))
    return all(type(each) is int for each in items)


def constant(argument: Any) -> Any:
    """With dynamic sizes, Dynamo makes a module's floats inputs. Asking fixes one to its value."""
    found = argument.meta.get("example_value") if isinstance(argument, Node) else None
    is_known = isinstance(found, torch.SymFloat) and inductor.hint(found) is not None
    return float(found) if is_known else argument  # type: ignore[arg-type]


def replace(node: Node, function: Callable[..., Tensor], *arguments: Any) -> None:
    """The result keeps its strides, on which a later view may depend."""
    result, order = example(node), torch.contiguous_format
    if not result.is_contiguous():
        order = torch.channels_last if result.dim() == 4 else torch.channels_last_3d
    node.op, node.target, node.args, node.kwargs = "call_function", function, arguments, {}
    with node.graph.inserting_after(node):
        ordered = node.graph.call_method("contiguous", (node,), {"memory_format": order})
    ordered.meta = dict(node.meta)
    node.replace_all_uses_with(ordered, lambda user: user is not ordered)


def copied(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


def skip(node: Node, source: Node) -> None:
    """Have a node hand on its source. A copy is safe from later writes, and Inductor drops it."""
    node.op, node.target = "call_function", copied
    node.args, node.kwargs = (source, example(node).dtype), {}


def _pad_call(input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> tuple[Any, ...]:
    return input, pad, mode == "constant" and constant(value) in (None, 0)


def _zero_padding(node: Node, rank: int) -> tuple[Node, Padding] | None:
    """The source and the amounts, if a node adds zeros in space for a single user."""
    if node.target not in _PADS or len(node.users) > 1:
        return None
    source, amounts, is_zero = _pad_call(*node.args, **node.kwargs)
    if not (is_zero and are_ints(amounts)) or example(source) is None:
        return None
    amounts = [*amounts, *[0] * (2 * rank - len(amounts))]
    if min(amounts) < 0 or any(amounts[2 * rank :]):
        return None
    return source, tuple((amounts[2 * d], amounts[2 * d + 1]) for d in reversed(range(rank)))


def _arguments(node: Node) -> tuple[Any, ...] | None:
    if node.target in PYTORCHS[0]:
        return ordinary_call(*node.args, **node.kwargs)[:7]
    if node.target is torch.convolution and len(node.args) == 9 and node.args[6] is False:
        return *node.args[:6], node.args[8]
    return None


@dataclass(frozen=True)
class Convolution:
    """An ordinary one. Its `padding` includes that of any `pad` node, whose `source` it reads."""

    node: Node
    source: Node
    pad: Node | None
    pad_amounts: Padding
    w: Node
    bias: Node | None
    stride: Shape
    padding: Padding
    dilation: Shape
    groups: int

    @classmethod
    def of(cls, node: Node) -> Convolution | None:
        if (arguments := _arguments(node)) is None:
            return None
        x, w, bias, stride, padding, dilation, groups = arguments
        if any(example(each) is None for each in (node, x, w)):
            return None
        shape, rank = example(w).shape, example(w).dim() - 2
        if example(x).dim() != rank + 2 or not are_ints(shape, stride, dilation, groups):
            return None
        # PyTorch might run the restated layer in TF32 where it runs this one in float32.
        is_tf32 = example(node).dtype == torch.float32 and private.flags()[0]
        if is_tf32 and not precision.has_many_channels(shape, groups):
            return None
        stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
        if padding == "same":
            totals = (d * (r - 1) for d, r in zip(dilation, shape[2:], strict=True))
            pairs = tuple((total // 2, total - total // 2) for total in totals)
        elif padding == "valid" or are_ints(padding):
            pairs = tuple((n, n) for n in per_axis(0 if padding == "valid" else padding, rank))
        else:
            return None
        if (found := _zero_padding(x, rank)) is None:
            return cls(node, x, None, (), w, bias, stride, pairs, dilation, groups)
        pairs = tuple((a + c, b + d) for (a, b), (c, d) in zip(pairs, found[1], strict=True))
        return cls(node, found[0], x, found[1], w, bias, stride, pairs, dilation, groups)

    @property
    def kernel(self) -> Shape:
        return tuple(example(self.w).shape[2:])

    def restate(self, function: Callable[..., Tensor], *more: Any) -> None:
        """As ``function(source, w, bias, geometry, *more)``."""
        if self.pad:
            skip(self.pad, self.source)
        geometry = self.stride, self.padding, self.dilation, self.groups
        replace(self.node, function, self.pad or self.source, self.w, self.bias, geometry, *more)
