"""Each pass of each convolution in a graph, as a task."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from ....candidates.winograd.solver import is_wide
from ....errors import ArgumentError, ArgumentTypeError
from ....fusion import Fusion, Op, Pitch
from ....problem import Padding
from .. import private
from ..calls import per_axis
from ..runner import runner_for
from ..task import DTYPES, Settings, Spec, Task, dtype_name
from . import inductor
from .epilogues import attach
from .heads import Head, head_of, is_normalised
from .nodes import aten, fuses, is_last, is_symbolic, sizes, value
from .rules import borders, concatenation
from .tails import Tail

SWITCHED_OFF = {private.DETERMINISM, private.NO_CUDNN}
GRADIENTS = "backward_data", "backward_filter"


@dataclass(eq=False)
class Site:
    """`task` is the bare pass in the order that Inductor would use, or None with a `reason`."""

    node: Node
    pass_: str
    result: Node
    x: Node
    w: Node
    task: Task | None = None
    reason: str = ""
    tail: Tail | None = None
    share: float = 0
    # An op beyond the tail that one of our kernels absorbs, in channels last. Its share has both.
    extra: Op | None = None
    extra_share: float = 0
    around: Node | None = None  # that op's `var_mean`, or its concatenation
    # What rules/borders.py and rules/concatenation.py have found around a forward pass.
    source: Node | None = None  # of the padding that x is
    crops: list[Node] = field(default_factory=list)
    padding: Padding = ()
    within: Node | None = None  # a concatenation whose first channels x is
    head: Head | None = None  # where Winograd may run

    @property
    def inputs(self) -> tuple[Node, Node]:
        g: Any = self.node.args[0]
        by_pass = {"forward": (self.source or self.x, self.w), "backward_data": (g, self.w)}
        return by_pass.get(self.pass_, (self.x, g))

    @property
    def bias(self) -> Node | None:
        bias: Any = self.node.args[2] if self.pass_ == "forward" else None
        return bias  # type: ignore[no-any-return]

    @property
    def kind(self) -> str:
        """The same for the three passes of a convolution."""
        return repr(self.task and self.task.spec[:2])

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(value(self.x))

    @property
    def channels_last(self) -> bool:
        """As Inductor would run it."""
        return bool(self.task and self.task.spec.channels_last)

    @property
    def end(self) -> Node:
        """Its result, once cropped."""
        return self.crops[-1] if self.crops else self.result

    def widened(self, task: Task, sliced: bool) -> Task:
        """A task of the bare pass, with what the rules have found around it."""
        if self.padding:
            task = task.with_spec(x_shape=sizes(value(self.inputs[0])), padding=self.padding)
        if self.within and sliced:
            pitch = Pitch(value(self.within).shape[1])
            task = task._replace(fusion=Fusion(task.fusion.store, (pitch,)))
        return task

    def headed(self, task: Task) -> Task:
        """A widened task that also does the head."""
        assert self.head
        assert self.task
        (before, after), *others = self.padding or ((n, n) for n in self.task.spec.padding)
        padding = (before + self.head.frames, after), *others
        task = task.with_spec(x_shape=sizes(value(self.head.root)), padding=padding)
        return task._replace(fusion=Fusion(task.fusion.store, self.head.ops))

    def copies(self, task: Task) -> float:
        """What a widened task spares Inductor on its input, in passes over its result."""
        is_copied = Pitch in task.fusion or (self.source and not fuses(self.source))
        passes = self.head.passes if self.head and is_headed(task) else float(bool(is_copied))
        k, c = task.spec.w_shape[:2]
        return passes * c * task.spec.groups * prod(task.spec.stride) / k


def is_headed(task: Task) -> bool:
    return bool(task.fusion.without(Pitch).load)


def _stated(site: Site, layout_opt: bool, settings: Settings) -> Task | str:
    x, w, result = map(value, (site.x, site.w, site.result))
    if (
        not all(isinstance(each, torch.Tensor) for each in (x, w, result))
        or x.device.type != private.DEVICE
    ):
        return "it is not on a GPU"
    if x.dtype not in DTYPES or w.dtype != x.dtype or x.dim() != w.dim() or not 3 <= x.dim() <= 5:
        return "only PyTorch runs this kind"
    rank, given = (
        x.dim() - 2,
        site.node.args[3:] if site.pass_ == "forward" else site.node.args[4:10],
    )
    stride, padding, dilation, transposed, extra, groups = geometry = list[Any](given)
    if any(
        isinstance(n, Node)
        for each in geometry
        for n in (each if isinstance(each, list) else [each])
    ):
        return "its geometry changes from call to call"
    if not all(sizes(x) + sizes(w) + sizes(result)):
        return "it is empty, or its size depends on the data"
    tf32, deterministic = private.flags()
    if deterministic or not torch.backends.cudnn.enabled:
        return private.DETERMINISM if deterministic else private.NO_CUDNN
    last = rank > 1 and ((layout_opt and rank == 2) or any(map(is_last, (x, w, result))))
    axes = [
        per_axis(each, rank) for each in (stride, padding, dilation, extra if transposed else 0)
    ]
    spec = Spec(sizes(x), sizes(w), axes[0], axes[1], axes[2], axes[3], groups, transposed, last)
    device = -1 if x.device.index is None else x.device.index
    return Task(
        site.pass_,
        spec,
        dtype_name(x.dtype),
        device,
        tf32 and x.dtype == torch.float32,
        False,
        settings._replace(allow_transforms=bool(settings.allow_transforms)),
    )


def _bare_sites(graph: Graph) -> Iterator[Site]:
    for node in graph.nodes:
        if node.target is aten.convolution.default and len(node.args) == 9:
            yield Site(node, "forward", node, *node.args[:2])
        elif node.target is aten.convolution_backward.default and len(node.args) == 11:
            for user in node.users:
                if user.args[1] < 2 and node.args[10][user.args[1]]:
                    yield Site(node, GRADIENTS[user.args[1]], user, *node.args[1:3])


def can_move(graph: Graph, sites: list[Site]) -> bool:
    """Whether nothing writes in place among the convolutions, so that reads may be moved."""
    return not any(inductor.mutates(node) and node < sites[-1].node for node in graph.nodes)


def _admit_winograd(site: Site, allow_transforms: bool | None, movable: bool) -> None:
    task = site.task
    assert task
    try:
        p = runner_for(task.with_spec(channels_last=True)).binding.problem
    except (ArgumentError, ArgumentTypeError):  # the planner says why
        return
    if not is_wide(p):
        return
    x, planes = site.inputs[0], prod(task.spec.x_shape[:2])
    if allow_transforms is None and task.dtype == "bfloat16" and is_normalised(x, planes):
        site.task = task = task._replace(settings=task.settings._replace(allow_transforms=True))
    takes_transforms = task.settings.allow_transforms or not task.settings.strict_nan
    if takes_transforms and movable and not task.spec.transposed:
        site.head = head_of(x)


def sites_of(graph: Graph, layout_opt: bool, settings: Settings) -> list[Site]:
    sites = list(_bare_sites(graph))
    for site in sites:
        stated = _stated(site, layout_opt, settings)
        site.task, site.reason = (None, stated) if isinstance(stated, str) else (stated, "")
    forward = [site for site in sites if site.task and site.pass_ == "forward"]
    if movable := bool(forward) and can_move(graph, forward):
        for site in forward:
            borders.widen(site)
        concatenation.widen(graph, forward)
    for site in forward:
        _admit_winograd(site, settings.allow_transforms, movable)
    with_tails = [site for site in sites if site.task and site.pass_ != "backward_filter"]
    attach(graph, with_tails, movable)
    return sites
