"""Accelerating a model in place, timing it with and without us, and undoing it all."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import nn

from ....errors import ArgumentError, ArgumentTypeError
from ....tuning.algo import DEFAULT, AlgoArgument
from ....tuning.cache import Cache
from .. import private
from . import patches
from .hooks import MODEL_BUDGET, Accelerator, Hook, detach, hook_of

Model = TypeVar("Model", bound=nn.Module)

_ROUNDS, _STEPS = 5, 3


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def accelerate(
    model: Model,
    *,
    algo: AlgoArgument = DEFAULT,
    time_budget: float = 1.0,
    cache: Cache | None = None,
    strict_nan: bool = True,
    allow_transforms: bool = False,
    every_size: bool = False,
    model_budget: float | None = MODEL_BUDGET,
) -> Model:
    """Let the model's convolutions use cudnn_select where it is measurably faster; return it.

    The model is changed in place, and keeps its classes, parameters and ``state_dict`` keys.
    The policy arguments are those of `Conv2d`. Its layers are tuned as its first call returns, for
    `model_budget` seconds in all. Later sizes go as "adaptive". With `every_size` each waits for
    its search, however long they all take.
    """
    require_module(model)
    settings = algo, time_budget, cache, strict_nan, every_size, allow_transforms
    accelerator = Accelerator(*settings, model_budget)
    for module in restore(model).modules():
        if not isinstance(module, patches.SCRIPTED):
            Hook(module, accelerator).attach(root=module is private.uncompiled(model))
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`; return the model."""
    require_module(model)
    for module in model.modules():
        if not isinstance(module, patches.SCRIPTED):
            detach(module)
    return model


class StepTimes(NamedTuple):
    """Seconds for one step, by the wall clock."""

    pytorch: float
    accelerated: float


def _seconds(step: Callable[[], object], count: int, devices: set[int]) -> float:
    for device in devices:
        private.synchronize(device)
    began = time.perf_counter()
    for _ in range(count):
        step()
    for device in devices:
        private.synchronize(device)
    return (time.perf_counter() - began) / count


def trial(model: nn.Module, step: Callable[[], object]) -> StepTimes:
    """Time ``step()`` with and without us, and keep the faster way from now on.

    This runs the step 34 times, side effects included: an optimiser in it changes the weights, and
    a batch norm its statistics. A model that is not accelerated yet is accelerated first.
    """
    require_module(model)
    if not callable(step):
        raise ArgumentTypeError(f"step must be a function without arguments, not {step!r}")
    if private.uncompiled(model) is not model:
        raise ArgumentError(
            'trial is for eager models; compile with backend="cudnn_select" instead'
        )
    if not any(map(hook_of, model.modules())):
        accelerate(model)
    accelerators = {hook.accelerator for hook in map(hook_of, model.modules()) if hook}
    tensors = itertools.chain(model.parameters(), model.buffers())
    devices = {private.current_device(), *(each.get_device() for each in tensors if each.is_cuda)}

    def timed(rests: bool, count: int) -> float:
        for accelerator in accelerators:
            accelerator.forced = rests
        return _seconds(step, count, devices)

    try:
        for each in (False, True):  # each side tunes
            timed(each, 2)
        rounds = [(timed(True, _STEPS), timed(False, _STEPS)) for _ in range(_ROUNDS)]
        times = StepTimes(*map(statistics.median, zip(*rounds, strict=True)))
        for accelerator in accelerators:
            accelerator.rests |= dict.fromkeys(accelerator.tried, times.pytorch < times.accelerated)
    finally:
        for accelerator in accelerators:
            accelerator.forced, accelerator.tried = None, set()
    return times
