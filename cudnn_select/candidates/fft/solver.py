"""The FFT candidate: its kernels around two transforms, and the sizes that are worth trying."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from ...bounded import Bounded
from ...dtypes import DTYPES
from ...errors import ArgumentError, InstallationError, UnsupportedError, require, warn_once
from ...lowlevel.cufft import Transform
from ...problem import (
    OPERANDS,
    ROLES,
    Problem,
    Role,
    Shape,
    ceil_div,
    crossed,
    dense_strides,
    round_up,
)
from ...program.edges import Edges
from ...program.epilogue import Epilogue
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
from .. import estimate
from ..candidate import Builder, Chain
from .tiling import WHOLE, Tiling, is_fast, lengths_for

_EACH = 4
_NOTES = "FFT", SPREADS_NAN
_FEWEST_TAPS, _PROPOSED = 25, 6
_NO_AXIS = [divisor(1)] * 3, 1, 1, 0, 1, 1, 0


class _Recent(threading.local):
    """A search lowers each candidate several times, and a plan takes milliseconds."""

    def __init__(self) -> None:
        self.transforms: Bounded[object, Transform] = Bounded(32)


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
    def __init__(self, tiling: Tiling, builder: Builder, edges: Edges | None) -> None:
        self.tiling, self.p, self.builder, self.edges = tiling, tiling.p, builder, edges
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
        macros |= {"KERNEL_SIDE": int(kernel_side), **(self.edges or Edges((), ())).macros}
        return Source.beside(__file__, "fft.cu", DTYPES[dtype].real, **macros)

    def cut(self, role: Role, source: Ref, target: Ref) -> Kernel:
        """The second input is counted backwards, which turns the product into a correlation."""
        p, second = self.p, role == OPERANDS[self.p.pass_][1]
        edges, shape, axes = None if second else self.edges, p.shape(role), []
        shape = (*shape[:2], *edges.size) if edges else shape
        steps = dense_strides(shape, p.channels_last)
        for d, axis in enumerate(self.tiling.axes):
            tiles, spread, sign = axis.tiles, 1 if role == "x" else p.stride[d], 1
            offset, extent = -(edges.lead[d] if edges else axis.lead), axis.length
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
        return Kernel(
            call, a=source, out=target, epilogue=edges.carried(Epilogue()) if edges else Epilogue()
        )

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
        fields = [divisor(each) for each in (f, blocks, p.groups)], threads, counts[1:], scaled
        call = KernelCall(
            self._source(p.dtype, share=share), "multiply", (ceil_div(threads, THREADS),), fields
        )
        return Kernel(call, a=a, b=b, out=out, epilogue=Epilogue(1 / self.volume))

    def paste(self, source: Ref, epilogue: Epilogue) -> Kernel:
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
        return Kernel(call, a=source, epilogue=epilogue)

    def _fft(self, planes: int, inverse: bool, source: Ref, target: Ref, room: Ref) -> Fft:
        transform = _transform(self.builder, self.tiling.shape, planes, self.p.number.sums, inverse)
        return Fft(transform, a=source, out=target, workspace=room)

    def program(self, epilogue: Epilogue, fixed: bool = False) -> Program:
        """If `fixed`, B is the kernel's spectrum. Else both inputs share one transform."""
        roles = OPERANDS[self.p.pass_]
        first, second, results = (self.tiling.planes[role] for role in roles)
        inputs = first + second * (not fixed)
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
            self.paste(WORKSPACE, epilogue),
        ]
        size = max(each.transform.workspace_size for each in (there, back))
        return Program(tuple(steps), room.offset + size, _NOTES)

    def fixed(self, epilogue: Epilogue) -> Fixed:
        planes = self.tiling.planes["w"]
        room = WORKSPACE.plus(_aligned(planes * self.plane))
        there = self._fft(planes, False, WORKSPACE, OUT, room)
        steps = self.cut("w", B, WORKSPACE), there
        once_only = Program(steps, room.offset + there.transform.workspace_size)
        return Fixed(once_only, planes * self.spectrum, self.program(epilogue, True))


def _aligned(size: int) -> int:
    return round_up(size, WORKSPACE_ALIGNMENT)


@dataclass(frozen=True)
class Fourier:
    """The transform's size on each axis: 0 for the whole of it, and less for tiles."""

    lengths: Shape
    takes_epilogue = True

    @property
    def name(self) -> str:
        return f"fft{crossed(self.lengths)}"

    def lower(
        self, p: Problem, epilogue: Epilogue, builder: Builder, edges: Edges | None = None
    ) -> Program:
        builder.policy.require_transforms()
        lowering = _Lowering(Tiling.of(p, self.lengths), builder, edges)
        fixed = None if p.written == "w" else functools.partial(lowering.fixed, epilogue)
        return replace(lowering.program(epilogue), fixed=fixed)


@functools.lru_cache(maxsize=64)
def _ranked(p: Problem, hardware: Hardware) -> list[tuple[float, Shape]]:
    found = []
    for lengths in lengths_for(p) if prod(p.kernel) >= _FEWEST_TAPS else ():
        with contextlib.suppress(UnsupportedError):
            found.append((Tiling.of(p, lengths).seconds(hardware), lengths))
    return sorted(found)


def seconds(p: Problem, builder: Builder) -> float:
    """A likely time, at the likeliest size."""
    return min(_ranked(p, builder.hardware), default=(float("inf"),))[0]


def propose(p: Problem, rewrites: Chain, builder: Builder) -> Iterator[Fourier]:
    if rewrites or seconds(p, builder) > 2 * estimate.directly(p, builder):
        return
    ranked = _ranked(p, builder.hardware)
    whole = [each for each in ranked if max(each[1]) <= 1 and WHOLE in each[1]]
    for time, lengths in dict.fromkeys(ranked[:_PROPOSED] + whole):
        if time < 1.6 * ranked[0][0]:
            yield Fourier(lengths)


def parse(name: str) -> Fourier | None:
    if not name.startswith("fft"):
        return None
    if not re.fullmatch(r"fft\d{1,9}(x\d{1,9}){0,2}", name):
        raise ArgumentError(
            f"{name!r} needs a size for each axis, as in fft256x256; 0 is all of it"
        )
    return Fourier(tuple(map(int, name[3:].split("x"))))
