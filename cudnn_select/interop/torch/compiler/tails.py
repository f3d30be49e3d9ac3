"""Finds the pointwise work after a convolution that our epilogue can do."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .... import activations
from ....activations import ActivationArgument
from . import inductor
from .nodes import CAST, fuses, is_pointwise, name_of, readers, same_shape, value

# What PyTorch's activations decompose into, which differs between releases.
_PARTS = {CAST, "add", "clamp", "clamp_max", "clamp_min", "div", "erf", "exp", "gt", "mul", "neg"}
_PARTS |= {"reciprocal", "relu", "sigmoid", "tanh", "where"}
_MOST_PARTS = 12


@dataclass(frozen=True)
class Tail:
    """``activation(alpha * steps(convolution) + residual)``, which `end` is the value of.

    Each step is "add", "sub", "mul" or "div", by a tensor with one value for each channel.
    A `Shortcut` or a `Gate` may follow, which reads the tensor `operand`.
    """

    end: Node
    covered: tuple[Node, ...] = ()
    steps: tuple[tuple[str, Node], ...] = ()
    alpha: float = 1.0
    residual: Node | None = None
    activation: ActivationArgument = None
    operand: Node | None = None

    @property
    def scales(self) -> bool:
        return any(step in ("mul", "div") for step, _ in self.steps)

    def through(self, *nodes: Node, **changes: Any) -> Tail:
        return replace(self, end=nodes[-1], covered=self.covered + nodes, **changes)


@cache
def _probe() -> Any:
    """Every float16, NaN and Inf among them, and values that are far larger and far smaller."""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    others = np.logspace(-300, 300, 1201)
    with np.errstate(invalid="ignore"):
        return np.concatenate([halves.astype(float), others, -others])


@cache
def _expected(name: str, slope: float) -> Any:
    with np.errstate(all="ignore"):
        return activations.FUNCTIONS[name](_probe(), slope)


def _is(name: str, slope: float, values: Any) -> bool:
    """Each value must be right to its own size, or `relu(x) + 1e-16` would pass for a ReLU."""
    expected = _expected(name, slope)
    with np.errstate(all="ignore"):
        allowed = 1e-12 * np.abs(expected) + 1e-305
        if name == "gelu":  # 1 + erf cancels
            allowed += 1e-15 * np.abs(_probe())
        near = np.isfinite(expected) & (np.abs(values - expected) <= allowed)
    return bool((near | (values == expected) | (np.isnan(values) & np.isnan(expected))).all())


def _identified(values: Any) -> ActivationArgument:
    slope = -float(values[np.flatnonzero(_probe() == -1)[0]])
    if 0 < slope < 1 and _is(activations.LEAKY, slope, values):
        return activations.LEAKY, slope
    return next((name for name in activations.NAMES if _is(name, 0, values)), None)


def _evaluated(node: Node, known: Mapping[Node, torch.Tensor]) -> torch.Tensor:
    """In float64, but for truth values."""
    stated: Any = node.target, *map_arg((node.args, node.kwargs), known.__getitem__)
    target, arguments, options = stated
    result: torch.Tensor = arguments[0] if name_of(node) == CAST else target(*arguments, **options)
    return result.to(torch.bool if value(node).dtype == torch.bool else torch.float64)


def keeps_precision(node: Node, dtype: torch.dtype) -> bool:
    return value(node).dtype in (
        dtype,
        torch.bool,
        torch.float64,
        torch.promote_types(dtype, torch.float32),
    )


def _activated(tail: Tail, dtype: torch.dtype, place: Mapping[Node, int]) -> Tail | None:
    """Runs the nodes that depend on `tail.end` alone, to see which activation they are, if any."""
    found = None
    with inductor.on_real_tensors():
        known = {tail.end: torch.from_numpy(_probe())}
        while len(known) <= _MOST_PARTS:
            node = min(
                {u for each in known for u in each.users} - known.keys(),
                key=place.__getitem__,
                default=None,
            )
            if (
                node is None
                or name_of(node) not in _PARTS
                or not set(node.all_input_nodes) <= known.keys()
            ):
                break
            if not keeps_precision(node, dtype):
                break
            known[node] = _evaluated(node, known)
            closed = all(user in known for each in known if each is not node for user in each.users)
            if closed and value(node).dtype == dtype and (name := _identified(known[node].numpy())):
                found = tail.through(*list(known)[1:], activation=name)
    return found


def activation_before(
    end: Node, dtype: torch.dtype
) -> tuple[Node, ActivationArgument, list[Node]] | None:
    """The input of the activation whose value `end` is, which it is, and its nodes."""
    needed, parts = {end}, list[Node]()
    while needed and len(parts) < _MOST_PARTS:
        node = max(needed)
        if name_of(node) not in _PARTS or not keeps_precision(node, dtype):
            break
        parts.insert(0, node)
        needed = needed - {node} | set(node.all_input_nodes)
        dtypes = [getattr(value(each), "dtype", torch.bool) for each in (end, *needed)]
        if len(needed) == 1 and name_of(node) != CAST and all(d.is_floating_point for d in dtypes):
            with inductor.on_real_tensors():
                known = {max(needed): torch.from_numpy(_probe())}
                for each in parts:
                    known[each] = _evaluated(each, known)
                if name := _identified(known[end].numpy()):
                    return max(needed), name, parts
    return None


def _is_per_channel(tensor: Any, result: Any) -> bool:
    shape = [1] * (result.dim() - tensor.dim()) + list(map(str, tensor.shape))
    wanted = [1, result.shape[1]] + [1] * (result.dim() - 2)
    return list(map(str, shape)) == list(map(str, wanted)) and tensor.is_floating_point()


def _extended(tail: Tail, result: Any, scalable: bool, stored: Collection[Node]) -> Tail | None:
    if len(tail.end.users) != 1:
        return None
    (node,) = tail.end.users
    name, plain = name_of(node), tail.residual is None and tail.alpha == 1
    if name not in (CAST, "add", "sub", "mul", "div") or not keeps_precision(node, result.dtype):
        return None
    if name == CAST:
        return tail.through(node) if value(node).is_floating_point() else None
    if (
        node.kwargs
        or len(node.args) != 2
        or (name in ("sub", "div") and node.args[0] is not tail.end)
    ):
        return None
    other = node.args[node.args[0] is tail.end]
    if isinstance(other, int | float):
        if other == 1 and name in ("mul", "div"):  # as at the end of each block of diffusers'
            return tail.through(node)
        alpha = tail.alpha * other
        fits = name == "mul" and tail.residual is None and 1e-30 < abs(alpha) < 1e30
        return tail.through(node, alpha=alpha) if fits else None
    tensor = value(other)
    if other is tail.end or not isinstance(tensor, torch.Tensor) or tensor.device != result.device:
        return None
    assert isinstance(other, Node)
    if plain and _is_per_channel(tensor, result) and (scalable or name in ("add", "sub")):
        return tail.through(node, steps=(*tail.steps, (name, other)))
    fits = name == "add" and tail.residual is None and tensor.dtype == result.dtype
    return (
        tail.through(node, residual=other)
        if fits and other in stored and same_shape(tensor, result)
        else None
    )


def tail_of(
    convolution: Node,
    scalable: bool,
    stored: Collection[Node],
    claimed: Collection[Node],
    place: Mapping[Node, int],
) -> Tail:
    """The longest. A residual must be `stored` in memory anyway, and the weights be `scalable`."""
    result = value(convolution)
    tail: Tail | None = Tail(convolution)
    longest = Tail(convolution)
    while tail and tail.end not in claimed:
        longest = tail if value(tail.end).dtype == result.dtype else longest
        if activated := _activated(tail, result.dtype, place):
            return activated
        tail = _extended(tail, result, scalable, stored)
    return longest


def with_shortcut(tail: Tail, stored: Collection[Node]) -> Tail | None:
    """If all that follows its activation is the addition of a tensor that is `stored` anyway."""
    users = list(tail.end.users)
    if not tail.activation or tail.residual or list(map(name_of, users)) != ["add"]:
        return None
    (node,), result = users, value(tail.end)
    others = [each for each in node.all_input_nodes if each is not tail.end and each in stored]
    tensors = [value(each) for each in (node, *others)]
    alike = all(
        isinstance(each, torch.Tensor) and each.dtype == result.dtype and same_shape(each, result)
        for each in tensors
    )
    return tail.through(node, operand=others[0]) if others and alike and not node.kwargs else None


def is_stored(node: Node) -> bool:
    """Whether Inductor has it in memory whatever we do."""
    return not is_pointwise(node) or not all(map(fuses, readers(node)))


def share_of(end: Node, claimed: Collection[Node], place: Mapping[Node, int]) -> float:
    """How much of a pass over memory Inductor would spend only on getting this value.

    None of it if its kernels for later work take that in. Half if one of them also writes it out.
    """
    absorbs = [
        fuses(each) and each not in claimed for each in sorted(readers(end), key=place.__getitem__)
    ]
    return 0 if all(absorbs) else 0.5 if absorbs[0] else 1
