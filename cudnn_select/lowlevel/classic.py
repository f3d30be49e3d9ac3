"""The classic interface: asking for algorithms, sizing their workspace, and running them.

Buffers are always given as x, w, y, whichever pass a call is about; a gradient takes the place
of the tensor that it belongs to.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from numbers import Integral
from typing import Any, NamedTuple

from ..errors import ArgumentError, ArgumentTypeError, CudnnError, UnsupportedError
from ..problem import Pass, as_pass
from .descriptors import ConvolutionDescriptor, FilterDescriptor, TensorDescriptor
from .enums import (
    BackwardDataAlgorithm,
    BackwardFilterAlgorithm,
    DataType,
    ForwardAlgorithm,
    MathType,
)
from .handle import Handle
from .library import call, ffi, status_name
from .native import Buffer, pointer_to, scalar

Algorithm = ForwardAlgorithm | BackwardDataAlgorithm | BackwardFilterAlgorithm


class _Calls(NamedTuple):
    stem: str
    result: str
    order: tuple[int, int, int]  # x, w and y as the C functions take them; the output is last


_CALLS: dict[Pass, _Calls] = {
    "forward": _Calls("Forward", "Fwd", (0, 1, 2)),
    "backward_data": _Calls("BackwardData", "BwdData", (1, 2, 0)),
    "backward_filter": _Calls("BackwardFilter", "BwdFilter", (0, 2, 1)),
}
ALGORITHMS: dict[Pass, type[Algorithm]] = {
    "forward": ForwardAlgorithm,
    "backward_data": BackwardDataAlgorithm,
    "backward_filter": BackwardFilterAlgorithm,
}
_LARGEST_WORKSPACE = 2**40  # larger sizes are how some algorithms say that they cannot run


class Preference(Enum):
    """What `choose_algorithm` looks for, as in cuDNN 7's ``Get...Algorithm`` calls."""

    NO_WORKSPACE = 0
    PREFER_FASTEST = 1
    SPECIFY_WORKSPACE_LIMIT = 2


@dataclass(frozen=True)
class AlgorithmResult:
    """One row of what Get or Find returns. Set `math_type` before running `algorithm`."""

    algorithm: Algorithm
    status: str
    time: float | None  # seconds; None from Get
    workspace: int
    deterministic: bool
    math_type: MathType

    @property
    def ok(self) -> bool:
        """Whether the algorithm can run this problem."""
        return self.status == "CUDNN_STATUS_SUCCESS" and self.workspace < _LARGEST_WORKSPACE


