"""A 1x1 convolution as one plain or strided-batched matrix product."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from ..errors import require
from ..fusion import Accumulate, Scale, Unrounded
from ..lowlevel.cublas import Matrix, Product
from ..problem import Problem
from ..program.kernels import is_small
from ..program.steps import WORKSPACE, A, B, Blas, Program
from ..program.sums import summed
from . import estimate
from .builder import Builder
from .kind import Chain, Solver, Trait

# Only the filter gradient has sums long enough for cuBLAS to split them.
_WORKSPACE = {"forward": 2**20, "backward_data": 2**20, "backward_filter": 2**24}


def _by_sample(p: Problem) -> bool:
    """Whether each sample is a matrix of its own, as channels-first images are."""
    return not p.channels_last and prod(p.size) > 1


def applies(p: Problem) -> bool:
    pointwise = max(p.kernel) == max(p.stride) == 1 and not p.padded
    return pointwise and (p.groups == 1 or not _by_sample(p))


def product_of(p: Problem) -> Product:
    """The batch runs over samples for channels-first tensors, and over groups otherwise."""
    c, k, pixels = p.c // p.groups, p.k // p.groups, prod(p.size)
    # x is (pixels, c), y is (pixels, k) and w is (k, c).
    if _by_sample(p):
        batches, x, y = p.n, Matrix(1, pixels, c * pixels), Matrix(1, pixels, k * pixels)
        w = Matrix(c, 1, k * c if p.written == "w" else 0)
    else:
        batches, pixels = p.groups, p.n * pixels
        x, y, w = Matrix(p.c, 1, c), Matrix(p.k, 1, k), Matrix(c, 1, k * c)
    if p.pass_ == "forward":
        return Product(pixels, k, c, batches, x, w.transposed, y)
    if p.pass_ == "backward_data":
        return Product(pixels, c, k, batches, y, w, x)
    return Product(k, c, pixels, batches, y.transposed, x, w)


@dataclass(frozen=True)
class MatrixProduct(Solver):
    kind = template = "gemm"
    traits = Trait.LIBRARY
    absorbed = Scale, Accumulate, Unrounded

    def lower(self, p: Problem, builder: Builder) -> Program:
        require(applies(p), "it needs a 1x1 kernel, stride 1, no padding, and no groups in NCHW")
        require(is_small(p), "it stops at 2**31 elements")
        tf32, size = builder.policy.uses_tf32(p.dtype), _WORKSPACE[p.pass_]
        notes, dtype = ("TENSOR_CORE",) if tf32 or p.number.narrow else (), p.dtype_of(p.written)
        a, b = (B, A) if p.written == "w" else (A, B)
        step = Blas(product_of(p), p.dtype, dtype, tf32, size, a=a, b=b)
        if p.written == "w" and _by_sample(p) and p.n > 1:  # a gradient for each sample
            size = _WORKSPACE["forward"]
            step = replace(step, out_dtype=p.number.sums, room=size, out=WORKSPACE.plus(size))
            return summed(step, dtype, p.elements("w"), p.n, p.fusion, notes)
        return Program((replace(step, fusion=p.fusion),), size, notes)

    def estimate(self, p: Problem, builder: Builder) -> float:
        """It beats cuDNN's first choice on large, aligned matrices, and loses on others."""
        pixels = prod(p.size)
        if p.channels_last:
            suits = p.groups == 1 and min(p.c, p.k) >= 32 and not (p.c % 8 or p.k % 8)
        else:
            suits = p.written != "w" and pixels >= 512 and not (pixels % 8 or p.c % 8)
        return 0.98 * estimate.as_ranked(p, builder) if suits else math.inf

    @classmethod
    def propose(cls, p: Problem, rewrites: Chain, builder: Builder) -> Iterator[MatrixProduct]:
        if applies(p):
            yield MatrixProduct()
