"""Who is faster on a task: measured once, kept beside the choices, and lent to other sizes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Annotated, Literal, NamedTuple

import msgspec
import torch

from ...candidates import estimate, registry
from ...candidates.cudnn.ranking import as_cudnn_ranks
from ...errors import CudnnError, UnsupportedError
from ...table import Table
from ...tuning.plan import Plan
from ...tuning.search.timer import Timing
from ...tuning.store.log import digest
from ...tuning.store.neighbours import Point, layer_of, nearest, point_of
from . import comparison, private
from .comparison import Baseline
from .runner import NO_MEMORY, Runner
from .task import Pace

#: A "brief" search had only a share of a model's budget, and what was "disturbed" holds for this
#: process alone. The last three stay with PyTorch; what is "left" waits for a later process.
Origin = Literal[
    "timed", "stored", "brief", "borrowed", "estimated", "disturbed", "failed", "spared", "left"
]

NEAR_THE_LIMIT = "PyTorch is near the hardware's limit"
OUT_OF_TIME = "model_budget ran out; a later process goes on from here"
CANNOT_RUN = *NO_MEMORY, UnsupportedError, CudnnError

_NOTHING = Timing(0, 0)


class Verdict(NamedTuple):
    """`remark` is our candidate, or why we do not run the task."""

    theirs: Timing
    ours: Timing
    origin: Origin
    remark: str

    @property
    def final(self) -> bool:
        return self.origin in ("timed", "stored", "brief", "spared")

    @property
    def is_untried(self) -> bool:
        return self.origin in ("failed", "spared", "left")

    @property
    def saving(self) -> float:
        return self.theirs.device - self.ours.device

    def pace(self, elements: int) -> Pace:
        on_the_host = (
            self.theirs.host - self.ours.host if self.theirs.host > self.theirs.device else 0
        )
        return Pace(elements, self.theirs.device, self.ours.device, on_the_host)


def total(timings: Iterable[Timing]) -> Timing:
    return Timing(*map(sum, zip(*timings, strict=True)))


class Margin(NamedTuple):
    """What ours must gain. Eager calls are replayed, so there the host's time can only help us."""

    share: float  # of their time on the GPU
    seconds: float  # for each pass
    tie: float = 0.0  # of their time; a pass that loses less is not worth a call of PyTorch's
    minds_host: bool = False
    cheap_host: float = 0.0  # of their time on the host, below which a tie is a gain

    def ties(self, verdict: Verdict, theirs: float) -> bool:
        return not verdict.is_untried and -verdict.saving <= self.tie * theirs

    def objection(self, verdicts: Collection[Verdict]) -> str:
        """Why some passes that go together are not worth running our way, if they are not."""
        theirs, ours = total(v.theirs for v in verdicts), total(v.ours for v in verdicts)
        saving = sum(max(0, each.saving) for each in verdicts)
        if saving > max(self.share * theirs.device, self.seconds * len(verdicts)):
            is_dear = self.minds_host and ours.host > max(theirs.cost, ours.device)
            return "it would cost the host more than it saves" if is_dear else ""
        spares_host = theirs.device < theirs.host and ours.host < self.cheap_host * theirs.host
        if spares_host and all(self.ties(each, theirs.device) for each in verdicts):
            return ""
        reasons = (each.remark for each in verdicts if each.origin in ("failed", "left"))
        is_spared = all(each.origin == "spared" for each in verdicts)
        return next(reasons, NEAR_THE_LIMIT if is_spared else "the gain is too small")


_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e30)]


class _Measured(NamedTuple):
    """A line of the log."""

    point: Point
    work: _Positive
    theirs: tuple[_Seconds, _Seconds]
    ours: tuple[_Seconds, _Seconds]
    remark: str
    origin: Origin = "stored"


#: Of lines on one size, the one that counts comes first.
_RANKS = {"stored": 0, "brief": 1, "disturbed": 2, "spared": 3}

_disturbed: Table[object, list[_Measured]] = Table(4096)