@dataclass(frozen=True)
class Convolution:
    """A handle and the four descriptors of one convolution, with cuDNN's calls on them.

    It keeps the descriptors themselves, so setting one again resizes the convolution.
    """

    handle: Handle
    x: TensorDescriptor
    w: FilterDescriptor
    conv: ConvolutionDescriptor
    y: TensorDescriptor

    def _descriptors(self, pass_: Pass) -> list[Any]:
        if self.x.dtype == DataType.DOUBLE and self.conv.compute_type != DataType.DOUBLE:
            raise ArgumentError(
                'float64 tensors need ConvolutionDescriptor(compute_type="float64")'
            )
        tensors = self.x, self.w, self.y
        a, b, out = (tensors[i].pointer for i in _CALLS[pass_].order)
        return [a, b, self.conv.pointer, out]

    def _rank(
        self, pass_: Pass, function: str, head: list[Any], *tail: Any
    ) -> list[AlgorithmResult]:
        calls, handle, count = _CALLS[pass_], self.handle.pointer, ffi.new("int *")
        call(f"cudnnGetConvolution{calls.stem}AlgorithmMaxCount", handle, count)
        # An algorithm can be listed once for each math type.
        rows = ffi.new(f"cudnnConvolution{calls.result}AlgoPerf_t[]", 2 * count[0])
        call(function.format(calls.stem), handle, *head, len(rows), count, rows, *tail)
        return [
            AlgorithmResult(
                ALGORITHMS[pass_](row.algo),
                status_name(row.status),
                row.time / 1000 if row.time >= 0 and not row.status else None,
                row.memory,
                bool(row.determinism),
                MathType(row.mathType),
            )
            for row in rows[0 : count[0]]
        ]

    def get_algorithms(self, pass_: str) -> list[AlgorithmResult]:
        """``Get...Algorithm_v7``: the algorithms, likeliest to be fastest first."""
        pass_ = as_pass(pass_)
        return self._rank(pass_, "cudnnGetConvolution{}Algorithm_v7", self._descriptors(pass_))

    def find_algorithms(self, pass_: str) -> list[AlgorithmResult]:
        """``Find...Algorithm``: time the algorithms on memory that cuDNN allocates."""
        pass_ = as_pass(pass_)
        return self._rank(pass_, "cudnnFindConvolution{}Algorithm", self._descriptors(pass_))

    def find_algorithms_ex(
        self,
        pass_: str,
        x: Buffer,
        w: Buffer,
        y: Buffer,
        workspace: Buffer = None,
        workspace_size: int | None = None,
    ) -> list[AlgorithmResult]:
        """``Find...AlgorithmEx``: time them on your buffers, overwriting the pass's output."""
        pass_ = as_pass(pass_)
        head, out = self._operands(pass_, x, w, y)
        tail = _workspace(workspace, workspace_size)
        return self._rank(pass_, "cudnnFindConvolution{}AlgorithmEx", head + out, *tail)

    def workspace_size(self, pass_: str, algorithm: int | AlgorithmResult) -> int:
        """The bytes that `algorithm` needs under the descriptor's current math type."""
        pass_, size = as_pass(pass_), ffi.new("size_t *")
        function = f"cudnnGetConvolution{_CALLS[pass_].stem}WorkspaceSize"
        number = self._number(pass_, algorithm)
        call(function, self.handle.pointer, *self._descriptors(pass_), number, size)
        if size[0] >= _LARGEST_WORKSPACE:
            raise UnsupportedError(f"{ALGORITHMS[pass_](number)} cannot run this convolution")
        return int(size[0])

    def choose_algorithm(
        self,
        pass_: str,
        preference: Preference = Preference.PREFER_FASTEST,
        workspace_limit: int | None = None,
    ) -> AlgorithmResult:
        """What the ``Get...Algorithm`` calls that cuDNN 8 removed would have answered.

        The result holds under the descriptor's math type, which is left as it is.
        """
        if (preference == Preference.SPECIFY_WORKSPACE_LIMIT) != (workspace_limit is not None):
            raise ArgumentError("workspace_limit goes with Preference.SPECIFY_WORKSPACE_LIMIT")
        limit = 0 if preference == Preference.NO_WORKSPACE else workspace_limit
        math_type = self.conv.math_type
        for row in self.get_algorithms(pass_):
            if not row.ok:
                continue
            try:
                size = self.workspace_size(pass_, row.algorithm)
            except (CudnnError, UnsupportedError):
                continue  # it was listed for another math type
            if limit is None or size <= limit:
                return replace(row, workspace=size, math_type=math_type)
        within = "" if limit is None else f" within {limit} bytes of workspace"
        raise UnsupportedError(f"no classic algorithm runs this {pass_} pass{within}")

    def _number(self, pass_: Pass, algorithm: int | AlgorithmResult) -> int:
        if isinstance(algorithm, AlgorithmResult):
            if algorithm.math_type != self.conv.math_type:
                raise ArgumentError(
                    f"this result holds for {algorithm.math_type.name}; set conv.math_type to "
                    "that, or pass its .algorithm"
                )
            algorithm = algorithm.algorithm
        if not isinstance(algorithm, Integral):
            raise ArgumentTypeError(
                f"algorithm must be one of {ALGORITHMS[pass_].__name__}, not {algorithm!r}"
            )
        if isinstance(algorithm, Algorithm) and not isinstance(algorithm, ALGORITHMS[pass_]):
            raise ArgumentError(f"{algorithm!r} is not an algorithm of the {pass_} pass")
        return int(algorithm)

    def _operands(self, pass_: Pass, *buffers: Buffer) -> tuple[list[Any], list[Any]]:
        a, b, conv, out = self._descriptors(pass_)
        data = [pointer_to(buffers[i], "xwy"[i]) for i in _CALLS[pass_].order]
        return [a, data[0], b, data[1], conv], [out, data[2]]

    def run(
        self,
        pass_: str,
        algorithm: int | AlgorithmResult,
        x: Buffer,
        w: Buffer,
        y: Buffer,
        workspace: Buffer = None,
        workspace_size: int | None = None,
        *,
        alpha: float = 1,
        beta: float = 0,
    ) -> None:
        """Queue one pass: ``output = alpha * result + beta * output``.

        The forward pass writes `y`, backward_data writes `x` and backward_filter writes `w`.
        `workspace_size` is needed only when `workspace` is an address.
        """
        pass_, dtype = as_pass(pass_), self.x.dtype
        head, out = self._operands(pass_, x, w, y)
        call(
            f"cudnnConvolution{_CALLS[pass_].stem}",
            self.handle.pointer,
            scalar(alpha, dtype),
            *head,
            self._number(pass_, algorithm),
            *_workspace(workspace, workspace_size),
            scalar(beta, dtype),
            *out,
        )

    def add_bias(self, bias: Buffer, y: Buffer, *, alpha: float = 1, beta: float = 1) -> None:
        """``cudnnAddTensor``: ``y = alpha * bias + beta * y``, with one bias per channel."""
        self._blend("cudnnAddTensor", self._bias(), bias, self.y, y, alpha, beta)

    def backward_bias(self, dy: Buffer, db: Buffer, *, alpha: float = 1, beta: float = 0) -> None:
        """``db = alpha * (dy summed over all but its channels) + beta * db``."""
        self._blend("cudnnConvolutionBackwardBias", self.y, dy, self._bias(), db, alpha, beta)

    def _bias(self) -> TensorDescriptor:
        _, channels, *space = self.y.shape
        return TensorDescriptor((1, channels, *[1] * len(space)), self.y.dtype)

    def _blend(
        self,
        function: str,
        source: TensorDescriptor,
        data: Buffer,
        target: TensorDescriptor,
        out: Buffer,
        alpha: float,
        beta: float,
    ) -> None:
        dtype = source.dtype
        read = scalar(alpha, dtype), source.pointer, pointer_to(data, "the input")
        written = scalar(beta, dtype), target.pointer, pointer_to(out, "the output")
        call(function, self.handle.pointer, *read, *written)


def _workspace(workspace: Buffer, size: int | None) -> tuple[Any, int]:
    pointer = pointer_to(workspace, "workspace")
    if size is None:
        size = getattr(workspace, "nbytes", None) if pointer else 0
        if size is None:
            raise ArgumentError("pass workspace_size along with the workspace's address")
    return pointer, size
