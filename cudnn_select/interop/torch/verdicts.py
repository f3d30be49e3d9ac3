"""Who is faster on a task: measured once, kept beside the choices, and lent to other sizes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Annotated, Literal, NamedTuple

import msgspec
import torch

from ...candidates import estimate, registry
from ...candidates.cudnn.ranking import as_cudnn_ranks
from ...candidates.families import Family
from ...errors import CudnnError, UnsupportedError
from ...runtime.compiler import compile_together
from ...tuning.plan import Plan
from ...tuning.search.bench import kernel_texts
from ...tuning.search.timer import Timing
from ...tuning.store.log import digest
from ...tuning.store.neighbours import Point, layer_of, nearest, point_of
from . import comparison, private
from .comparison import Baseline
from .runner import NO_MEMORY, Runner

Origin = Literal["timed", "stored", "borrowed", "estimated", "failed"]

_NOTHING = Timing(0, 0)


class Verdict(NamedTuple):
    """`remark` is our candidate, or why we cannot run the task."""

    theirs: Timing
    ours: Timing
    origin: Origin
    remark: str

    @property
    def final(self) -> bool:
        return self.origin in ("timed", "stored")

    @property
    def saving(self) -> float:
        return self.theirs.device - self.ours.device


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
        return verdict.origin != "failed" and -verdict.saving <= self.tie * theirs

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
        failures = (each.remark for each in verdicts if each.origin == "failed")
        return next(failures, "the gain is too small")


_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


class _Measured(NamedTuple):
    """A line of the log."""

    point: Point
    work: _Positive
    theirs: tuple[_Positive, _Positive]
    ours: tuple[_Positive, _Positive]
    choice: str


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

    def known(self) -> Verdict | None:
        """The first verdict on this size, else that on the nearest, scaled to this one."""
        lines = self.runner.cache.log.read(self.subject, _Measured)
        for line in nearest(self._point, {line: line.point for line in lines}, 1):
            ratio = self._work / line.work
            theirs, ours = (
                Timing(ratio * device, host) for device, host in (line.theirs, line.ours)
            )
            is_same = (line.point, line.work) == (self._point, self._work)
            return Verdict(theirs, ours, "stored" if is_same else "borrowed", line.choice)
        return None

    def timed(self, seconds: float | None = None) -> Verdict:
        plan = self.runner.tune(seconds)
        theirs, ours = comparison.measure(self.runner, self._baseline)
        if plan.is_stopgap:  # memory is short, so this says little
            return Verdict(theirs, ours, "estimated", _without_knobs(plan))
        line = _Measured(self._point, self._work, theirs, ours, _without_knobs(plan))
        self.runner.cache.log.append(self.subject, line)
        return Verdict(theirs, ours, "timed", line.choice)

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

    def waits(self, first: bool) -> bool:
        """Whether `verdict` would measure. Only the `first` size of a layer waits for that."""
        task = self.runner.task
        if not (first or task.settings.every_size) or task.algo in ("instant", "adaptive"):
            return False
        return not private.is_capturing() and not ((known := self.known()) and known.final)

    def verdict(self, first: bool) -> Verdict:
        try:
            return self.timed() if self.waits(first) else self.known() or self._estimated()
        except (*NO_MEMORY, UnsupportedError, CudnnError) as error:
            return Verdict(_NOTHING, _NOTHING, "failed", str(error).splitlines()[0])


def compile_ahead(cases: Iterable[Case]) -> None:
    """The kernels of all the searches to come, side by side. One search has too few for that."""
    texts, capability = set[str](), 0
    for selector in (each.runner.selector() for each in cases if each.runner.task.searches):
        p, builder = selector.problem, selector.builder
        if not selector.cache.get(selector.key, selector.effort(0)):
            texts |= kernel_texts(Family.of((), p, builder).own, p, builder)
            capability = builder.hardware.capability
    compile_together(texts, capability)


def _without_knobs(plan: Plan) -> str:
    return plan.choice.name.partition(":")[0]
