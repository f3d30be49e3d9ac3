"""Shares out the work after a graph's convolutions among their sites."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from torch.fx import Graph, Node

from ....candidates.families import Family
from ....errors import ArgumentError, ArgumentTypeError
from ....fusion import Fusion, Gain, Op, OutputPitch, Shortcut
from ..runner import runner_for
from . import inductor
from .gates import gate_of
from .nodes import value
from .rules import concatenation
from .statistics import Moments, moments_of
from .tails import Tail, is_stored, share_of, tail_of, with_shortcut

if TYPE_CHECKING:
    from .sites import Site


def is_absorbed(site: Site, op: Op) -> bool:
    """Whether a kernel that does this op itself would compete, in channels last."""
    assert site.task
    stated = site.task.with_spec(channels_last=True)._replace(fusion=Fusion((op,)))
    try:
        selector = runner_for(stated).selector()
    except (ArgumentError, ArgumentTypeError):  # the planner says why
        return False
    own = Family.of((), selector.problem, selector.builder).own
    return any(each.solver.absorbs(op) for each in own)


def _is_scalable(site: Site) -> bool:
    """A scale may take float16 weights out of their range, so there the sums must get it."""
    assert site.task
    if site.task.dtype == "float16":
        return site.channels_last and is_absorbed(site, Gain())
    return not site.task.spec.transposed or site.task.spec.groups == 1


def _moments(site: Site, tail: Tail) -> Moments | None:
    found = moments_of(tail.end) if value(tail.end).dtype.itemsize == 2 else None
    return found if found and is_absorbed(site, found.op) else None


class _Sharing:
    def __init__(self, graph: Graph, sites: list[Site]) -> None:
        self.place = {node: i for i, node in enumerate(graph.nodes)}
        self.writes = [self.place[node] for node in graph.nodes if inductor.mutates(node)]
        self.roots = {site.head.root for site in sites if site.head}
        self.stored = {node for node in graph.nodes if is_stored(node)} | self.roots
        self.claimed = {site.x for site in sites if site.source}
        self.scalable = {site: _is_scalable(site) for site in sites}

    def is_free(self, site: Site, tail: Tail) -> bool:
        """Whether no other site has its end, and nothing writes in place on the way there."""
        crosses = any(self.place[site.node] < each < self.place[tail.end] for each in self.writes)
        return not crosses and tail.end not in self.claimed

    def longest(self, site: Site, residuals: Collection[Node]) -> Tail:
        tail = tail_of(site.end, self.scalable[site], residuals, self.claimed, self.place)
        return tail if self.is_free(site, tail) else Tail(site.end)

    def store_ends(self, sites: list[Site]) -> None:
        """One branch's tail ends in memory, to be the residual of another's."""
        ends = {self.longest(site, self.stored).end for site in sites}
        # So does each of a chain of blocks whose passes write the next norm's statistics.
        hoped = ((site, self.longest(site, self.place)) for site in sites)
        self.stored |= ends | {tail.end for site, tail in hoped if _moments(site, tail)}

    def claim(self, site: Site, joins: Collection[Node]) -> None:
        """Inductor spends a pass on a copy into a concatenation, and as much on statistics."""
        site.tail = tail = self.longest(site, self.stored)
        longer = with_shortcut(tail, self.stored)
        whole = None if tail.residual else concatenation.holding(tail.end, joins)
        if moments := _moments(site, tail):
            (site.around, site.extra), site.extra_share = moments, 1
        elif whole and is_absorbed(site, pitch := OutputPitch(value(whole).shape[1])):
            site.around, site.extra, site.extra_share = whole, pitch, 1
        elif longer and self.is_free(site, longer) and is_absorbed(site, Shortcut()):
            site.tail, site.extra = longer, Shortcut()
        self.claimed.update(site.tail.covered)

    def claim_gate(self, site: Site) -> None:
        found = gate_of(site.result, self.stored)
        if found and self.is_free(site, found[1]) and is_absorbed(site, found[0]):
            site.extra, site.tail = found

    def weigh(self, site: Site, tail: Tail) -> None:
        """A tail that Inductor would absorb is left to it, and so absorbs those that feed it."""
        if tail.operand:
            site.extra_share = share_of(tail.end, self.claimed, self.place)
        elif tail.covered or site.bias or site.crops:
            site.share = share_of(tail.end, self.claimed, self.place)
            if tail.end in self.roots:  # a kernel of Inductor's would have to write it out
                site.share = max(site.share, 0.5)
        if not (site.share or site.extra_share):
            self.claimed.difference_update(tail.covered)
            site.tail = site.extra = None


def attach(graph: Graph, sites: list[Site], movable: bool) -> None:
    """Give forward and backward-data sites their tails, and any extra op."""
    forward = [site for site in sites if site.pass_ == "forward"]
    sharing, joins = _Sharing(graph, forward), concatenation.shareable(graph) if movable else []
    sharing.store_ends(forward)
    for site in sites:
        if site.pass_ == "forward":
            sharing.claim(site, joins)
        else:
            sharing.claim_gate(site)
    tails = [(site, site.tail) for site in sites if site.tail]
    for site, tail in sorted(tails, key=lambda pair: -sharing.place[pair[1].end]):
        sharing.weigh(site, tail)
