"""Takes TF32 only where PyTorch does.

Its flag is on by default, yet it runs many thin and depthwise layers in full float32. Programs such
as SSIM depend on that, so we look at a result of its own.
"""

from __future__ import annotations

import contextlib
from math import prod

import torch

from ...errors import ArgumentError, ArgumentTypeError
from ...problem import Shape, dense_strides
from ...table import Table
from ...tuning.store.log import digest
from ...tuning.store.neighbours import layer_of
from . import private, runner
from .runner import NO_MEMORY, Runner, runner_for
from .task import Task, Tensor

_FEW_CHANNELS = 32  # in a group, on either side
_LOST_BIT = 2.0**-12  # TF32 has no room for it beside 1

_settled: Table[Task, Task] = Table(4096)


def has_many_channels(w_shape: Shape, groups: int) -> bool:
    return min(w_shape[0] // groups, w_shape[1]) >= _FEW_CHANNELS


def _filled(shape: Shape, value: float, channels_last: bool, device: int) -> Tensor:
    place = torch.device(private.DEVICE, max(0, device))
    values = torch.full((prod(shape),), value, dtype=torch.float32, device=place)
    return values.as_strided(shape, dense_strides(shape, channels_last))


def shows_tf32(theirs: Runner) -> bool:
    """Whether PyTorch loses a low bit of its input, when a single weight of 1 copies that."""
    device, (a_shape, b_shape, _) = theirs.task.device, theirs.shapes
    channels_last = theirs.task.spec.channels_last
    with runner.as_host(device), torch.no_grad(), torch.autocast(private.DEVICE, enabled=False):
        a = _filled(a_shape, 1 + _LOST_BIT, channels_last, device)
        b = _filled(b_shape, 0, channels_last, device)
        b[0, 0, *(size // 2 for size in b_shape[2:])] = 1
        copied = float(theirs.theirs(a, b, None)().max())
    return _LOST_BIT / 4 < abs(copied - 1 - _LOST_BIT) < 0.01  # 0 if it met only padding


class _Evidence:
    """What PyTorch has been seen to do on one pass of one layer, by size."""

    def __init__(self, task: Task) -> None:
        self._runner, spec = runner_for(task), task.spec
        self._subject = digest(
            "tf32",
            layer_of(self._runner.selector().key),
            (task.pass_, spec.transposed, task.deterministic),
            (torch.__version__, torch.backends.cudnn.benchmark),
        )
        self._size = repr((spec.x_shape, spec.padding, spec.output_padding))
        self._seen = dict(self._runner.cache.log.read(self._subject, tuple[str, bool]))
        self.has_many_channels = has_many_channels(spec.w_shape, spec.groups)

    @property
    def answer(self) -> bool | None:
        """Another size says enough if it was in float32, or if the layer suits tensor cores."""
        if self._size in self._seen:
            return self._seen[self._size]
        if self._runner.task.deterministic:  # the bits must not depend on earlier calls
            return None
        if not all(self._seen.values()):
            return False
        return True if self._seen and self.has_many_channels else None

    def measure(self) -> None:
        with contextlib.suppress(*NO_MEMORY):
            self._seen[self._size] = found = shows_tf32(self._runner)
            self._runner.cache.log.append(self._subject, (self._size, found))


def _may_measure(task: Task) -> bool:
    return task.algo != "instant" and not (private.is_capturing() or private.is_pytorchs_to_run())


def would_measure(task: Task) -> bool:
    return task.tf32 and _may_measure(task) and _Evidence(task).answer is None


def at_any_size(task: Task) -> Task:
    """The task for a graph that runs at any size, where one size's evidence says little."""
    if task.tf32 and not _Evidence(task).has_many_channels:
        return task._replace(tf32=False)
    return like_pytorch(task)


def like_pytorch(task: Task) -> Task:
    """The task, without TF32 unless PyTorch takes it."""
    if not task.tf32:
        return task
    if found := _settled.get(task):
        return found
    try:
        evidence = _Evidence(task)
    except (ArgumentError, ArgumentTypeError):  # whoever runs it says so
        return task
    if evidence.answer is None and _may_measure(task):
        evidence.measure()
    answer = evidence.answer
    found = task._replace(tf32=evidence.has_many_channels if answer is None else answer)
    return found if answer is None and task.algo != "instant" else _settled.put(task, found)
