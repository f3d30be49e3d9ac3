"""What is concatenated for a convolution is written into its place by the kernel that makes it.

In a dense block each layer reads the channels of the last and a few more. They share one buffer,
and each reads a slice of it. The dense kernel also writes its result there. A video decoder's
frames are likewise written behind their history, by the kernel that normalises them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.fx import Graph, Node

from ..editor import Editor
from ..lowerings import operators
from ..nodes import aten, fuses, is_pointwise, readers, value
from .calls import are_ints

if TYPE_CHECKING:
    from ..sites import Site

SHARED = "concatenated channels share one buffer"
WRITTEN = "it writes into the concatenation"
HISTORY = "frames are written behind their history"


def _axis(node: Node) -> int | None:
    """That of a concatenation whose parts have its dtype, and fixed extents along it."""
    if node.target is not aten.cat.default or node.kwargs:
        return None
    stated: Any = (*node.args, 0)
    whole, parts = value(node), list(map(value, stated[0]))
    axis: int = stated[1] % whole.dim()
    alike = all((each.dtype, each.dim()) == (whole.dtype, whole.dim()) for each in parts)
    extents = [each.shape[axis] for each in parts] if alike else [0]
    return axis if are_ints(extents) and all(extents) else None


def _parts(node: Node, axis: int) -> list[Node]:
    if _axis(node) != axis:
        return [node]
    given: Any = node.args[0]
    return [part for each in given for part in _parts(each, axis)]


def _is_only_read(node: Node) -> bool:
    """Its memory is shared, so nothing may keep it, or work in it."""
    return all(fuses(each) or each.target is aten.convolution.default for each in readers(node))


def shareable(graph: Graph) -> list[Node]:
    """The concatenations of channels that are only read, the longest first."""
    joins = (node for node in graph.nodes if _axis(node) == 1 and _is_only_read(node))
    return sorted(joins, key=lambda node: -len(_parts(node, 1)))


def holding(part: Node, joins: Iterable[Node]) -> Node | None:
    """The concatenation that a pass may write `part` into, if it is only ever concatenated."""
    if not all(_axis(user) == 1 for user in part.users):
        return None
    for whole in joins:
        if part in (parts := _parts(whole, 1)):
            aligned = all(value(each).shape[1] % 8 == 0 for each in parts)
            return whole if aligned and len(parts) > 1 else None
    return None


def widen(graph: Graph, sites: Iterable[Site]) -> None:
    """Tell each site that reads the first channels of a later concatenation which that is."""
    joins = {node: _parts(node, 1) for node in graph.nodes if _axis(node) == 1}
    longest_first = shareable(graph)
    for site in sites:
        assert site.task
        spec, own = site.task.spec, joins.get(site.x)
        if not own or spec.transposed or spec.groups > 1 or len(spec.stride) > 2:
            continue
        if all(user is site.node or user in joins for user in site.x.users):
            longer = (each for each in longest_first if len(joins[each]) > len(own))
            site.within = next((each for each in longer if joins[each][: len(own)] == own), None)


def _build(editor: Editor, whole: Node, parts: list[Node], before: Node) -> list[Node]:
    """Replace a concatenation, each part as soon as it is there, starting `before` some node.

    Gives the nodes that have its first part, its first two, and so on.
    """
    axis, found = _axis(whole), list[Node]()
    assert axis
    ready = min([before.prev, *(each for each in parts if each.op == "call_function")])
    for part in parts:
        with editor.graph.inserting_before(max(ready, part).next):
            earlier = found[-1] if found else None
            ready = editor.emit(operators().appended, earlier, part, axis, value(whole).shape[axis])
        found.append(ready)
        _read_in_place(editor, part, ready, axis)
    whole.replace_all_uses_with(ready)
    return found


def _read_in_place(editor: Editor, part: Node, joined: Node, axis: int) -> None:
    """Have Inductor's other kernels read a part where it now lies, so it is written only there."""
    others = [each for each in part.users if joined < each and _axis(each) is None]
    are_generated = all(fuses(each) for each in readers(part) if each is not joined)
    if others and is_pointwise(part) and are_generated:
        end = value(joined).shape[axis]
        with editor.graph.inserting_after(joined):
            view = editor.emit(aten.slice.Tensor, joined, axis, end - value(part).shape[axis], end)
        for each in others:
            each.replace_input_with(part, view)


def share(editor: Editor, users_by_whole: Mapping[Node, Sequence[Node]]) -> None:
    """Build each whole, and have our operators that read a part of it so far read a slice."""
    parts = {whole: _parts(whole, 1) for whole in users_by_whole}
    for whole, users in users_by_whole.items():
        built = _build(editor, whole, parts[whole], min(users, default=whole))
        prefixes = {value(each).shape[1]: each for each in built}
        for user in users:
            given: Any = user.args[0]
            user.update_arg(0, [prefixes[value(given[0]).shape[1]], *given[1:]])


def history_of(x: Node) -> tuple[Node, Node] | None:
    """The earlier frames of a clip and its own, if they are joined for a single reader."""
    if value(x).dim() != 5 or _axis(x) != 2 or len(x.users) > 1:
        return None
    parts: Any = x.args[0]
    return (parts[0], parts[1]) if len(parts) == 2 else None


def join_history(editor: Editor, convolution: Node) -> bool:
    """For a forward pass in channels last, ours or Inductor's. Says whether it reads such."""
    x = convolution.all_input_nodes[0]
    if _axis(x) != 2 or len(x.users) > 1 or not any(map(is_pointwise, parts := _parts(x, 2))):
        return False
    _build(editor, x, parts, x)
    return True
