"""The steps that end a program whose problem has `Statistics`."""

from __future__ import annotations

from dataclasses import replace

from ..errors import require
from ..fusion import OutputPitch, Statistics
from ..problem import Problem, ceil_div
from .around import Lower
from .kernels import KernelCall, Source, is_small
from .norm import Norm
from .steps import OUT, WORKSPACE, Kernel, Program, Ref

#: Of one channel of one part: its mean, its sum of squared deviations, its count, and a gap.
PART_BYTES = 16


def samples_of(p: Problem) -> int:
    return (p.fusion.get(Statistics) or Statistics()).samples(p.n)


def with_totals(program: Program, p: Problem, parts: int) -> Program:
    """After a program that leaves so many parts of each sample at the start of its workspace."""
    samples, channels = samples_of(p), p.shape(p.written)[1]
    blocks = samples * ceil_div(channels, 2)
    threads = 1024 if parts > 1024 else 256 if parts > 64 else 64
    source = Source.beside(__file__, "statistics.cu", "float32", THREADS=threads)
    call = KernelCall(source, "statistics", (blocks,), (samples, parts, channels), 0, threads)
    last = Kernel(call, a=WORKSPACE, out=Ref("statistics"))
    room = max(program.workspace, samples * parts * channels * PART_BYTES)
    return replace(program, steps=(*program.steps, last), workspace=room)


def with_statistics_after(lower: Lower, p: Problem) -> Program:
    """The rest, and then one more read of its result."""
    is_plain = p.channels_last and p.number.sums == "float32" and OutputPitch not in p.fusion
    require(
        is_plain and is_small(p) and p.alignment >= 16 and p.written != "w",
        "statistics need a dense, aligned activation with channels last, and float32 sums",
    )
    samples, channels = samples_of(p), p.shape(p.written)[1]
    pixels = p.elements(p.written) // samples // channels
    call = Norm(samples, channels, pixels, 1, 0.0, p.dtype, p.dtype, False).counted_parts()
    first = lower(p.replace(fusion=p.fusion.without(Statistics)))
    steps = *first.steps, Kernel(call, a=OUT, b=OUT, out=WORKSPACE)
    return with_totals(replace(first, steps=steps, fixed=None), p, call.grid[0] // samples)
