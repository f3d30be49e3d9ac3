"""Decides which sites of a graph are ours, with which epilogue and in which memory order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from torch.fx import Graph, Node

from ....candidates import estimate, registry
from ....errors import ArgumentError, ArgumentTypeError
from ....fusion import Fusion, Gain, Op
from .. import precision
from ..budget import Budget
from ..comparison import Baseline
from ..runner import runner_for
from ..task import Pace, Task
from ..verdicts import Case, Margin, Verdict, total
from .nodes import is_generated, is_last, name_of, sizes, value
from .sites import Site

_MARGIN = Margin(0.03, 1e-6, tie=0.03)
_BY_THE_CLOCK = _MARGIN._replace(minds_host=True, cheap_host=0.7)
_FOR_ANOTHER_ORDER = Margin(0.15, 0)  # Inductor's other kernels may like that order less
_LAUNCH = 3e-6
_ANY_ORDER = "mm", "addmm", "bmm", "sym_size"


@dataclass(eq=False)
class Decision:
    site: Site
    task: Task
    verdict: Verdict
    share: float  # of the site's tail, if it does that
    extra: Op | None
    taken: bool = False
    reason: str = ""

    @property
    def fused(self) -> bool:
        return bool(self.share)

    @property
    def pace(self) -> Pace:
        """PyTorch would stand in with an operator for each op, and a copy of the result."""
        runner = runner_for(self.task)
        pace, p = self.verdict.pace(prod(self.task.spec.x_shape)), runner.binding.problem
        one_pass = estimate.of_a_pass(p.traffic, runner.selector().builder)
        return pace._replace(theirs=pace.theirs + (1 + len(tuple(p.fusion))) * one_pass)

    def absorbs(self, *ops: Op) -> bool:
        """Whether it is ours, and does these with no kernel of their own."""
        winner = registry.known(self.verdict.remark)
        return self.taken and winner is not None and all(map(winner.absorbs, ops))

    @property
    def channels_last(self) -> bool:
        """Whoever runs it."""
        return self.task.spec.channels_last if self.taken else self.site.channels_last


class Planner:
    """With `replayed`, the graph runs as a CUDA graph, and the host's time does not count."""

    def __init__(self, replayed: bool, budget: Budget, first_saved: int | None = None) -> None:
        self._replayed, self._budget, self._first_saved = replayed, budget, first_saved
        #: The cases whose verdicts were not final.
        self.provisional: list[Case] = []
        #: By each site's kind, if they are not Inductor's.
        self.orders: dict[str, bool] = {}

    def _judged(
        self,
        site: Site,
        last: bool,
        sliced: bool,
        share: float,
        extra: Op | None = None,
        headed: bool = False,
    ) -> Decision:
        case = _case(site, last, sliced, share, extra, headed)
        verdict = self._budget.verdict(case, _is_first(site, case))
        if not verdict.final:
            self.provisional.append(case)
        reason = (_MARGIN if self._replayed else _BY_THE_CLOCK).objection([verdict])
        return Decision(site, case.runner.task, verdict, share, extra, not reason, reason)

    def _fused_or_bare(self, site: Site, last: bool, sliced: bool) -> Decision:
        """If the tail costs Inductor a whole pass, a bare pass of ours cannot do better."""
        fused = self._judged(site, last, sliced, site.share)
        if fused.taken or site.share in (0, 1):
            return fused
        return max(fused, self._judged(site, last, sliced, 0), key=_saving)

    def _extended_or_not(self, site: Site, last: bool, sliced: bool) -> Decision:
        """Where the extra op needs a kernel of its own, Inductor's may do as well."""
        if not (last and site.extra):
            return self._fused_or_bare(site, last, sliced)
        extended = self._judged(site, last, sliced, site.extra_share, site.extra)
        if extended.absorbs(site.extra):
            return extended
        return max(self._fused_or_bare(site, last, sliced), extended, key=_saving)

    def _best(self, site: Site, last: bool) -> Decision:
        """cuDNN is slower on a slice of channels, at times by more than their copy costs."""
        ways = (True, False) if site.within and last else (False,)
        best = max((self._extended_or_not(site, last, sliced) for sliced in ways), key=_saving)
        if site.head and last and best.absorbs(*site.head.ops):
            headed = self._judged(site, last, False, best.share, best.extra, headed=True)
            return max(best, headed, key=_saving) if headed.absorbs(*site.head.ops) else best
        return best

    def plan(
        self, graph: Graph, sites: list[Site], may_reorder: bool, given: Mapping[str, bool]
    ) -> list[Decision]:
        """A backward graph follows the orders that the forward one has `given` its tensors."""
        sites = [site for site in sites if site.task and _is_sound(site, site.task)]
        theirs = {site: site.channels_last for site in sites}
        liked = (
            {site: given.get(site.kind, theirs[site]) for site in sites}
            if given
            else _liked_orders(sites)
        )
        due = _first_cases(liked if may_reorder else theirs, self._budget)
        self._budget.spend((1, [each]) for each in due)
        if may_reorder and liked != theirs:
            decisions = [self._best(site, liked[site]) for site in sites]
            can_run = all(each.verdict.origin != "failed" for each in decisions)
            copied = _copied(graph, decisions, self._first_saved)
            if can_run and (given or _pays(decisions, copied, self._replayed)):
                for each in decisions:
                    each.taken |= liked[each.site] != theirs[each.site]
                self.orders = {site.kind: last for site, last in liked.items()}
                return _with_ties(decisions)
        return _with_ties([self._best(site, theirs[site]) for site in sites])


