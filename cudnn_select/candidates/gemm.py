"""A 1x1 convolution as one plain or strided-batched matrix product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ..lowlevel.cublas import Gemm, Matrix, Product
from ..problem import ROLES, Problem
from ..runtime.context import Context
from ..runtime.kernels import INDEX_LIMIT
from . import sums
from .base import Builder, Launch, require
from .bias import with_bias

# Only the filter gradient has sums long enough for cuBLAS to split them.
_WORKSPACE = {"forward": 2**20, "backward_data": 2**20, "backward_filter": 2**24}


def _by_sample(problem: Problem) -> bool:
    """Whether each sample is a matrix of its own, as channels-first images are."""
    return not problem.channels_last and prod(problem.size) > 1


def applies(problem: Problem) -> bool:
    p = problem
    pointwise = max(p.kernel) == max(p.stride) == 1 and not p.padded
    return pointwise and (p.groups == 1 or not _by_sample(p))


def product_of(problem: Problem) -> Product:
    """The batch runs over samples for channels-first tensors, and over groups otherwise."""
    p = problem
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
class MatrixProduct:
    name = "gemm"

    def prepare(self, problem: Problem, builder: Builder, alpha: float, beta: float) -> Launch:
        p = problem
        require(applies(p), "it needs a 1x1 kernel, stride 1, no padding, and no groups in NCHW")
        require(max(map(p.elements, ROLES)) < INDEX_LIMIT, "it stops at 2**31 elements")
        tf32 = p.dtype == "float32" and builder.policy.allow_tf32
        product, size = product_of(p), _WORKSPACE[p.pass_]
        notes = ("TENSOR_CORE",) * (tf32 or p.itemsize == 2)
        if p.written == "w" and _by_sample(p) and p.n > 1:
            return _sum_of_samples(p, product, tf32, alpha, beta, notes)
        gemm, dy_first = Gemm(product, p.dtype, p.dtype, tf32, alpha, beta), p.written == "w"

        def run(context: Context, a: int, b: int, out: int, bias: int, workspace: int) -> None:
            context.blas.use(context.stream, workspace, size)
            gemm(context.blas, *((b, a) if dy_first else (a, b)), out)

        return with_bias(Launch(run, size, notes), p, alpha)


def _sum_of_samples(
    p: Problem, product: Product, tf32: bool, alpha: float, beta: float, notes: tuple[str, ...]
) -> Launch:
    """A filter gradient for each sample, in the type of the sums, and then their total."""
    gemm = Gemm(product, p.dtype, "float64" if p.dtype == "float64" else "float32", tf32, 1, 0)
    total = sums.sum_partials(p.dtype, p.elements("w"), p.n).bind(alpha=alpha, beta=beta)
    size = _WORKSPACE["forward"]

    def run(context: Context, x: int, dy: int, out: int, bias: int, workspace: int) -> None:
        context.blas.use(context.stream, workspace, size)
        gemm(context.blas, dy, x, workspace + size)
        total(context.stream, workspace + size, 0, out, 0)

    return Launch(run, size + p.n * p.elements("w") * sums.sum_size(p.dtype), notes)


def propose(problem: Problem, builder: Builder) -> Iterator[MatrixProduct]:
    if applies(problem):
        yield MatrixProduct()


def parse(name: str) -> MatrixProduct | None:
    return MatrixProduct() if name == "gemm" else None
