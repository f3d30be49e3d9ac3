"""The step that sums doubted outputs again; repair.cu describes how it works."""

from __future__ import annotations

from enum import Flag, auto
from math import prod

from ..dtypes import DTYPES
from ..errors import require
from ..fusion import (
    PLAIN,
    Blended,
    Border,
    ConvertInput,
    ConvertWeights,
    Fusion,
    Op,
    Sparse,
    Stored,
    Unrounded,
)
from ..problem import ROLES, Problem, Role, Shape, ceil_div, dense_strides, in_3d
from .finish import channel_fields
from .kernels import INDEX_LIMIT, THREADS, KernelCall, Source, Wide, divisor, widest_vector

_EACH = 4
_FEW_OUTPUTS = 2**15  # of a filter gradient; threads of their own would not fill the GPU
_TEAMS = 256


class Doubt(Flag):
    """The values that may be wrong."""

    NANS = auto()  # inputs were multiplied by zeros that are no part of the sum
    INFS = auto()  # a transform added and subtracted them
    ZERO = auto()  # an engine writes it for -Inf
    RANGE = auto()  # the sums were rounded to float16 before they were scaled


def is_repairable(op: Op) -> bool:
    """Whether the step can sum an output again with this op."""
    return isinstance(op, Blended | Border | Sparse | Stored)


def _in_5d(shape: Shape) -> Shape:
    return *shape[:2], *in_3d(shape[2:])


def _fields(p: Problem, built_in: Fusion) -> tuple[object, ...]:
    shapes: dict[Role, Shape] = {role: _in_5d(p.shape(role)) for role in ROLES}
    lead = tuple(before for before, _ in p.padding)
    strides = [dense_strides(shapes[role], p.channels_last) for role in ROLES]
    wide = [Wide(each) for values in (*strides, shapes[p.written]) for each in values]
    summed = p.out_size if p.written == "w" else p.kernel
    reach = max(size + sum(pair) for size, pair in zip(p.size, p.padding, strict=True))
    require(max(prod(summed), reach, p.n) < INDEX_LIMIT, "its repair stops at 2**31 cells an axis")
    columns = map(in_3d, (summed, p.stride, p.size, p.out_size, p.kernel, p.dilation))
    axes = [
        (divisor(extent), divisor(stride), *rest)
        for extent, stride, *rest in zip(*columns, in_3d(lead, 0), strict=True)
    ]
    c, k = p.c // p.groups, p.k // p.groups
    depth = {"x": k, "w": p.n, "y": c}[p.written]
    # A gradient conjugates the input that is not dy, and so does a transposed layer its weights.
    conjugate_a = p.written == "w" and not p.conjugated
    conjugate_b = p.conjugated != (p.written == "x")
    flags = p.channels_last, p.mirrored, not p.cropped, conjugate_a, conjugate_b
    scales = float(built_in.alpha), float(built_in.bias_scale)
    return (
        wide,
        scales,
        axes,
        c,
        k,
        depth,
        prod(summed),
        flags,
        channel_fields(p.shape(p.written), p.channels_last),
    )


def repair(p: Problem, doubt: Doubt, built_in: Fusion | None) -> KernelCall:
    """The sums have only `built_in` of the fusion in them, or with None all of it."""
    require(all(map(is_repairable, p.fusion)), "its repair cannot do the ops that it absorbs")
    require(p.dtype_of(p.written) in DTYPES, "an integer result cannot be repaired")
    dtype, count = DTYPES[p.dtype_of(p.written)], p.elements(p.written)
    team, vector = 1, 1
    if p.written != "w":
        vector = widest_vector(dtype.itemsize, p.alignment, count)
        blocks = ceil_div(count, _EACH * THREADS * vector)
    elif count > _FEW_OUTPUTS:
        blocks = ceil_div(count, THREADS)
    else:
        team, blocks = THREADS, min(count, _TEAMS)
    macros = {str(each.name): int(each in doubt) for each in Doubt}
    if Unrounded in p.fusion:  # the kernel's own type is the result's
        macros |= {**ConvertInput(p.dtype).macros, **ConvertWeights(p.dtype).macros}
    macros |= {"WRITTEN": ROLES.index(p.written), "COMPLEX": int(dtype.complex)}
    macros |= {"FINISHES": int(built_in is not None), "TEAM": team, "VECTOR": vector}
    source = Source.beside(__file__, "repair.cu", dtype.real, **macros)
    return KernelCall(source, "repair", (blocks,), _fields(p, built_in or PLAIN))
