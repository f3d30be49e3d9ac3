"""One pass of one convolution, as plain data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Any, Literal

from .dtypes import DTYPES, Dtype, itemsize_of
from .errors import ArgumentError
from .fusion import (
    PLAIN,
    Accumulate,
    Activation,
    Bias,
    Blended,
    Border,
    Factor,
    Fusion,
    History,
    Operand,
    OutputPitch,
    Pitch,
    Residual,
    Scale,
    Statistics,
    Unrounded,
)

Pass = Literal["forward", "backward_data", "backward_filter"]
Role = Literal["x", "w", "y"]
Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]

PASSES: tuple[Pass, ...] = ("forward", "backward_data", "backward_filter")
ROLES: tuple[Role, ...] = ("x", "w", "y")
#: The two tensors that each pass reads, in argument order, then the one that it writes.
OPERANDS: dict[Pass, tuple[Role, Role, Role]] = {
    "forward": ("x", "w", "y"),
    "backward_data": ("y", "w", "x"),
    "backward_filter": ("x", "y", "w"),
}
#: Bytes to which the fast engines want every tensor aligned.
ALIGNMENT = 16


def as_pass(name: str) -> Pass:
    for known in PASSES:
        if name == known:
            return known
    raise ArgumentError(f"unknown pass {name!r}; use one of {', '.join(PASSES)}")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def crossed(values: Shape) -> str:
    """Write one number per axis as in ``3x3``."""
    return "x".join(map(str, values))


def in_3d(values: Shape, fill: int = 1) -> Shape:
    return (fill,) * (3 - len(values)) + values


def dense_strides(shape: Shape, channels_last: bool) -> Shape:
    """Strides, in elements, of a gapless tensor whose axes are (batch, channels, *space)."""
    axes = [0, *range(2, len(shape)), 1] if channels_last else range(len(shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


@dataclass(frozen=True)
class Problem:
    """Everything that decides which way of running a pass is right and fastest.

    Shapes are always (batch, channels, *space); `channels_last` is the order in memory, which all
    three tensors share. The gradients take the role of the tensor that they belong to.
    """

    pass_: Pass
    n: int
    c: int
    k: int
    size: Shape
    kernel: Shape
    stride: Shape
    padding: Padding
    dilation: Shape
    groups: int = 1
    dtype: str = "float32"
    channels_last: bool = False
    mirrored: bool = False  # a true convolution: the kernel is flipped
    alignment: int = ALIGNMENT
    conjugated: bool = False  # w is held as its conjugate, as a transposed layer needs
    cropped: bool = False  # x has no zeros around it, as in a transposed layer's filter gradient
    fusion: Fusion = PLAIN

    def replace(self, **changes: Any) -> Problem:
        return dataclasses.replace(self, **changes)

    @cached_property
    def typical(self) -> Problem:
        """With the numbers that stand for any caller's. Choices are made and stored for this."""
        return self.replace(fusion=self.fusion.typical)

    @cached_property
    def loaded(self) -> Problem:
        """The problem on inputs that have been through the load ops, and hold any border."""
        p = self.replace(fusion=Fusion(self.fusion.store)) if self.fusion.load else self
        return p.with_padding_inside(self.border) if self.border else p

    @property
    def border(self) -> Padding:
        """The part of the padding that is not zeros, if there is any."""
        if history := self.fusion.get(History):
            return (history.frames, 0), (0, 0), (0, 0)
        return self.padding if Border in self.fusion else ()

    @cached_property
    def core(self) -> Problem:
        """What every rewrite and every kernel of ours takes of it."""
        fusion = self.fusion.only(Blended, Unrounded)
        return self if fusion == self.fusion else self.loaded.replace(fusion=fusion)

    @cached_property
    def bare(self) -> Problem:
        """What a library takes of it: a fixed alpha, and beta unless `out` must wait its turn."""
        fusion = self.fusion.only(Scale, Accumulate, Unrounded)
        return self.core.replace(
            fusion=fusion.without(Accumulate) if self.apart else fusion, cropped=False
        )

    def with_padding_inside(self, part: Padding = ()) -> Problem:
        """All of it, or a `part`."""
        axes = list(zip(self.size, self.padding, part or self.padding, strict=True))
        return self.replace(
            size=tuple(size + sum(inside) for size, _, inside in axes),
            padding=tuple((pad[0] - inside[0], pad[1] - inside[1]) for _, pad, inside in axes),
        )

    @property
    def sizeless(self) -> Problem:
        """Equal at every batch and size of a layer. Padding goes too: "same" follows the size."""
        return self.replace(n=1, size=(1,) * self.rank, padding=((0, 0),) * self.rank)

    @property
    def apart(self) -> bool:
        """Whether the fusion may still need the old `out` once a library has written its sums."""
        return Residual in self.fusion or (Factor in self.fusion and Accumulate in self.fusion)

    @property
    def rescales(self) -> bool:
        """Whether alpha may bring sums back from beyond the range of the result's dtype."""
        return Scale in self.fusion and Unrounded not in self.fusion and self.number.overflows

    @property
    def bias_dtype(self) -> str:
        return (self.fusion.get(Bias) or Bias()).dtype or self.dtype

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def number(self) -> Dtype:
        return DTYPES[self.dtype]

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    def dtype_of(self, role: Role) -> str:
        """In memory."""
        return self.fusion.dtypes.get(OPERANDS[self.pass_].index(role), self.dtype)

    @property
    def written(self) -> Role:
        return OPERANDS[self.pass_][2]

    @cached_property
    def span(self) -> Shape:
        """The kernel's reach on each axis, dilation included."""
        return tuple(d * (r - 1) + 1 for r, d in zip(self.kernel, self.dilation, strict=True))

    @cached_property
    def out_size(self) -> Shape:
        axes = zip(self.size, self.padding, self.span, self.stride, strict=True)
        return tuple((size + sum(pad) - span) // stride + 1 for size, pad, span, stride in axes)

    @property
    def evenly_padded(self) -> bool:
        return all(before == after for before, after in self.padding)

    @property
    def padded(self) -> bool:
        return any(map(any, self.padding))

    def shape(self, role: Role) -> Shape:
        if role == "x":
            return (self.n, self.c, *self.size)
        if role == "w":
            return (self.k, self.c // self.groups, *self.kernel)
        return (self.n, self.k, *self.out_size)

    def shape_in_memory(self, role: Role) -> Shape:
        """That of the whole tensor, if this one is a slice of it."""
        read = self.fusion.get(Pitch) if role == "x" else None
        pitch, shape = (
            self.fusion.get(OutputPitch) if role == self.written else read,
            self.shape(role),
        )
        return (self.n, pitch.channels, *shape[2:]) if pitch else shape

    def shape_of(self, operand: Operand) -> Shape:
        """Of an array of the fusion's, in memory."""
        is_loaded = any(operand in op.operands for op in self.fusion.load)
        role = OPERANDS[self.pass_][0 if is_loaded else 2]
        n, channels, *space = self.shape(role)
        shapes: dict[str, Shape] = {
            "tensor": (),
            "channel": (channels,),
            "plane": (n, channels),
            "pixel": (n, *space),
            "element": self.shape_in_memory(role),
            "history": (n, channels, (self.fusion.get(History) or History(0)).frames, *space[1:]),
            "statistic": (2, (self.fusion.get(Statistics) or Statistics()).samples(n), channels),
        }
        return shapes[operand.per]

    def strides(self, role: Role) -> Shape:
        return dense_strides(self.shape_in_memory(role), self.channels_last)

    def elements(self, role: Role) -> int:
        return prod(self.shape(role))

    def nbytes(self, role: Role) -> int:
        return self.elements(role) * itemsize_of(self.dtype_of(role))

    @property
    def traffic(self) -> int:
        """The fewest bytes that the pass must move."""
        return sum(map(self.nbytes, ROLES))

    @property
    def flops(self) -> int:
        products = self.elements("y") * (self.c // self.groups) * prod(self.kernel)
        return 2 * products * self.number.parts**2

    @property
    def terms(self) -> int:
        """The most products that are summed into one output."""
        if self.written == "w":
            return self.n * prod(self.out_size)
        if self.written == "y":
            return self.c // self.groups * prod(self.kernel)
        axes = zip(self.kernel, self.stride, self.dilation, strict=True)
        return self.k // self.groups * prod(ceil_div(r, s // gcd(s, d)) for r, s, d in axes)

    def __str__(self) -> str:
        padding = "x".join(str(a) if a == b else f"{a}:{b}" for a, b in self.padding)
        parts = [
            f"{self.pass_} of x {crossed(self.shape('x'))}",
            f"w {crossed(self.shape('w'))}",
            f"stride {crossed(self.stride)}",
            f"padding {padding}",
            f"dilation {crossed(self.dilation)}" if max(self.dilation) > 1 else "",
            f"{self.groups} groups" if self.groups > 1 else "",
            f"{self.dtype} {'NHWC' if self.channels_last else 'NCHW'}",
            f"x within {self.shape_in_memory('x')[1]} channels" if Pitch in self.fusion else "",
            "with a residual" if Residual in self.fusion else "",
            f"then {self.fusion.activation.name}" if Activation in self.fusion else "",
        ]
        return ", ".join(filter(None, parts))
