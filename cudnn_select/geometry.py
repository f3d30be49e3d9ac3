"""A layer's geometry arguments, checked, and the problems that they make of shapes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from .dtypes import DTYPES
from .errors import ArgumentError, ArgumentTypeError
from .fusion import PLAIN, Activation
from .problem import Padding, Pass, Problem, Shape, ceil_div, crossed

PerAxis = int | Sequence[int]
PaddingArgument = int | str | Sequence[int | Sequence[int]]

LAYOUTS = ("NCHW", "NHWC")
MODES = ("cross_correlation", "convolution")
_NAMED_PADDINGS = ("valid", "same", "full")
#: A transposed layer is the adjoint of an ordinary one, so its first two passes trade places.
ADJOINT: dict[Pass, Pass] = {
    "forward": "backward_data",
    "backward_data": "forward",
    "backward_filter": "backward_filter",
}


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name} takes ints, not {value!r}")
    try:
        number = operator.index(value)
    except TypeError:  # as an array of floats
        raise ArgumentTypeError(f"{name} takes ints, not {value!r}") from None
    if not least <= number < 2**62:
        raise ArgumentError(f"{name} must be at least {least} and below 2**62, not {number}")
    return number


def _has_items(value: Any) -> bool:
    return (
        hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    )


def _spread(value: Any, name: str, rank: int) -> list[Any]:
    if not _has_items(value):
        return [value] * rank
    if len(value) != rank:
        raise ArgumentError(f"{name}={value!r} must have one entry for each of the {rank} axes")
    return list(value)


def per_axis(value: Any, name: str, rank: int, least: int) -> Shape:
    return tuple(whole_number(entry, name, least) for entry in _spread(value, name, rank))


_FILTERS = "use cudnn_select.interop.signal or ndimage, which have SciPy's signatures"


def one_of(value: Any, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name}={value!r} is unknown; use {' or '.join(map(repr, choices))}")
    return value


def _padding(value: Any, rank: int) -> Padding | str:
    if isinstance(value, str):
        return one_of(value, "padding", _NAMED_PADDINGS)
    pairs = []
    for entry in _spread(value, "padding", rank):
        if _has_items(entry) and len(entry) != 2:
            raise ArgumentError(f"padding {entry!r} must be an int or a (before, after) pair")
        before, after = per_axis(entry, "padding", 2, 0)
        pairs.append((before, after))
    return tuple(pairs)


@dataclass(frozen=True)
class Geometry:
    stride: Shape
    padding: Padding | str
    dilation: Shape
    groups: int
    mirrored: bool
    layout: str
    transposed: bool
    output_padding: Shape

    @classmethod
    def of(
        cls,
        rank: int,
        *,
        stride: PerAxis = 1,
        padding: PaddingArgument = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        mode: str = "cross_correlation",
        layout: str = "NCHW",
        transposed: bool = False,
        output_padding: PerAxis = 0,
    ) -> Geometry:
        """Check a layer's arguments, and give each one a value per axis."""
        if isinstance(mode, str) and mode in ("same", "valid", "full"):
            raise ArgumentError(
                f"mode says whether the kernel is flipped; write padding={mode!r}, or {_FILTERS}"
            )
        steps, gaps = per_axis(stride, "stride", rank, 1), per_axis(dilation, "dilation", rank, 1)
        extra = per_axis(output_padding, "output_padding", rank, 0)
        if any(extra) and (not transposed or (isinstance(padding, str) and padding == "same")):
            raise ArgumentError(
                "output_padding needs a transposed layer whose padding isn't 'same'"
            )
        if any(e >= max(s, d) for e, s, d in zip(extra, steps, gaps, strict=True)):
            raise ArgumentError(f"output_padding {extra} must be less than the stride or dilation")
        return cls(
            steps,
            _padding(padding, rank),
            gaps,
            whole_number(groups, "groups", 1),
            one_of(mode, "mode", MODES) == "convolution",
            one_of(layout, "layout", LAYOUTS),
            transposed,
            extra,
        )

    @property
    def rank(self) -> int:
        return len(self.stride)

    def swaps(self, pass_: Pass) -> bool:
        """A transposed layer's filter gradient takes x and dy in each other's place."""
        return self.transposed and pass_ == "backward_filter"

    def inward(self, values: Shape) -> Shape:
        """A shape or strides in the caller's order of axes, as (batch, channels, *space)."""
        return (values[0], values[-1], *values[1:-1]) if self.layout == "NHWC" else values

    def outward(self, values: Shape) -> Shape:
        return (values[0], *values[2:], values[1]) if self.layout == "NHWC" else values

    def checked_shape(self, shape: Any, name: str) -> Shape:
        if not _has_items(shape):
            raise ArgumentTypeError(f"the shape of {name} must be a tuple of ints, not {shape!r}")
        sizes = tuple(whole_number(size, f"the shape of {name}", 0) for size in shape)
        if len(sizes) != self.rank + 2:
            weights = ("C", "K/groups") if self.transposed else ("K", "C/groups")
            heads = weights if name == "w" else ("N", "C")
            space = list("DHW"[-self.rank :])
            axes = [heads[0], *space, heads[1]] if self.layout == "NHWC" else [*heads, *space]
            raise ArgumentError(
                f"{name} has shape {sizes}, but a {self.rank}-D {self.layout} layer takes "
                f"{self.rank + 2} axes: ({', '.join(axes)})"
                + (f". For plain arrays, {_FILTERS}" if len(sizes) == self.rank else "")
            )
        if 0 in (sizes if name == "w" else sizes[1:]):
            raise ArgumentError(f"{name} has shape {sizes}; only the batch may be empty")
        return sizes

    def _axis(self, axis: int, size: int, span: int) -> tuple[int, tuple[int, int]]:
        """The size of the ordinary convolution's input on one axis, and its padding."""
        stride = self.stride[axis]
        if self.padding == "same":
            size *= stride if self.transposed else 1
            total = max(0, (ceil_div(size, stride) - 1) * stride + span - size)
            return size, (total // 2, total - total // 2)
        if isinstance(self.padding, str):
            before = after = span - 1 if self.padding == "full" else 0
        else:
            before, after = self.padding[axis]
        if self.transposed:
            extra = self.output_padding[axis]
            size = (size - 1) * stride + span - before - after + extra
            # Cells added past one stride must not make room for another window.
            after -= max(0, extra - stride + 1)
        return size, (before, after)

    def problem(self, pass_: Pass, x_shape: Any, w_shape: Any, dtype: str, **rest: Any) -> Problem:
        """The problem behind a pass of the layer, from the shapes of its input and weights."""
        x_shape, w_shape = self.checked_shape(x_shape, "x"), self.checked_shape(w_shape, "w")
        n, channels, *size = self.inward(x_shape)
        k, per_group, *kernel = self.inward(w_shape)
        c = per_group * self.groups
        expected = k if self.transposed else c
        if channels != expected:
            raise ArgumentError(
                f"x {x_shape} has {channels} channels, but w {w_shape} with groups={self.groups} "
                f"takes {expected}; check the shapes, groups and layout={self.layout!r}"
            )
        if k % self.groups:
            raise ArgumentError(
                f"the first axis of w, {k}, must be a multiple of groups={self.groups}"
            )
        span = tuple(d * (r - 1) + 1 for r, d in zip(kernel, self.dilation, strict=True))
        sizes, padding = zip(*map(self._axis, range(self.rank), size, span), strict=True)
        if min(sizes) < 1:
            raise ArgumentError(
                f"padding {self.padding} leaves no output for x {x_shape}; use less"
            )
        padded = tuple(size + sum(pair) for size, pair in zip(sizes, padding, strict=True))
        if any(map(operator.gt, span, padded)):
            raise ArgumentError(
                f"the kernel of w spans {crossed(span)}, more than the padded x, "
                f"{crossed(padded)}; add padding or use a smaller kernel or dilation"
            )
        if max(1, n) * max(c, k) * prod(padded) >= 2**58:
            raise ArgumentError(
                f"x {x_shape}, padded to {crossed(padded)}, is too large for any GPU"
            )
        if Activation in rest.get("fusion", PLAIN) and DTYPES[dtype].complex:
            raise ArgumentError(f"an activation needs real numbers, not {dtype}")
        return Problem(
            ADJOINT[pass_] if self.transposed else pass_,
            n,
            c,
            k,
            sizes,
            tuple(kernel),
            self.stride,
            padding,
            self.dilation,
            self.groups,
            dtype=dtype,
            mirrored=self.mirrored,
            conjugated=self.transposed and DTYPES[dtype].complex,
            cropped=self.swaps(pass_) and any(side > 0 for pair in padding for side in pair),
            **rest,
        )

    def output_shape(self, problem: Problem) -> Shape:
        """The shape of the layer's forward result, in the caller's order of axes."""
        return self.outward(problem.shape("x" if self.transposed else "y"))
