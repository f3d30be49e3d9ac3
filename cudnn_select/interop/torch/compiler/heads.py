"""Finds the norm, the activation and the history before a forward pass.

After a norm no pixel is far brighter than its neighbours, so a transform is about as exact as the
direct sum. Winograd's input kernel can then also do that work.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch.fx import Node

from ....fusion import Centre, History, Op, PixelScale, PlaneScale, PlaneShift, Preactivation
from ....fusion.prologue import PREACTIVATIONS
from .editor import Editor
from .lowerings import operators
from .nodes import CAST, aten, is_view, name_of, same_shape, sizes, value
from .rules.concatenation import history_of
from .tails import activation_before, keeps_precision

_COPIES = CAST, "clone"
_BORDERS = "constant_pad_nd", "_unsafe_index"
_REDUCTIONS = "var_mean", "var", "mean", "sum"
_DEEPEST = 16  # nodes between a factor and its reduction

#: "add", "sub", "mul" or "div", by a number or by a tensor that is broadcast.
Step = tuple[str, Any]


def _count(node: Node) -> int:
    tensor = value(node)
    return prod(each or 0 for each in sizes(tensor)) if isinstance(tensor, torch.Tensor) else 0


def _unexpanded(operand: Any) -> Any:
    is_expanded = isinstance(operand, Node) and name_of(operand) == "expand"
    return operand.args[0] if is_expanded else operand


def _step(node: Node) -> tuple[Node, Step] | None:
    """The whole tensor that a node changes, and how."""
    name = name_of(node)
    if name not in ("add", "sub", "mul", "div") or node.kwargs or len(node.args) != 2:
        return None
    stated: Any = node.args
    for main, other in (stated, stated[::-1]) if name in ("add", "mul") else (stated,):
        other = _unexpanded(other)
        is_small = isinstance(other, int | float) or 0 < _count(other) < _count(node)
        if is_small and isinstance(main, Node) and _count(main) == _count(node):
            return main, (name, other)
    return None


def _measured(spread: Node, whole: int) -> Iterator[Node]:
    """The tensors of `whole` elements that are reduced on the way to it."""
    latest = {spread}
    for _ in range(_DEEPEST):
        for node in latest:
            if name_of(node) in _REDUCTIONS and _count(node.all_input_nodes[0]) == whole:
                yield node.all_input_nodes[0]
        latest = {each for node in latest for each in node.all_input_nodes if _count(each) < whole}


def _origin(node: Node) -> Node:
    """What it is a copy, the deviations or the squares of."""
    while is_view(node) or name_of(node) in (*_COPIES, "sub", "pow", "mul", "abs"):
        given = [each for each in node.all_input_nodes if _count(each) >= _count(node)]
        if len(given) != 1 or (name_of(node) == "mul" and node.args[0] is not node.args[1]):
            break
        (node,) = given
    return node


def _spreads(factor: Any, inverse: bool) -> Iterator[Node]:
    """The square roots that a factor is a multiple of, or with `inverse` those that divide it."""
    if not isinstance(factor, Node):
        return
    name, given = name_of(factor), factor.all_input_nodes
    is_root = name == "sqrt" or (name, *factor.args[1:]) == ("pow", 0.5)
    is_alike = name in ("add", "clamp_min", *_COPIES) or factor.target is operators().ordered
    if name == "rsqrt" if inverse else is_root:
        yield factor
    elif name == "reciprocal":
        yield from _spreads(given[0], not inverse)
    elif name == "mul" or is_view(factor) or (is_alike and len(given) == 1):
        for each in given:
            yield from _spreads(each, inverse)


def _normalises(main: Node, step: Step) -> bool:
    """Whether the step divides by a spread that was measured on this very tensor."""
    name, factor = step
    spreads = _spreads(factor, name == "mul") if name in ("mul", "div") else ()
    measured = (each for spread in spreads for each in _measured(spread, _count(main)))
    return _origin(main) in map(_origin, measured)


def is_normalised(x: Node, planes: int) -> bool:
    """Whether it comes from a norm, through an activation and factors for at most `planes`."""
    if activated := _count(x) and activation_before(x, value(x).dtype):
        x = activated[0]
    name = name_of(x)
    if name == "cat":
        parts: Any = x.args[0]
        is_clip = value(x).dim() == 5 and sizes(value(x))[:2] == sizes(value(parts[-1]))[:2]
        earlier = (each for each in parts[:-1] if not (is_clip and _is_given(each)))
        return all(is_normalised(each, planes) for each in (parts[-1], *earlier))
    if is_view(x) or name in _COPIES or (name in _BORDERS and not any(x.args[2:])):
        return is_normalised(x.all_input_nodes[0], planes)
    if (found := _step(x)) is None:
        return False
    main, (_, operand) = found
    is_even = not isinstance(operand, Node) or _count(operand) <= planes  # unlike a mask
    return _normalises(*found) or (is_even and is_normalised(main, planes))


def _is_given(node: Node) -> bool:
    """A clip's history comes from outside the graph, where the last call left it."""
    while is_view(node) or name_of(node) in _COPIES:
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


