"""A problem as the thin kernels see it; thin.cuh explains the terms."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, TypeVar

from ....errors import UnsupportedError, require
from ....fusion import Accumulate, Blended, Residual, Unrounded
from ....problem import Problem, Shape, in_3d
from ....program.kernels import INDEX_LIMIT, KernelCall, Source, divisor, is_small
from ....program.steps import Kernel, Program
from ... import estimate
from ...builder import Builder
from ...kind import Chain, Solver, Trait
from ...rewrites.split import Split

MOST_THIN = 16  # channels
MOST_REGISTERS = 248
NOTES = ("TENSOR_CORE",)


@dataclass(frozen=True)
class Sides:
    """With a stride of 1, y may be the thin side: it is then joined to x by the mirrored kernel."""

    p: Problem
    thin_role: Literal["x", "y"]

    def refusal(self, builder: Builder) -> str | None:
        p = self.p
        rules = {
            f"it needs one group, and at most {MOST_THIN} channels in {self.thin_role}": (
                p.groups == 1 and self.thin <= MOST_THIN
            ),
            "it needs a stride of 1": not self.swapped or max(p.stride) == 1,
            "it needs 16 bits, or allow_tf32": p.number.narrow or builder.policy.uses_tf32(p.dtype),
            "it needs compute capability 8.0": builder.hardware.capability >= 80,
            "it needs smaller tensors": is_small(p)
            and max(map(abs, self.pad)) * self.thin < INDEX_LIMIT // 4,
        }
        return next((reason for reason, holds in rules.items() if not holds), None)

    def worth_trying(self, rewrites: Chain, builder: Builder) -> bool:
        """The point of these kernels is to need no copy."""
        return all(isinstance(each, Split) for each in rewrites) and not self.refusal(builder)

    @property
    def swapped(self) -> bool:
        return self.thin_role == "y"

    @property
    def thin(self) -> int:
        return self.p.k if self.swapped else self.p.c

    @property
    def broad(self) -> int:
        return self.p.c if self.swapped else self.p.k

    @cached_property
    def thin_size(self) -> Shape:
        return in_3d(self.p.out_size if self.swapped else self.p.size)

    @cached_property
    def broad_size(self) -> Shape:
        return in_3d(self.p.size if self.swapped else self.p.out_size)

    @cached_property
    def pad(self) -> Shape:
        axes = zip(self.p.padding, self.p.span, strict=True)
        return in_3d(tuple(span - 1 - lo if self.swapped else lo for (lo, _), span in axes), 0)

    @property
    def per_word(self) -> int:
        return 4 // self.p.itemsize

    @property
    def last(self) -> bool:
        return self.p.channels_last

    def call(
        self,
        name: str,
        macros: dict[str, int],
        counts: Shape,
        grid: Shape,
        shared: int,
        builder: Builder,
        rows: int = 0,
    ) -> KernelCall:
        """A launch over `counts` tiles of each sample."""
        p, hardware = self.p, builder.hardware
        require(shared <= hardware.shared_bytes, "it needs more shared memory than the GPU has")
        require(max(grid[1:], default=1) < 2**16, "it has too many channels")
        k, c, *_, tap = p.strides("w")
        stated = {"THIN": self.thin, "BROAD": self.broad, "LAST": int(self.last), "W_TAP": tap}
        stated["W_THIN"], stated["W_BROAD"] = (k, c) if self.swapped else (c, k)
        stated["MIRRORED"] = int(p.mirrored != self.swapped)
        stated["READS_OUT"] = int(
            p.written != "w" and (Accumulate in p.fusion or Residual in p.fusion)
        )
        for what, values in (("TAPS", p.kernel), ("STRIDE", p.stride), ("DILATION", p.dilation)):
            stated |= by_axis(what, in_3d(values))
        aligned = self.broad_size[2] % 4 == 0 and p.alignment >= 4 * p.itemsize
        streams = p.nbytes("x" if self.swapped else "y") > hardware.l2_bytes
        tiles = [divisor(each) for each in counts], p.n * prod(counts)
        fields = self.thin_size, self.broad_size, self.pad, tiles, rows, int(aligned), int(streams)
        source = Source.beside(__file__, f"{name}.cu", p.dtype, **stated | macros)
        return KernelCall(source, name, grid, fields, shared, macros["THREADS"])


def by_axis(what: str, values: Shape) -> dict[str, int]:
    return {f"{what}_{axis}": value for axis, value in zip("DHW", values, strict=True)}


def resident(warps: int, registers: int, shared: int, builder: Builder) -> int:
    """Blocks that a processor can hold, given about how many registers a thread's arrays take."""
    by_registers = 2**16 // (32 * warps * min(256, registers + 40))
    return max(1, min(by_registers, builder.hardware.shared_bytes // (shared + 1024), 32 // warps))


def require_room(registers: int, warps: int, blocks: int) -> None:
    require(
        warps in (1, 2, 4, 8) and warps * blocks <= 48, "it has too many or an odd count of warps"
    )
    most = min(MOST_REGISTERS, 2**16 // (32 * warps * blocks))
    require(registers + 16 <= most, "its sums do not fit in registers")


class Thin(Solver):
    """A shape of work for one of the kernels."""

    traits = Trait.CLOSE
    absorbed = Blended, Unrounded

    def kernel(self, p: Problem, builder: Builder) -> KernelCall:
        raise NotImplementedError

    def lower(self, p: Problem, builder: Builder) -> Program:
        return Program((Kernel(self.kernel(p, builder), fusion=p.fusion),), notes=NOTES)

    def estimate(self, p: Problem, builder: Builder) -> float:
        """They are near the memory's limit unless the kernel is large, which suits a fold."""
        thin, broad = sorted((p.c, p.k))
        most = 48 if p.written == "x" and max(p.stride) > 1 else 160
        suits = thin <= 4 and broad >= 16 and thin * prod(p.kernel) <= most
        return estimate.of_a_pass(p.traffic, builder) if suits else math.inf


T = TypeVar("T", bound=Thin)


def fitting(shapes: Iterable[T], p: Problem, builder: Builder) -> Iterator[T]:
    for shape in dict.fromkeys(shapes):
        with contextlib.suppress(UnsupportedError):
            shape.kernel(p, builder)
            yield shape
