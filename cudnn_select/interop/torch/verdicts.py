"""Who is faster on a task: measured once, kept beside the choices, and lent to other sizes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import torch

from ...candidates import registry
from ...errors import CudnnError, UnsupportedError
from ...problem import Shape
from ...tuning.search.timer import Timing
from ...tuning.store.ledgers import digest
from ...tuning.store.neighbours import layer_of
from . import contest, private
from .contest import Rival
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


class Case:
    """A task against a rival."""

    def __init__(self, runner: Runner, rival: Rival) -> None:
        self.runner, self._rival, task = runner, rival, runner.task
        algo = task.algo if task.algo not in ("instant", "adaptive") else "timed"
        self.subject = digest(
            layer_of(runner.audition().key),
            (task.pass_, task.spec.transposed, tuple(rival), algo, task.settings.time_budget),
            (torch.__version__, torch.backends.cudnn.benchmark, sorted(registry.kinds())),
        )
        spec = task.spec
        self._size = spec.x_shape[:1] + spec.x_shape[2:]
        self._padding = spec.padding + spec.output_padding

    def _records(self) -> Iterator[tuple[Shape, Shape, Verdict]]:
        for record in self.runner.cache.ledgers.read(self.subject):
            with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
                size, padding = (tuple(map(int, record[name])) for name in ("size", "padding"))
                times = [Timing(*map(float, record[name])) for name in ("theirs", "ours")]
                sound = all(0 < seconds < math.inf for each in times for seconds in each)
                if sound and len(size) == len(self._size) and 0 < min(size) <= max(size) < 2**63:
                    yield size, padding, Verdict(*times, "stored", str(record["choice"]))  # type: ignore[call-arg, arg-type]

    def known(self) -> Verdict | None:
        """The first verdict on this size, else that on the nearest, scaled to this one."""

        def distance(record: tuple[Shape, Shape, Verdict]) -> tuple[float, bool]:
            logs = ([math.log(each) for each in size] for size in (record[0], self._size))
            return math.dist(*logs), record[1] != self._padding

        if (nearest := min(self._records(), key=distance, default=None)) is None:
            return None
        size, padding, verdict = nearest
        if (size, padding) == (self._size, self._padding):
            return verdict
        ratio = math.prod(self._size) / math.prod(size)
        theirs, ours = (each._replace(device=ratio * each.device) for each in verdict[:2])
        return Verdict(theirs, ours, "borrowed", verdict.remark)

    def timed(self, seconds: float | None = None) -> Verdict:
        prepared = self.runner.tune(seconds)
        theirs, ours = contest.measure(self.runner, self._rival)
        name = prepared.choice.name.partition(":")[0]
        if not prepared.settled:  # memory is short, so this says little
            return Verdict(theirs, ours, "estimated", name)
        record = {"size": self._size, "padding": self._padding, "theirs": theirs, "ours": ours}
        self.runner.cache.ledgers.append(self.subject, record | {"choice": name})
        return Verdict(theirs, ours, "timed", name)

    def _estimated(self) -> Verdict:
        """Ours wins if it is more than one of cuDNN's engines, or spares a pass over memory."""
        task, name = self.runner.task, self.runner.prepared().choice.name.partition(":")[0]
        spares = task.has_epilogue and "fused" in name
        spares |= task.spec.channels_last and not self._rival.channels_last
        gain = 1.5 if spares or not name.startswith(("engine", "gemm", "classic")) else 1
        seconds = self.runner.estimate
        return Verdict(Timing(gain * seconds, 0), Timing(seconds, 0), "estimated", name)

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
