"""The FFT candidate: its kernels around two transforms, and the sizes that are worth trying."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

from ...dtypes import DTYPES
from ...errors import InstallationError, UnsupportedError, require, warn_once
from ...fusion import Blended, Border, ConvertInput, ConvertWeights, Fusion, Unrounded
from ...lowlevel.cufft import Transform
from ...problem import (
    OPERANDS,
    ROLES,
    Problem,
    Role,
    Shape,
    ceil_div,
    dense_strides,
    round_up,
)
from ...program.kernels import INDEX_LIMIT, THREADS, KernelCall, Source, divisor
from ...program.steps import (
    OUT,
    SPREADS_NAN,
    WORKSPACE,
    A,
    B,
    Fft,
    Fixed,
    Kernel,
    Program,
    Ref,
    Step,
)
from ...runtime import once
from ...runtime.hardware import Hardware
from ...runtime.memory import WORKSPACE_ALIGNMENT
from ...table import Table
from .. import estimate
from ..builder import Builder
from ..kind import Chain, Solver, Trait
from .tiling import WHOLE, Tiling, is_fast, lengths_for

_EACH = 4
_MARGIN = 16  # over its estimate
_NOTES = "FFT", SPREADS_NAN
_FEWEST_TAPS, _PROPOSED = 25, 6
_NO_AXIS = [divisor(1)] * 3, 1, 1, 0, 1, 1, 0


class _Recent(threading.local):
    """A search lowers each candidate several times, and a plan takes milliseconds."""

    def __init__(self) -> None:
        self.transforms: Table[object, Transform] = Table(32)


_recent = _Recent()


def _transform(builder: Builder, shape: Shape, planes: int, dtype: str, inverse: bool) -> Transform:
    key = id(builder.target), shape, planes, dtype, inverse
    if (found := _recent.transforms.get(key)) is None:
        # Planning uses the default stream, and at sizes with large prime factors it also waits.
        spoils = builder.capture == "blocking" or (builder.capture and not all(map(is_fast, shape)))
        require(not spoils, "planning an FFT would spoil the capture; make one call before it")
        try:
            with once.setting_up():
                found = _recent.transforms.put(key, Transform(shape, planes, dtype, inverse))
        except InstallationError as error:
            warn_once("cufft", f"large kernels will be slow: {error}")
            raise UnsupportedError("cuFFT is not installed") from error
    return found


class _Lowering:
    def __init__(self, tiling: Tiling, builder: Builder) -> None:
        self.tiling, self.p, self.builder = tiling, tiling.p, builder
        self.loads = Fusion(load=self.p.fusion.load)
        number, self.volume = DTYPES[self.p.number.sums], prod(tiling.shape)
        self.plane, self.spectrum = (
            self.volume * number.itemsize,
            tiling.frequencies * 2 * number.itemsize // number.parts,
        )
        planes = sum(tiling.planes.values()) * self.volume
        largest = 2 * max(planes, *map(self.p.elements, ROLES))
        require(largest < INDEX_LIMIT, "it stops at 2**30 elements; split the batch first")

    def _source(self, dtype: str, kernel_side: bool = False, share: int = 1) -> Source:
        macros = {"COMPLEX": int(self.p.number.complex), "RANK": self.p.rank, "SHARE": share}
        macros["KERNEL_SIDE"] = int(kernel_side)
        return Source.beside(__file__, "fft.cu", DTYPES[dtype].real, **macros)

    def cut(self, role: Role, source: Ref, target: Ref) -> Kernel:
        """The second input is counted backwards, which turns the product into a correlation."""
        p, second = self.p, role == OPERANDS[self.p.pass_][1]
        shape, axes = p.shape(role), []
        steps = dense_strides(shape, p.channels_last)
        for d, axis in enumerate(self.tiling.axes):
            tiles, spread, sign = axis.tiles, 1 if role == "x" else p.stride[d], 1
            offset, extent = -axis.lead, axis.length
            if role == "w":
                tiles, spread, offset, extent = 1, p.dilation[d], 0, p.span[d]
                if p.mirrored != (p.written == "x"):
                    sign, offset = -1, extent - 1
            elif second:
                offset, extent = 0, axis.advance
            counts = [divisor(each) for each in (axis.length, tiles, spread)]
            axes.append((counts, axis.advance, sign, offset, extent, shape[2 + d], steps[2 + d]))
        last = self.tiling.axes[-1].length
        quarter = ceil_div(last, _EACH)
        threads = self.tiling.planes[role] * self.volume // last * quarter
        conjugate = p.written != "y" and role != "y"
        conjugate ^= p.conjugated and "w" in (role, p.written)
        rest = threads, *steps[:2], second, conjugate
        fields = [_NO_AXIS] * (3 - p.rank) + axes, divisor(quarter), divisor(shape[1]), rest
        call = KernelCall(
            self._source(p.dtype, second), "cut", (ceil_div(threads, THREADS),), fields
        )
        return Kernel(call, a=source, out=target, fusion=self.loads)

    def multiply(self, a: Ref, b: Ref, out: Ref) -> Kernel:
        p, samples, f = self.p, self.tiling.samples, self.tiling.frequencies
        c, k = p.c // p.groups, p.k // p.groups
        counts, steps = {
            "y": ((samples, k, c), ((p.c, c, 1), (c, k * c, 1), (p.k, k, 1))),
            "x": ((samples, c, k), ((p.k, k, 1), (1, k * c, c), (p.c, c, 1))),
            "w": ((c, k, samples), ((1, c, p.c), (1, k, p.k), (1, k * c, c))),
        }[p.written]
        share = 4 if counts[1] > 2 else 1
        blocks = ceil_div(counts[1], share)
        threads = f * blocks * p.groups * counts[0]
        scaled = [[f * step for step in each] for each in steps]
        fields = (
            [divisor(each) for each in (f, blocks, p.groups)],
            threads,
            counts[1:],
            scaled,
            self.volume,
        )
        call = KernelCall(
            self._source(p.dtype, share=share), "multiply", (ceil_div(threads, THREADS),), fields
        )
        return Kernel(call, a=a, b=b, out=out, fusion=self.loads)

    def paste(self, source: Ref) -> Kernel:
        p, shape, axes = self.p, self.p.shape(self.p.written), []
        lengths = tuple(axis.length for axis in self.tiling.axes)
        tiles = tuple(1 if p.written == "w" else axis.tiles for axis in self.tiling.axes)
        steps = dense_strides((1, *tiles, shape[1], *lengths), False)
        for d, axis in enumerate(self.tiling.axes):
            advance, step, offset = axis.advance, p.stride[d] if p.written == "y" else 1, 0
            if p.written == "w":
                advance, step = axis.length, -p.dilation[d] if p.mirrored else p.dilation[d]
                offset = p.mirrored * (p.span[d] - 1)
            places = step, offset, steps[1 + d], steps[2 + p.rank + d]
            axes.append((divisor(shape[2 + d]), divisor(advance), *places))
        unused = [(divisor(1), divisor(1), 0, 0, 0, 0)] * (3 - p.rank)
        rest = prod(shape), steps[0], self.volume, p.channels_last
        grid, fields = (
            (ceil_div(prod(shape), _EACH * THREADS),),
            (unused + axes, divisor(shape[1]), rest),
        )
        call = KernelCall(self._source(p.dtype_of(p.written)), "paste", grid, fields)
        return Kernel(call, a=source, fusion=p.fusion)

    def _fft(self, planes: int, inverse: bool, source: Ref, target: Ref, room: Ref) -> Fft:
        transform = _transform(self.builder, self.tiling.shape, planes, self.p.number.sums, inverse)
        return Fft(transform, a=source, out=target, workspace=room)

    def program(self, fixed: bool = False) -> Program:
        """If `fixed`, B is the kernel's spectrum. Else both inputs share one transform."""
        roles = OPERANDS[self.p.pass_]
        first, second, results = (self.tiling.planes[role] for role in roles)
        inputs = first if fixed else first + second
        spectra = WORKSPACE.plus(_aligned(max(inputs, results) * self.plane))
        products = spectra.plus(_aligned(inputs * self.spectrum))
        room = products.plus(_aligned(results * self.spectrum))
        steps: list[Step] = [self.cut(roles[0], A, WORKSPACE)]
        if not fixed:
            steps.append(self.cut(roles[1], B, WORKSPACE.plus(first * self.plane)))
        steps += [
            there := self._fft(inputs, False, WORKSPACE, spectra, room),
            self.multiply(spectra, B if fixed else spectra.plus(first * self.spectrum), products),
            back := self._fft(results, True, products, WORKSPACE, room),
            self.paste(WORKSPACE),
        ]
        size = max(each.transform.workspace_size for each in (there, back))
        return Program(tuple(steps), room.offset + size, _NOTES)

    def fixed(self) -> Fixed:
        planes = self.tiling.planes["w"]
        room = WORKSPACE.plus(_aligned(planes * self.plane))
        there = self._fft(planes, False, WORKSPACE, OUT, room)
        steps = self.cut("w", B, WORKSPACE), there
        once_only = Program(steps, room.offset + there.transform.workspace_size)
        return Fixed(once_only, planes * self.spectrum, self.program(fixed=True))


