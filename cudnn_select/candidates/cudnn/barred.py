"""Engines that have given wrong results, each barred only where it has."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...errors import WrongResultError
from ...lowlevel import EngineConfig, KnobType
from ...problem import Pass, Problem
from ...program.steps import Flaw

_FOREVER = 10**6
_WRONG = Flaw("this engine is known to give wrong results")
_SUSPECT = Flaw("this engine is known to give wrong results on such padding")
_IN_16_BITS = Flaw("this engine is known to keep partial sums in 16 bits", wrong=False)
_LOSES_NAN = Flaw("this engine's ReLU is known to turn a NaN into 0")
_COARSE = Flaw("this engine is known to be imprecise on 5x5 kernels", wrong=False)


class _Bar(NamedTuple):
    pass_: Pass
    engines: tuple[int, ...]
    where: Callable[[Problem], bool] = lambda _: True
    flaw: Flaw = _WRONG
    versions: range = range(_FOREVER)
    capability: int | None = None


def _mirrored_into_gaps(p: Problem) -> bool:
    axes = zip(p.padding, p.stride, p.span, strict=True)
    return p.mirrored and any(pad[0] > span and step > span + 1 for pad, step, span in axes)


def _coarse_winograd(p: Problem) -> bool:
    return p.written == "w" and not p.number.narrow and max(p.kernel) >= 5


_BARS = (
    # Seen on 9.19. The rules for padding cover some problems that come out right.
    _Bar("backward_filter", (1, 20), lambda p: not p.evenly_padded),
    _Bar("backward_data", (73, 76), lambda p: max(map(max, p.padding)) > 16, _SUSPECT),
    _Bar("backward_data", (59, 60, 64, 65), _mirrored_into_gaps, _SUSPECT),
    _Bar("backward_filter", (17,), _coarse_winograd, _COARSE),
    _Bar("backward_filter", (61,), lambda p: p.number.narrow, _IN_16_BITS),
    # PyTorch bars these.
    _Bar("backward_data", (23,), lambda p: p.rank == 3),
    _Bar("forward", (23,), lambda p: p.rank == 3, versions=range(90800, 91500)),
    _Bar("forward", (5,), versions=range(92301, 92400)),
    _Bar("forward", (58,), versions=range(92300, _FOREVER), capability=120),
    _Bar("backward_data", (63,), versions=range(92300, _FOREVER), capability=120),
    _Bar("backward_filter", (63,), versions=range(92300, _FOREVER), capability=120),
)


def suspicion(p: Problem, engine: int, version: int, capability: int) -> Flaw | None:
    """A flaw that keeps the engine from being chosen. Raises if it may not even be pinned."""
    for bar in _BARS:
        listed = bar.pass_ == p.pass_ and engine in bar.engines and version in bar.versions
        if listed and bar.capability in (None, capability) and bar.where(p):
            if bar.flaw is _WRONG:
                raise WrongResultError(bar.flaw.reason)
            return bar.flaw
    return None


def is_winograd(p: Problem, engine: int) -> bool:
    """Of those whose notes do not say so."""
    return (p.pass_, engine) == ("backward_filter", 17)


def of_fused(p: Problem, engine: int) -> Flaw | None:
    """For a caller who wants to see every NaN."""
    return _LOSES_NAN if p.fusion.activation.name == "relu" and engine in (0, 11, 12) else None


def of_split_sums(p: Problem, config: EngineConfig) -> Flaw | None:
    """For a compiled engine, which rounds each part of a sum to the tensors' dtype."""
    parts = dict(config.knobs).get(KnobType.SPLIT_K_SLC, 1)
    return _IN_16_BITS if p.number.narrow and parts > 1 else None


def of_algorithm(p: Problem, algorithm: str) -> Flaw | None:
    return _COARSE if algorithm == "WINOGRAD_NONFUSED" and _coarse_winograd(p) else None


def is_ordinary(p: Problem) -> bool:
    """Whether this is the geometry of everyday networks, which every engine has been run on."""
    return p.evenly_padded and all(
        pad < span for (pad, _), span in zip(p.padding, p.span, strict=True)
    )
