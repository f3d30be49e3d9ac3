"""How often a new size must recur before it is worth setting up.

PyTorch runs it until what we would have saved equals that cost. So a size that never comes back
costs nothing, and one that stays costs twice its set-up at most.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

import torch

from .task import Pace, Task

SET_UP = 0.01  # seconds to choose for a pass, and to load its kernels
_CHECK = 20  # runs
_MOST_CALLS = 1000


def calls_to_repay(paces: Iterable[tuple[Pace, Task]]) -> int:
    """Each pace is of the same pass at another size."""
    cost = saving = 0.0
    for pace, task in paces:
        ratio = prod(task.spec.x_shape) / pace.elements
        cost += SET_UP + _CHECK * ratio * pace.ours
        if torch.backends.cudnn.benchmark:  # then PyTorch's set-up runs its engines many times
            cost -= _CHECK * ratio * pace.theirs
        saving += max(0, ratio * (pace.theirs - pace.ours), pace.saved_by_the_host)
    return _MOST_CALLS if cost >= _MOST_CALLS * saving else max(0, int(cost / saving))


def may_wait(task: Task) -> bool:
    """Only where searches set the pace. Other modes and pins give the same bits on each call."""
    return bool(SET_UP) and task.searches and not task.settings.every_size