def _aligned(size: int) -> int:
    return round_up(size, WORKSPACE_ALIGNMENT)


@dataclass(frozen=True)
class Fourier(Solver):
    """The transform's size on each axis: 0 for the whole of it, and less for tiles."""

    lengths: Shape

    kind, template, example = "fft", "fft{lengths}", "fft256x256"
    limits: ClassVar = {"lengths": range(10**9)}
    traits = Trait.COMPLEX
    absorbed = Blended, Unrounded, Border, ConvertInput, ConvertWeights

    def lower(self, p: Problem, builder: Builder) -> Program:
        builder.policy.require_transforms()
        lowering = _Lowering(Tiling.of(p, self.lengths), builder)
        return replace(lowering.program(), fixed=None if p.written == "w" else lowering.fixed)

    def estimate(self, p: Problem, builder: Builder) -> float:
        builder.policy.require_transforms()
        return Tiling.of(p, self.lengths).seconds(builder.hardware)

    def bound(self, p: Problem, notes: Collection[str], builder: Builder) -> float:
        """Its time goes with its memory, not with the taps."""
        return _MARGIN * self.estimate(p, builder)

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Fourier]:
        ranked = [] if rewrites else _ranked(p, builder.hardware)
        if not ranked or ranked[0][0] > 2 * estimate.directly(p, builder):
            return
        whole = [each for each in ranked if max(each[1]) <= 1 and WHOLE in each[1]]
        for time, lengths in dict.fromkeys(ranked[:_PROPOSED] + whole):
            if time < 1.6 * ranked[0][0]:
                yield Fourier(lengths)


@functools.lru_cache(maxsize=64)
def _ranked(p: Problem, hardware: Hardware) -> list[tuple[float, Shape]]:
    found = []
    for lengths in lengths_for(p) if prod(p.kernel) >= _FEWEST_TAPS else ():
        with contextlib.suppress(UnsupportedError):
            found.append((Tiling.of(p, lengths).seconds(hardware), lengths))
    return sorted(found)