class Case:
    """A task against a baseline."""

    def __init__(self, runner: Runner, baseline: Baseline) -> None:
        self.runner, self._baseline, task = runner, baseline, runner.task
        algo = task.algo if task.algo not in ("instant", "adaptive") else "timed"
        self.subject = digest(
            layer_of(runner.selector().key),
            (task.pass_, task.spec.transposed, baseline[:3], algo, task.settings.time_budget),
            (torch.__version__, torch.backends.cudnn.benchmark, sorted(registry.kinds())),
            baseline.spec is None,
        )
        p = runner.binding.problem
        self._point, self._work = point_of(p), float(p.n * math.prod(p.size))

    @property
    def identity(self) -> object:
        return self.subject, self._point, self._work

    def known(self) -> Verdict | None:
        """The first verdict on this size, else that on the nearest, scaled to this one."""
        cache = self.runner.cache
        lines = cache.log.read(self.subject, _Measured)
        lines += _disturbed.get((cache.label, self.subject)) or []
        lines.sort(key=lambda line: _RANKS.get(line.origin, len(_RANKS)))
        for line in nearest(self._point, {line: line.point for line in lines}, 1):
            ratio, origin = self._work / line.work, line.origin
            theirs, ours = (
                Timing(ratio * device, host) for device, host in (line.theirs, line.ours)
            )
            if (line.point, line.work) != (self._point, self._work):
                origin = "left" if origin in ("spared", "left") else "borrowed"
            return Verdict(theirs, ours, origin, line.remark)
        return None

    def _keep(self, verdict: Verdict) -> Verdict:
        (theirs, ours, origin, remark), cache = verdict, self.runner.cache
        line = _Measured(self._point, self._work, theirs, ours, remark, origin)
        if origin == "disturbed":
            key = cache.label, self.subject
            _disturbed.put(key, [line, *(_disturbed.get(key) or ())])
        elif line not in cache.log.read(self.subject, _Measured):
            cache.log.append(self.subject, line)
        return verdict

    def timed(self, seconds: float | None = None, origin: Origin = "stored") -> Verdict:
        plan, selector = self.runner.tune(seconds), self.runner.selector()
        theirs, ours, disturbed = comparison.measure(self.runner, self._baseline)
        if plan.is_stopgap:  # memory is short, so this says little
            return Verdict(theirs, ours, "estimated", _without_knobs(plan))
        search = selector.cache.get(selector.key, selector.effort(0))
        origin = "disturbed" if disturbed or (search and search.disturbed) else origin
        verdict = self._keep(Verdict(theirs, ours, origin, _without_knobs(plan)))
        return verdict._replace(origin="timed") if origin == "stored" else verdict

    def theirs(self) -> Timing:
        """Roughly, and with no search."""
        return comparison.glance(self.runner, self._baseline)

    def leave(self, reason: str, theirs: Timing | None = None) -> Verdict:
        """It is stored, so that "instant" leaves the same passes to PyTorch."""
        known, is_for_good = self.known(), reason == NEAR_THE_LIMIT
        if known and known.origin == "left" and known.remark == reason:
            return known
        theirs = theirs or _NOTHING
        return self._keep(Verdict(theirs, theirs, "spared" if is_for_good else "left", reason))

    def _estimated(self) -> Verdict:
        """PyTorch is taken to run cuDNN's first choice."""
        plan, selector = self.runner.plan(), self.runner.selector()
        p, builder = selector.problem, selector.builder
        stated = p.replace(channels_last=self._baseline.channels_last)
        first = next(as_cudnn_ranks(stated, builder), None)
        theirs = (
            estimate.of(first, stated, builder) if first else estimate.as_ranked(stated, builder)
        )
        ours = estimate.of(registry.parse(plan.choice.name), p, builder)
        ours = min(ours, plan.choice.time or ours, theirs)
        return Verdict(Timing(theirs, 0), Timing(ours, 0), "estimated", _without_knobs(plan))

    def waits(self, first: bool, thorough: bool) -> bool:
        """Whether it is to be measured now. Only the `first` size of a layer waits for that."""
        task = self.runner.task
        if not (first or task.settings.every_size) or task.algo in ("instant", "adaptive"):
            return False
        if private.is_capturing():
            return False
        enough = ("stored", "disturbed") if thorough else ("stored", "disturbed", "brief", "spared")
        return not ((known := self.known()) and known.origin in enough)

    def verdict(self, measured: bool, seconds: float | None = None) -> Verdict:
        """With `seconds`, its search is a brief one."""
        try:
            if measured:
                return self.timed(seconds, "stored" if seconds is None else "brief")
            return self.known() or self._estimated()
        except CANNOT_RUN as error:
            return Verdict(_NOTHING, _NOTHING, "failed", str(error).splitlines()[0])


def _without_knobs(plan: Plan) -> str:
    return plan.choice.name.partition(":")[0]