@dataclass(frozen=True)
class Head:
    """``cat(history, activation(steps((root - centre) * pixel_scale)))``, or some of that."""

    root: Node
    centre: Node | None = None
    by_pixel: Step | None = None
    steps: tuple[Step, ...] = ()
    activation: str = ""
    history: Node | None = None

    @property
    def frames(self) -> int:
        return value(self.history).shape[2] if self.history else 0

    @property
    def ops(self) -> tuple[Op, ...]:
        names = {name for name, _ in self.steps}
        wanted = {
            Centre(): self.centre,
            PixelScale(): self.by_pixel,
            PlaneScale(): names & {"mul", "div"},
            PlaneShift(): names & {"add", "sub"},
            Preactivation(self.activation): self.activation,
            History(self.frames): self.history,
        }
        return tuple(op for op, is_wanted in wanted.items() if is_wanted)

    @property
    def passes(self) -> float:
        """Over its root, that it spares Inductor. A norm across channels must still read that."""
        own = 0.5 if self.by_pixel else 1 if self.steps else 0
        return own + (_count(self.history) / _count(self.root) if self.history else 0)

    def operands(self, editor: Editor) -> list[Node]:
        """Those of its ops. The lowering spreads a plane's over the batch, if it has one sample."""
        root = value(self.root)

        def by_plane(operand: Any) -> Any:
            if not isinstance(operand, Node):
                return operand
            return editor.emit(
                aten.reshape.default, editor.cast(operand, torch.float32), [-1, root.shape[1]]
            )

        def applied(name: str, to: Node | float, operand: Any) -> Node:
            return editor.emit(getattr(aten, name).Tensor, _filled(editor, root, to), operand)

        factor: Node | float = 1.0
        shift: Node | float = 0.0
        for name, operand in self.steps:
            operand = by_plane(operand)
            if name in ("mul", "div"):
                factor = applied(name, factor, operand)
            if name in ("add", "sub") or isinstance(shift, Node):
                shift = applied(name, shift, operand)
        by_pixel = self.by_pixel and editor.cast(self.by_pixel[1], torch.float32)
        if self.by_pixel and self.by_pixel[0] == "div":
            by_pixel = editor.emit(aten.reciprocal.default, by_pixel)
        found = by_plane(self.centre), by_pixel, factor, shift, self.history
        return [each for each in found if isinstance(each, Node)]


def _filled(editor: Editor, like: Any, number: Node | float) -> Node:
    if isinstance(number, Node):
        return number
    stated = {"dtype": torch.float32, "device": like.device}
    return editor.emit(aten.full.default, [1, like.shape[1]], number, **stated)


def _shape_beside(operand: Node, x: Any) -> list[str]:
    return ["1"] * (x.dim() - value(operand).dim()) + list(map(str, value(operand).shape))


def _is_by_plane(operand: Any, x: Any) -> bool:
    if not isinstance(operand, Node):
        return True
    return _shape_beside(operand, x)[1:] == [str(x.shape[1])] + ["1"] * (x.dim() - 2)


def _is_by_pixel(operand: Node, x: Any) -> bool:
    return _shape_beside(operand, x) == [str(x.shape[0]), "1", *map(str, x.shape[2:])]


def _uncopied(node: Node, x: Any, covered: list[Node]) -> Node:
    while name_of(node) in _COPIES and keeps_precision(node, x.dtype):
        covered.append(node)
        node = node.all_input_nodes[0]
    return node


def _prologue(end: Node) -> Head | None:
    """From a norm's input on, unless Inductor has to write out any of it anyway."""
    x, covered, steps = value(end), list[Node](), list[Step]()
    node, activation = _uncopied(end, x, covered), ""
    if (activated := activation_before(node, x.dtype)) and activated[1] in PREACTIVATIONS:
        node, activation = activated[0], str(activated[1])
        covered += activated[2]
    is_whole = False
    while not is_whole:
        node = _uncopied(node, x, covered)
        found = _step(node)
        if found is None or not keeps_precision(node, x.dtype):
            return None
        covered.append(node)
        node, is_whole = found[0], _normalises(*found)
        steps.insert(0, found[1])
    outside = [user for each in covered for user in each.users if user not in covered]
    if sum(name_of(each) != "slice" for each in outside) > 1:
        return None
    centre = by_pixel = None
    if (found := _step(node)) and found[1][0] == "sub" and isinstance(found[1][1], Node):
        node, (_, centre) = found
    if _is_by_pixel(steps[0][1], x):
        by_pixel = steps.pop(0)
    while name_of(node) == CAST and value(node).dtype != x.dtype:
        node = node.all_input_nodes[0]
    are_even = all(_is_by_plane(each, x) for each in (centre, *(each for _, each in steps)))
    if not (are_even and value(node).dtype == x.dtype and same_shape(value(node), x)):
        return None
    changing = (each for each in steps if each not in (("add", 0), ("mul", 1)))
    return Head(node, centre, by_pixel, tuple(changing), activation)


def head_of(x: Node) -> Head | None:
    history, own = history_of(x) or (None, x)
    head = _prologue(own) or (history and Head(own))
    return replace(head, history=history) if head else None
