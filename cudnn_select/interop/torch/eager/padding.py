"""``F.pad`` with zeros on a large tensor, as causal layers call it before they convolve.

PyTorch fills the whole result, and then copies into it one element a thread.
"""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from ....candidates.rewrites.cells import Cells
from ....errors import UnsupportedError
from ....problem import ALIGNMENT
from ....program.kernels import INDEX_LIMIT
from ....program.steps import Kernel, Program
from ....table import Table
from ....tuning.plan import Plan
from .. import private, runner
from ..calls import is_plain, suggests_channels_last
from ..task import DTYPES, Tensor, dtype_name

NAME = "its padding is written in one pass"

_LEAST_BYTES = 2**25  # below it our call costs the host more than the GPU saves
_FEWEST_ROWS = 16  # a thread of the copy walks down several
_ORDERS = {4: torch.channels_last, 5: torch.channels_last_3d}
_ZEROS = "None", "0", "0.0"  # and not -0.0

_known: Table[tuple[Cells, int], Plan] = Table(1024)


def _cells(x: Tensor, pad: Any, order: torch.memory_format) -> Cells | None:
    """None unless only the space axes grow, in a shape that suits the copy."""
    n, channels, *size = x.shape
    if not isinstance(pad, list | tuple) or len(pad) % 2 or len(pad) > 2 * len(size):
        return None
    if not all(type(each) is int and each >= 0 for each in pad) or not any(pad):
        return None
    sides = [*pad, *[0] * (2 * len(size) - len(pad))]
    before, after = sides[-2::-2], sides[::-2]
    count, ones = tuple(map(sum, zip(before, size, after, strict=True))), (1,) * len(size)
    last = order != torch.contiguous_format
    rows = n * (1 if last else channels) * prod(count[:-1])
    if rows < _FEWEST_ROWS or n * channels * prod(count) >= INDEX_LIMIT:
        return None
    plain = n, 1, channels, tuple(size), last
    folded = ones, ones, tuple(before), count, channels
    return Cells(dtype_name(x.dtype), ALIGNMENT, *plain, *folded, planar=True)


def _plan(cells: Cells, device: int) -> Plan:
    with runner.as_host(device):
        return Plan.of("pad", lambda: Program((Kernel(cells.inward()),)))


def run(input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Tensor | None:
    """It takes the arguments of ``F.pad``. None if the call is PyTorch's to run, or to refuse."""
    x = input
    if mode != "constant" or repr(value) not in _ZEROS or x is None or not is_plain(x):
        return None
    if x.nbytes < _LEAST_BYTES or x.dim() not in _ORDERS or x.dtype not in DTYPES:
        return None
    if (x.requires_grad and torch.is_grad_enabled()) or x.get_device() != private.current_device():
        return None
    order = _ORDERS[x.dim()] if suggests_channels_last(x) else torch.contiguous_format
    is_dense = x.is_contiguous(memory_format=order) and runner.is_addressable(x)
    if not is_dense or (cells := _cells(x, pad, order)) is None:
        return None
    key = cells, x.get_device()
    try:
        plan = _known.get(key) or _known.put(key, _plan(*key))
    except (*runner.NO_MEMORY, UnsupportedError):
        return None
    shape = *x.shape[:2], *cells.count
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)
    plan.launch(private.current_stream(x.get_device()), (x.data_ptr(), 0, y.data_ptr(), 0, 0))
    return y
