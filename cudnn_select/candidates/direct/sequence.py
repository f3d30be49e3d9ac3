"""Our depthwise kernel for channels-first sequences, such as a state-space model's causal layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ...errors import require
from ...problem import Problem, ceil_div
from ...program.kernels import THREADS, KernelCall, Source, divisor, widest_vector
from ..builder import Builder
from ..kind import Chain
from . import depthwise

_LEAST_BYTES = 8  # of a vector; with less, the tiled kernel reads as well


def _vector(p: Problem) -> int:
    """The most elements for which every row of both tensors starts on a vector."""
    return widest_vector(p.itemsize, p.alignment, *p.size, *p.out_size)


@dataclass(frozen=True)
class Sequences(depthwise.Tile):
    """A thread takes `rounds` vectors of outputs."""

    rounds: int

    kind, template, example = "sequence", "sequence{rounds}", "sequence2"
    limits: ClassVar = {"rounds": (1, 2, 4)}

    def kernel(self, p: Problem) -> tuple[KernelCall, int]:
        is_plain = p.rank == 1 and p.k == p.c and p.stride == (1,) and not p.channels_last
        require(
            depthwise.applies(p) and is_plain and p.written != "w",
            "it needs a 1-D channels-first problem that the depthwise kernel takes, with a channel "
            "multiplier and a stride of 1, and has no filter gradient",
        )
        vector, backward = _vector(p), p.written == "x"
        require(
            vector * p.itemsize >= _LEAST_BYTES,
            f"the rows of x and y must be multiples of {_LEAST_BYTES} bytes",
        )
        (taps,), ((pad, _),) = p.kernel, p.padding
        (source,), (target,) = (p.out_size, p.size) if backward else (p.size, p.out_size)
        start, skip = divmod(pad - taps + 1 if backward else -pad, vector)
        count = p.elements(p.written) // vector
        fields = count, source // vector, -start, divisor(target // vector), divisor(p.c)
        macros = {"TAPS": taps, "FLIP": int(p.mirrored != backward), "SKIP": skip}
        macros |= {"VECTOR": vector, "ROUNDS": self.rounds}
        code = Source.beside(__file__, "sequence.cu", p.dtype, **macros)
        return KernelCall(code, "convolve", (ceil_div(count, self.rounds * THREADS),), fields), 1

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Sequences]:
        if not rewrites:
            yield from (tile for tile in (cls(2), cls(4)) if tile.fits(p))
