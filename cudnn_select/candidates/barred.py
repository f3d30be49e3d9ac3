"""Engines that have given wrong results, each barred only where it has."""

from __future__ import annotations

from typing import NamedTuple

from ..problem import Pass, Problem


class _Bar(NamedTuple):
    pass_: Pass
    engine: int
    versions: range
    rank: int | None = None
    capability: int | None = None
    uneven: bool = False  # only where the padding differs between two sides


_FOREVER = 10**6
_BARS = (
    # These accept uneven padding on 9.19, and get it wrong.
    _Bar("backward_filter", 1, range(_FOREVER), uneven=True),
    _Bar("backward_filter", 20, range(_FOREVER), uneven=True),
    # PyTorch bars these.
    _Bar("backward_data", 23, range(_FOREVER), rank=3),
    _Bar("forward", 23, range(90800, 91500), rank=3),
    _Bar("forward", 5, range(92301, 92400)),
    _Bar("forward", 58, range(92300, _FOREVER), capability=120),
    _Bar("backward_data", 63, range(92300, _FOREVER), capability=120),
    _Bar("backward_filter", 63, range(92300, _FOREVER), capability=120),
)


def is_barred(problem: Problem, engine: int, version: int, capability: int) -> bool:
    return any(
        (bar.pass_, bar.engine) == (problem.pass_, engine)
        and version in bar.versions
        and bar.rank in (None, problem.rank)
        and bar.capability in (None, capability)
        and not (bar.uneven and problem.evenly_padded)
        for bar in _BARS
    )
