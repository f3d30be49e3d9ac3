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


_FOREVER = 10**6
# These are the engines that PyTorch bars.
_BARS = (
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
        for bar in _BARS
    )
