"""The classic interface's tensor, filter and convolution descriptors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import ArgumentError
from ..problem import Shape, dense_strides
from .enums import ConvolutionMode, DataType, MathType, TensorFormat
from .library import call, ffi
from .native import Native, create, data_type, int32s

_MAX_RANK = 8


class TensorDescriptor(Native):
    """The shape, dtype and strides of an input, an output or a bias.

    Takes the arguments of `set`, or none to be set later.
    """

    __slots__ = ()

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        dtype: Any = "float32",
        format: TensorFormat = TensorFormat.NCHW,
        *,
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__(*create("cudnnTensorDescriptor_t", "TensorDescriptor"))
        if shape is not None:
            self.set(shape, dtype, format, strides=strides)

    def set(
        self,
        shape: Sequence[int],
        dtype: Any = "float32",
        format: TensorFormat = TensorFormat.NCHW,
        *,
        strides: Sequence[int] | None = None,
    ) -> None:
        """Describe a tensor whose `shape` is (N, C, ...) whatever its `format` in memory.

        `strides`, in elements, take the place of `format`.
        """
        sizes, kind = int32s(shape, "shape"), data_type(dtype)
        if strides is None and len(sizes) == 4:
            call("cudnnSetTensor4dDescriptor", self.pointer, format, kind, *sizes)
            return
        if strides is None:
            strides = dense_strides(tuple(sizes), format == TensorFormat.NHWC and len(sizes) > 1)
        steps = int32s(strides, "strides")
        if len(steps) != len(sizes):
            raise ArgumentError(f"shape has {len(sizes)} axes but strides has {len(steps)}")
        call("cudnnSetTensorNdDescriptor", self.pointer, kind, len(sizes), sizes, steps)

    def _read(self) -> tuple[DataType, Shape, Shape]:
        kind, rank = ffi.new("int *"), ffi.new("int *")
        shape, strides = ffi.new("int[]", _MAX_RANK), ffi.new("int[]", _MAX_RANK)
        call("cudnnGetTensorNdDescriptor", self.pointer, _MAX_RANK, kind, rank, shape, strides)
        return DataType(kind[0]), tuple(shape[0 : rank[0]]), tuple(strides[0 : rank[0]])

    @property
    def dtype(self) -> DataType:
        return self._read()[0]

    @property
    def shape(self) -> Shape:
        return self._read()[1]

    @property
    def strides(self) -> Shape:
        return self._read()[2]

    @property
    def nbytes(self) -> int:
        size = ffi.new("size_t *")
        call("cudnnGetTensorSizeInBytes", self.pointer, size)
        return int(size[0])

    def __repr__(self) -> str:
        dtype, shape, strides = self._read()
        return f"TensorDescriptor({shape}, {dtype}, strides={strides})"


class FilterDescriptor(Native):
    """The shape, dtype and format of the weights.

    Takes the arguments of `set`, or none to be set later.
    """

    __slots__ = ()

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        dtype: Any = "float32",
        format: TensorFormat = TensorFormat.NCHW,
    ) -> None:
        super().__init__(*create("cudnnFilterDescriptor_t", "FilterDescriptor"))
        if shape is not None:
            self.set(shape, dtype, format)

    def set(
        self, shape: Sequence[int], dtype: Any = "float32", format: TensorFormat = TensorFormat.NCHW
    ) -> None:
        """Describe weights whose `shape` is (K, C / groups, ...) whatever their `format`."""
        sizes, kind = int32s(shape, "shape"), data_type(dtype)
        if len(sizes) == 4:
            call("cudnnSetFilter4dDescriptor", self.pointer, kind, format, *sizes)
        else:
            call("cudnnSetFilterNdDescriptor", self.pointer, kind, format, len(sizes), sizes)

    def _read(self) -> tuple[DataType, TensorFormat, Shape]:
        kind, format, rank = (ffi.new("int *") for _ in range(3))
        shape = ffi.new("int[]", _MAX_RANK)
        call("cudnnGetFilterNdDescriptor", self.pointer, _MAX_RANK, kind, format, rank, shape)
        return DataType(kind[0]), TensorFormat(format[0]), tuple(shape[0 : rank[0]])

    @property
    def dtype(self) -> DataType:
        return self._read()[0]

    @property
    def format(self) -> TensorFormat:
        return self._read()[1]

    @property
    def shape(self) -> Shape:
        return self._read()[2]

    def __repr__(self) -> str:
        dtype, format, shape = self._read()
        return f"FilterDescriptor({shape}, {dtype}, {format})"


class ConvolutionDescriptor(Native):
    """Padding, stride, dilation, groups and arithmetic. Takes the arguments of `set`."""

    __slots__ = ()

    def __init__(
        self,
        padding: Sequence[int] = (0, 0),
        stride: Sequence[int] | None = None,
        dilation: Sequence[int] | None = None,
        *,
        mode: ConvolutionMode = ConvolutionMode.CROSS_CORRELATION,
        compute_type: Any = "float32",
        groups: int = 1,
        math_type: MathType = MathType.DEFAULT_MATH,
    ) -> None:
        super().__init__(*create("cudnnConvolutionDescriptor_t", "ConvolutionDescriptor"))
        self.set(padding, stride, dilation, mode=mode, compute_type=compute_type)
        self.groups, self.math_type = groups, math_type

    def set(
        self,
        padding: Sequence[int],
        stride: Sequence[int] | None = None,
        dilation: Sequence[int] | None = None,
        *,
        mode: ConvolutionMode = ConvolutionMode.CROSS_CORRELATION,
        compute_type: Any = "float32",
    ) -> None:
        """Set the geometry, one number per axis. `groups` and `math_type` stay as they are."""
        pads = int32s(padding, "padding")
        steps = [1] * len(pads) if stride is None else int32s(stride, "stride")
        gaps = [1] * len(pads) if dilation is None else int32s(dilation, "dilation")
        if not len(pads) == len(steps) == len(gaps):
            raise ArgumentError("padding, stride and dilation need one number each per axis")
        rest = mode, data_type(compute_type)
        if len(pads) == 2:
            call("cudnnSetConvolution2dDescriptor", self.pointer, *pads, *steps, *gaps, *rest)
        else:
            geometry = len(pads), pads, steps, gaps
            call("cudnnSetConvolutionNdDescriptor", self.pointer, *geometry, *rest)

    def _read(self) -> tuple[list[Shape], ConvolutionMode, DataType]:
        capacity = _MAX_RANK - 2
        rank, mode, kind = (ffi.new("int *") for _ in range(3))
        arrays = [ffi.new("int[]", capacity) for _ in range(3)]
        call("cudnnGetConvolutionNdDescriptor", self.pointer, capacity, rank, *arrays, mode, kind)
        return [tuple(a[0 : rank[0]]) for a in arrays], ConvolutionMode(mode[0]), DataType(kind[0])

    def _read_int(self, function: str) -> int:
        out = ffi.new("int *")
        call(function, self.pointer, out)
        return int(out[0])

    @property
    def padding(self) -> Shape:
        return self._read()[0][0]

    @property
    def stride(self) -> Shape:
        return self._read()[0][1]

    @property
    def dilation(self) -> Shape:
        return self._read()[0][2]

    @property
    def mode(self) -> ConvolutionMode:
        return self._read()[1]

    @property
    def compute_type(self) -> DataType:
        return self._read()[2]

    @property
    def groups(self) -> int:
        return self._read_int("cudnnGetConvolutionGroupCount")

    @groups.setter
    def groups(self, groups: int) -> None:
        call("cudnnSetConvolutionGroupCount", self.pointer, groups)

    @property
    def math_type(self) -> MathType:
        return MathType(self._read_int("cudnnGetConvolutionMathType"))

    @math_type.setter
    def math_type(self, math_type: MathType) -> None:
        call("cudnnSetConvolutionMathType", self.pointer, math_type)

    def output_shape(self, x: TensorDescriptor, w: FilterDescriptor) -> Shape:
        """The shape (N, K, ...) of the forward pass's result."""
        shape = ffi.new("int[]", len(x.shape))
        descriptors = self.pointer, x.pointer, w.pointer
        call("cudnnGetConvolutionNdForwardOutputDim", *descriptors, len(shape), shape)
        return tuple(shape)

    def __repr__(self) -> str:
        return (
            f"ConvolutionDescriptor({self.padding}, {self.stride}, {self.dilation}, "
            f"mode={self.mode}, groups={self.groups}, math_type={self.math_type})"
        )
