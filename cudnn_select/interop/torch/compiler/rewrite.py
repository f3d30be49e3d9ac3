"""Puts our operator in place of the sites that we have won, and readies the graph around them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from ....fusion import Gain, OutputPitch, Pitch, Statistics
from . import statistics
from .editor import Editor
from .lowerings import operators
from .nodes import aten, is_last, value
from .operands import (
    copy_slices_once,
    gather,
    guard_subgraphs,
    order_inductors_operands,
    order_saved,
    order_scatters,
)
from .plan import Decision
from .rules import borders, concatenation, reflections
from .sites import GRADIENTS, Site, can_move, is_headed

_STEPS = {name: getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")}


def _folded(editor: Editor, decision: Decision) -> tuple[Node, Node | None, Node | None]:
    """The weights, the bias and the gain, with the tail's steps in them."""
    site, dtype = decision.site, value(decision.site.w).dtype
    assert site.tail
    wide, w = torch.promote_types(dtype, torch.float32), site.w
    scale, bias = (
        None,
        site.bias and (editor.cast(site.bias, wide) if site.tail.steps else site.bias),
    )
    for step, operand in site.tail.steps:
        values = editor.cast(editor.along(operand, 0, 1), wide)
        if step in ("mul", "div"):
            alone = values if step == "mul" else editor.emit(aten.reciprocal.default, values)
            scale = editor.emit(_STEPS["mul"], scale, alone) if scale else alone
        if bias:
            bias = editor.emit(_STEPS[step], bias, values)
        elif step in ("add", "sub"):
            bias = values if step == "add" else editor.emit(aten.neg.default, values)
    gain = scale if Gain in decision.task.fusion else None
    if scale and not gain:
        factors = editor.along(scale, int(decision.task.spec.transposed), value(w).dim())
        w = editor.cast(editor.emit(_STEPS["mul"], editor.cast(w, wide), factors), dtype)
    return w, bias and editor.cast(bias, dtype), gain


def _replace(editor: Editor, decision: Decision) -> Node:
    site, task = decision.site, decision.task
    tail, last = site.tail if decision.fused else None, task.spec.channels_last
    old = tail.end if tail else site.end
    inputs: list[Node | None] = list(site.inputs)
    like = {"backward_data": site.x, "backward_filter": site.w}.get(site.pass_)
    with editor.graph.inserting_before(old):
        w, bias, gain = _folded(editor, decision) if tail else (inputs[1], None, None)
        inputs[1:] = w, bias
        if site.head and is_headed(task):
            inputs = [site.head.root, w, bias, *site.head.operands(editor)]
        if tail:
            inputs += gain, tail.residual, tail.operand
        present = [each for each in inputs if each]
        says_last = is_last(value(old))
        text = (task._replace(pace=decision.pace) if site.is_symbolic else task).text
        new = ours = editor.emit(operators().site, present, text, last, like, says_last)
        new.meta |= {
            name: site.node.meta[name] for name in ("stack_trace",) if name in site.node.meta
        }
        new.meta["dislike_padding"], editor.placed[new] = True, last
        if site.bias and not tail:  # Inductor adds it in its next kernel
            new = editor.emit(_STEPS["add"], new, editor.along(site.bias, 1, value(new).dim()))
    old.replace_all_uses_with(new)
    editor.successors[old] = new
    for node in reversed((site.result, *site.crops, *(tail.covered if tail else ()))):
        editor.graph.erase_node(node)
    if site.around and (measured := task.fusion.get(Statistics)):
        statistics.replace(editor, site.around, measured, ours)
    if site.pass_ != "forward":
        needed: Any = site.node.args[10]
        site.node.update_arg(
            10, [each and i != GRADIENTS.index(site.pass_) for i, each in enumerate(needed)]
        )
        if not site.node.users:
            editor.graph.erase_node(site.node)
    return ours


def _join(editor: Editor, nodes: dict[Decision, Node]) -> Iterator[tuple[Site, str]]:
    """Apply the rules on concatenation and borders, now that each pass has its last node."""
    slices: dict[Node, list[Node]] = {}
    for decision, node in nodes.items():
        site, last = decision.site, decision.channels_last
        if decision.taken and site.around and OutputPitch in decision.task.fusion:
            slices.setdefault(site.around, [])
            yield site, concatenation.WRITTEN
        if decision.taken and site.within and Pitch in decision.task.fusion:
            slices.setdefault(site.within, []).append(node)
            yield site, concatenation.SHARED
        elif decision.taken and is_headed(decision.task):
            continue
        elif last and site.pass_ == "forward" and concatenation.join_history(editor, node):
            yield site, concatenation.HISTORY
        elif site.pass_ == "forward" and reflections.join(editor, node):
            yield site, reflections.NAME
    concatenation.share(editor, slices)


def rewrite(
    graph: Graph, decisions: list[Decision], first_saved: int | None
) -> list[tuple[Site, str]]:
    """Gives the name of each rule that applied, with its site."""
    editor, movable = Editor(graph), can_move(graph, [each.site for each in decisions])
    nodes = {each: _replace(editor, each) if each.taken else each.site.node for each in decisions}
    editor.left = {node: each.channels_last for each, node in nodes.items() if not each.taken}
    applied = [(each.site, borders.NAME) for each in nodes if each.taken and each.site.padding]
    applied += _join(editor, nodes) if movable else ()
    editor.drop_unread()
    order_inductors_operands(editor)
    copies = gather(editor) if movable else {}
    if first_saved is not None:
        order_saved(editor, first_saved, copies)
    order_scatters(editor)
    copy_slices_once(editor)
    guard_subgraphs(editor)
    graph.lint()  # type: ignore[no-untyped-call]
    return applied
