"""What the tiled and the sliding depthwise kernels share."""

from __future__ import annotations

import contextlib

from ...errors import UnsupportedError
from ...fusion import Blended, Unrounded
from ...problem import ROLES, Problem
from ...program.kernels import INDEX_LIMIT, KernelCall, Source
from ...program.steps import SPREADS_NAN, WORKSPACE, Kernel, Program
from ...program.sums import summed
from .. import estimate
from ..builder import Builder
from ..kind import Solver, Trait

SHARED_BYTES = 48 * 1024
_OF_PEAK = 0.4  # of the float32 rate


def applies(p: Problem) -> bool:
    if p.groups != p.c or p.rank > 2 or p.itemsize > 4:
        return False
    small = max(map(p.elements, ROLES)) < INDEX_LIMIT // 2
    return small and max(p.dilation) == 1 and max(p.stride) <= 2 and max(p.kernel) <= 32


def origin(p: Problem, pad: int, taps: int, stride: int) -> tuple[int, int]:
    """Where along an axis the first tile starts reading, and where writing."""
    if p.written != "x":
        return -pad, 0
    return pad // stride - (taps - 1) // stride, -(pad % stride)  # where the taps' pattern starts


def entry(p: Problem, stem: str, **macros: int) -> tuple[Source, str]:
    """The source and the name of the pass's kernel."""
    file, name = ("filter", "correlate") if p.written == "w" else ("data", "convolve")
    macros["BACKWARD"] = int(p.written == "x")
    return Source.beside(__file__, f"{stem}_{file}.cu", p.dtype, **macros), name


class Tile(Solver):
    """A shape of work for a thread and a block."""

    traits = Trait.DEPTHWISE
    absorbed = Blended, Unrounded

    def kernel(self, p: Problem) -> tuple[KernelCall, int]:
        """The launch, and how many rows of partial sums it writes if it is a filter gradient."""
        raise NotImplementedError

    def fits(self, p: Problem) -> bool:
        with contextlib.suppress(UnsupportedError):
            return bool(self.kernel(p))
        return False

    def estimate(self, p: Problem, builder: Builder) -> float:
        return estimate.at_rate(p, _OF_PEAK, builder)

    def lower(self, p: Problem, builder: Builder) -> Program:
        call, parts = self.kernel(p)
        if p.written != "w":
            return Program((Kernel(call, fusion=p.fusion),))
        first = Kernel(call, out=WORKSPACE)
        # A tile that overhangs dy multiplies inputs by zeros.
        return summed(first, p.dtype_of("w"), p.elements("w"), parts, p.fusion, (SPREADS_NAN,))
