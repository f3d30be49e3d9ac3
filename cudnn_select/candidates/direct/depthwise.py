"""What the tiled and the sliding depthwise kernels share."""

from __future__ import annotations

import contextlib

from ...errors import UnsupportedError
from ...problem import ROLES, Problem
from ...program.epilogue import Epilogue
from ...program.kernels import INDEX_LIMIT, KernelCall, Source
from ...program.steps import SPREADS_NAN, WORKSPACE, Kernel, Program
from ...program.sums import summed
from ..candidate import Builder

SHARED_BYTES = 48 * 1024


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


class Tile:
    """A shape of work for a thread and a block."""

    takes_epilogue = True

    def kernel(self, p: Problem) -> tuple[KernelCall, int]:
        """The launch, and how many rows of partial sums it writes if it is a filter gradient."""
        raise NotImplementedError

    def fits(self, p: Problem) -> bool:
        with contextlib.suppress(UnsupportedError):
            return bool(self.kernel(p))
        return False

    def lower(self, p: Problem, epilogue: Epilogue, builder: Builder) -> Program:
        call, parts = self.kernel(p)
        if p.written != "w":
            return Program((Kernel(call, epilogue=epilogue),))
        first = Kernel(call, out=WORKSPACE)
        # A tile that overhangs dy multiplies inputs by zeros.
        return summed(first, p.dtype_of("w"), p.elements("w"), parts, epilogue, (SPREADS_NAN,))