def _case(
    site: Site, last: bool, sliced: bool, share: float, extra: Op | None, headed: bool = False
) -> Case:
    """With a `share`, it does the site's tail."""
    assert site.task
    task = site.task.with_spec(channels_last=last)
    if share:
        task = task._replace(fusion=_fusion_of(site, extra))
    settle = precision.at_any_size if site.is_symbolic else precision.like_pytorch
    # The evidence is of the bare pass, since that is all that PyTorch's operator runs.
    task = site.widened(task._replace(tf32=settle(site.task).tf32), sliced)
    task = site.headed(task) if headed else task
    spec = site.task.spec if site.padding or headed else None
    return Case(runner_for(task), Baseline(site.channels_last, share, site.copies(task), spec))


def _is_first(site: Site, case: Case) -> bool:
    """A graph for changing sizes follows one for the first size, whose verdicts it can borrow."""
    return not (site.is_symbolic and case.known())


def _first_cases(orders: Mapping[Site, bool], budget: Budget) -> Iterator[Case]:
    """Those that each site starts with, if they have yet to be measured."""
    for site, last in orders.items():
        stated = (site.extra_share, site.extra) if last and site.extra else (site.share, None)
        for sliced in (True, False) if site.within and last else (False,):
            case = _case(site, last, sliced, *stated)
            if budget.waits(case, _is_first(site, case)):
                yield case


def _fusion_of(site: Site, extra: Op | None) -> Fusion:
    tail = site.tail
    assert site.task
    assert tail
    biased = site.bias is not None or any(step in ("add", "sub") for step, _ in tail.steps)
    adds = tail.residual is not None
    fusion = Fusion.of(tail.alpha, bias=biased, residual=adds, activation=tail.activation)
    gain = Gain() if tail.scales and site.task.dtype == "float16" else None
    return fusion.having(*filter(None, (gain, extra)))


def _saving(decision: Decision) -> tuple[bool, float]:
    return decision.taken, decision.verdict.saving


def _with_ties(decisions: list[Decision]) -> list[Decision]:
    """One operator of PyTorch's gives both gradients, so leaving it one costs the host a call."""
    won = {each.site.node for each in decisions if each.taken}
    for each in decisions:
        each.taken |= each.site.node in won and _MARGIN.ties(
            each.verdict, each.verdict.theirs.device
        )
    return decisions


def _is_sound(site: Site, task: Task) -> bool:
    try:
        return runner_for(task).shapes[2] == sizes(value(site.result))
    except (ArgumentError, ArgumentTypeError) as error:
        site.reason = str(error)
        return False


def _liked_orders(sites: list[Site]) -> dict[Site, bool]:
    """Tensor cores want channels last. If they have little to do, tensors stay as they come."""

    def suits_tensor_cores(task: Task) -> bool:
        first, second, *_ = task.spec.w_shape
        narrow = task.tf32 or task.dtype.endswith("16")
        return narrow and min(first // task.spec.groups, second) >= 8

    work = {True: 0, False: 0}
    for task in (site.task for site in sites if site.task):
        spec = task.spec
        work[suits_tensor_cores(task)] += (
            prod(spec.w_shape) * spec.x_shape[0] * prod(spec.x_shape[2:])
        )
    return {site: work[True] > work[False] or _comes_last(site) for site in sites}


def _comes_last(site: Site) -> bool:
    return any(is_last(value(node)) for node in (site.x, site.w, site.node.args[0]))


def _linked(graph: Graph, sources: set[Node]) -> set[Node]:
    """The nodes that only Inductor's own code separates from one of `sources`, and those."""
    found = set(sources)
    for node in graph.nodes:
        if is_generated(node) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _copied(graph: Graph, decisions: list[Decision], first_saved: int | None) -> set[Node]:
    """The tensors that change order, wherever the sites' new one meets the rest of the graph."""
    ends = {each.site.node for each in decisions}
    moved = [each for each in decisions if each.task.spec.channels_last != each.site.channels_last]
    after = _linked(graph, ends)
    copied: set[Node] = set()
    for each in moved:
        entering = (n for n in each.site.inputs if n is not each.site.w and n not in after)
        copied.update(n for n in entering if is_last(value(n)) != each.task.spec.channels_last)
    output = graph.output_node()
    results: Any = output.args[0]
    returned = set((results if isinstance(results, list | tuple) else [results])[:first_saved])

    def needs_its_order(user: Node, node: Node) -> bool:
        if user is output:
            return node in returned
        return not (is_generated(user) or user in ends or name_of(user) in _ANY_ORDER)

    sources = {each.site.result for each in moved if each.site.pass_ != "backward_filter"}
    for node in _linked(graph, sources):
        has_an_order = getattr(value(node), "ndim", 0) > 2
        if has_an_order and any(needs_its_order(user, node) for user in node.users):
            copied.add(node)
    return copied


def _pays(decisions: list[Decision], copied: set[Node], replayed: bool) -> bool:
    """Whether another order gains more than its copies cost."""
    tensors = [value(node) for node in copied if None not in sizes(value(node))]
    bandwidth = runner_for(decisions[0].task).selector().context.hardware.bandwidth
    copying = sum(
        _LAUNCH + 2 * prod(sizes(each)) * each.dtype.itemsize / bandwidth
        for each in tensors
        if sizes(each)[1] > 1
    )
    theirs = total(each.verdict.theirs for each in decisions)
    ours = total(each.verdict.ours for each in decisions)
    whole = Verdict(theirs, ours._replace(device=ours.device + copying), "estimated", "")
    return not _FOR_ANOTHER_ORDER._replace(minds_host=not replayed).objection([whole])
