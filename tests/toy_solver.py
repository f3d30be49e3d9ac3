"""A solver that the package has never heard of: a thread for each output of a 1-D layer."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cudnn_select.candidates.kind import Solver
from cudnn_select.errors import require
from cudnn_select.problem import ceil_div
from cudnn_select.program.kernels import THREADS, KernelCall, Source
from cudnn_select.program.steps import Kernel, Program

CUDA = """
#include "edges.cuh"
struct Sizes { int count, c, k, taps, length, outputs; };
KERNEL toy(Operands o, Sizes s) {
    const int i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= s.count) return;
    const int at = i % s.outputs, k = i / s.outputs % s.k, n = i / s.outputs / s.k;
    Real sum = 0;
    for (int c = 0; c < s.c; ++c)
        for (int r = FIRST_TAP; r < s.taps; ++r)
            sum += o.in[(n * s.c + c) * s.length + at + r] * o.other[(k * s.c + c) * s.taps + r];
    o.out[i] = with_store_ops(o, sum, k, i);
}
"""


@functools.cache
def _folder():
    Path((folder := tempfile.TemporaryDirectory()).name, "toy.cu").write_text(CUDA)
    return folder


@dataclass(frozen=True)
class Toy(Solver):
    """It is wrong unless it starts from the first tap."""

    first: int

    kind, template = "toy", "toy{first}"

    @classmethod
    def absorbs(cls, op):
        return bool(op.cuda)

    @classmethod
    def propose(cls, p, rewrites, builder):
        return [cls(2), cls(1)] if p.rank == 1 and not rewrites else []

    def estimate(self, p, builder):
        return 1e-7 / self.first

    def lower(self, p, builder):
        require(not p.fusion.load, "it has no load ops")
        source = Source(Path(_folder().name, "toy.cu"), p.dtype, (("FIRST_TAP", self.first - 1),))
        fields = p.elements("y"), p.c, p.k, *p.kernel, *p.size, *p.out_size
        call = KernelCall(source, "toy", (ceil_div(fields[0], THREADS),), fields)
        return Program((Kernel(call, fusion=p.fusion),))
