"""cuBLAS's matrix products on a handle of our own, since CuPy's refuse graph capture."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from ..dtypes import DTYPES
from ..errors import CudnnError, CudnnMemoryError
from .library import ffi, locate
from .native import Native

#: The constants that we use, under their C names.
CONSTANTS = {
    "CUDA_R_32F": 0,
    "CUDA_R_64F": 1,
    "CUDA_R_16F": 2,
    "CUDA_R_16BF": 14,
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLAS_GEMM_DEFAULT": -1,
    "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": 16,
}


@functools.cache
def cublas() -> Any:
    return ffi.dlopen(str(locate("cublas")))


def _call(function: str, *arguments: object) -> None:
    lib = cublas()
    if status := getattr(lib, function)(*arguments):
        name = ffi.string(lib.cublasGetStatusName(status)).decode()
        kind = CudnnMemoryError if name.endswith("ALLOC_FAILED") else CudnnError
        raise kind(function, name, ffi.string(lib.cublasGetStatusString(status)).decode())


class BlasHandle(Native):
    __slots__ = ("_stream", "_workspace")

    def __init__(self) -> None:
        out = ffi.new("cublasHandle_t *")
        _call("cublasCreate_v2", out)
        super().__init__(out[0], cublas().cublasDestroy_v2)
        full_sums = CONSTANTS["CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"]
        _call("cublasSetMathMode", self.pointer, full_sums)
        self._stream, self._workspace = 0, (0, 0)

    def use(self, stream: int, workspace: int, size: int) -> None:
        if stream != self._stream:
            _call("cublasSetStream_v2", self.pointer, ffi.cast("cudaStream_t", stream))
            self._stream, self._workspace = stream, (0, 0)  # setting a stream drops the workspace
        if (workspace, size) != self._workspace:
            _call("cublasSetWorkspace_v2", self.pointer, ffi.cast("void *", workspace), size)
            self._workspace = workspace, size


@dataclass(frozen=True)
class Matrix:
    """Where the elements of a batch of matrices lie: steps between rows, columns and matrices."""

    row: int
    column: int
    batch: int = 0

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.column, self.row, self.batch)


@dataclass(frozen=True)
class Product:
    """``out[m, n] = a[m, k] @ b[k, n]`` for each of a batch. One step of each matrix is 1."""

    m: int
    n: int
    k: int
    batches: int
    a: Matrix
    b: Matrix
    out: Matrix


def _column_major(matrix: Matrix, rows: int, columns: int) -> tuple[int, int]:
    """cuBLAS's operation and leading dimension for a matrix."""
    if matrix.row == 1 and (matrix.column >= rows or columns == 1):
        return CONSTANTS["CUBLAS_OP_N"], max(matrix.column, rows)
    return CONSTANTS["CUBLAS_OP_T"], max(matrix.row, columns)


class Gemm:
    """A `Product` with its types and scalars, ready to be called on addresses."""

    def __init__(
        self, product: Product, dtype: str, out_dtype: str, tf32: bool, alpha: float, beta: float
    ) -> None:
        p = product
        # cuBLAS writes by columns, so an output stored by rows is computed as its transpose.
        self._swapped = _column_major(p.out, p.m, p.n)[0] == CONSTANTS["CUBLAS_OP_T"]
        if self._swapped:
            p = Product(p.n, p.m, p.k, p.batches, p.b.transposed, p.a.transposed, p.out.transposed)
        (op_a, lda), (op_b, ldb) = _column_major(p.a, p.m, p.k), _column_major(p.b, p.k, p.n)
        kind, out_kind = (CONSTANTS[f"CUDA_R_{DTYPES[name].cuda}"] for name in (dtype, out_dtype))
        sums = DTYPES[DTYPES[dtype].sums].cuda + ("_FAST_TF32" if tf32 else "")
        real = "double *" if DTYPES[dtype].double else "float *"
        batched = p.batches > 1
        self._function = "cublasGemmStridedBatchedEx" if batched else "cublasGemmEx"
        self._head = op_a, op_b, p.m, p.n, p.k, ffi.new(real, alpha)
        of_a, of_b, of_out = (
            ([p.a.batch], [p.b.batch], [p.out.batch, p.batches]) if batched else ([], [], [])
        )
        self._after_a = kind, lda, *of_a
        self._after_b = kind, ldb, *of_b, ffi.new(real, beta)
        self._after_out = out_kind, max(p.out.column, p.m), *of_out
        self._tail = CONSTANTS[f"CUBLAS_COMPUTE_{sums}"], CONSTANTS["CUBLAS_GEMM_DEFAULT"]

    def __call__(self, handle: BlasHandle, a: int, b: int, out: int) -> None:
        if self._swapped:
            a, b = b, a
        inputs = ffi.cast("void *", a), *self._after_a, ffi.cast("void *", b), *self._after_b
        result = ffi.cast("void *", out), *self._after_out
        _call(self._function, handle.pointer, *self._head, *inputs, *result, *self._tail)
