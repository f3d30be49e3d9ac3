"""One axis of an ndimage filter whose result is an integer; line.cu says why it is apart."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ...errors import require
from ...fusion import Border, ConvertInput, ConvertWeights, Whole
from ...problem import Problem, ceil_div
from ...program.kernels import THREADS, KernelCall, Source, divisor
from ...program.steps import Kernel, Program
from .. import estimate
from ..builder import Builder
from ..kind import Chain, Solver

_OF_PEAK = 0.1


@dataclass(frozen=True)
class Line(Solver):
    kind, template = "stencil", "line"
    absorbed = Border, ConvertInput, ConvertWeights, Whole

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Line]:
        if (whole := p.fusion.get(Whole)) and whole.paired and not rewrites:
            yield cls()

    def estimate(self, p: Problem, builder: Builder) -> float:
        return estimate.at_rate(p, _OF_PEAK, builder)

    def lower(self, p: Problem, builder: Builder) -> Program:
        whole, count = p.fusion.get(Whole), p.elements("y")
        require(whole and whole.paired, "it is for an integer result of a filter along one axis")
        axis = p.kernel[0], p.padding[0][0], p.mirrored
        fields = count, axis, divisor(prod(p.size[1:])), divisor(p.size[0])
        source = Source.beside(__file__, "line.cu", p.dtype)
        call = KernelCall(source, "line", (ceil_div(count, THREADS),), fields)
        return Program((Kernel(call, fusion=p.fusion),))
