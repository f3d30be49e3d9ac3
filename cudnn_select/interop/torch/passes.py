"""The three passes of one convolution on tensors, with PyTorch's stream and allocator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...bounded import Bounded
from ...calls.prepared import Prepared
from ...conv import LAYERS
from ...errors import InstallationError, OutOfMemoryError, UnsupportedError
from ...problem import ALIGNMENT, Shape
from ...runtime.host import hosted

Tensor = torch.Tensor
NO_MEMORY = torch.cuda.OutOfMemoryError, OutOfMemoryError


class Spec(NamedTuple):
    """A convolution's shapes and geometry, in PyTorch's terms."""

    x_shape: Shape
    w_shape: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape
    groups: int
    transposed: bool
    channels_last: bool

    @property
    def memory_format(self) -> torch.memory_format:
        if not self.channels_last:
            return torch.contiguous_format
        return torch.channels_last if len(self.stride) == 2 else torch.channels_last_3d

    @property
    def geometry(self) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
        """As ``torch.convolution`` takes it."""
        return (
            self.stride,
            self.padding,
            self.dilation,
            self.transposed,
            self.output_padding,
            self.groups,
        )


def flags() -> tuple[bool, bool]:
    """Whether PyTorch is set to allow TF32 in convolutions, and to be deterministic."""
    cudnn: Any = torch.backends.cudnn
    tf32 = cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32
    return tf32, cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def is_pytorchs_to_run() -> bool:
    """Whether cuDNN is switched off, or a dispatch mode is watching, to which we are invisible."""
    return not _cudnn_enabled() or _dispatch_modes() > 0 or _is_included(_PRE_DISPATCH)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _unwrapped(name: str) -> Callable[..., Any]:
    """One of PyTorch's C functions, which take a tenth of the time of their public wrappers."""

    def missing(*_: object) -> None:
        raise InstallationError(f"PyTorch {torch.__version__} has no torch._C.{name}")

    return getattr(torch._C, name, missing)


current_stream = _unwrapped("_cuda_getCurrentRawStream")
_cudnn_enabled = _unwrapped("_get_cudnn_enabled")
_dispatch_modes = _unwrapped("_len_torch_dispatch_stack")
_is_included = _unwrapped("_dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
current_device = _unwrapped("_cuda_getDevice")
reserve = _unwrapped("_cuda_cudaCachingAllocator_raw_alloc")
free = _unwrapped("_cuda_cudaCachingAllocator_raw_delete")


def _allocate(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cuda")
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


def as_host() -> Any:
    return hosted(stream=torch.cuda.current_stream().cuda_stream, allocator=_allocate)


class Passes:
    """Runs each pass with our choice, unless it is among `theirs`."""

    def __init__(self, spec: Spec, dtype: torch.dtype, tf32: bool, deterministic: bool) -> None:
        self.spec, self.theirs = spec, frozenset[str]()
        self.dtype, self._deterministic, self._format = dtype, deterministic, spec.memory_format
        self._conv = LAYERS[len(spec.stride), spec.transposed](
            stride=spec.stride,
            padding=spec.padding,
            dilation=spec.dilation,
            output_padding=spec.output_padding,
            groups=spec.groups,
            allow_tf32=tf32,
            deterministic=deterministic,
        )
        self.y_shape = self._conv.output_shape(spec.x_shape, spec.w_shape)
        self._prepared: dict[tuple[str, bool], Prepared] = {}
        self._uses_left: dict[tuple[str, bool], int] = {}

    def dense(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous(memory_format=self._format)
        return tensor.clone() if tensor.is_neg() or tensor.data_ptr() % ALIGNMENT else tensor

    def prepared(self, pass_: str, bias: bool) -> Prepared:
        """A stopgap is kept for as many calls as a layer would keep it."""
        found = self._prepared.get(key := (pass_, bias))
        if found is None or not (found.settled or self._uses_left[key]):
            spec, order = self.spec, "NHWC" if self.spec.channels_last else "NCHW"
            with as_host():
                found = self._conv.prepare(
                    pass_, spec.x_shape, spec.w_shape, self.dtype, bias=bias, memory_order=order
                )
            self._uses_left[key], self._prepared[key] = found._review_after or 0, found
        if not found.settled:
            self._uses_left[key] = max(0, self._uses_left[key] - 1)
        return found

    def run(self, pass_: str, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        if pass_ in self.theirs or is_pytorchs_to_run():
            return self.run_theirs(pass_, a, b, bias)
        try:
            return self.run_ours(pass_, a, b, bias)
        except NO_MEMORY:
            if self._deterministic:
                raise
        except UnsupportedError:  # as with bfloat16 before Ampere
            self.theirs |= {pass_}
        return self.run_theirs(pass_, a, b, bias)  # which looks for a plan that fits

    def run_ours(self, pass_: str, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        device = a.device
        if device.index != current_device():
            with torch.cuda.device(device):
                return self.run_ours(pass_, a, b, bias)
        prepared, a, b = self.prepared(pass_, bias is not None), self.dense(a), self.dense(b)
        out = torch.empty(
            prepared.shape, dtype=self.dtype, device=device, memory_format=self._format
        )
        size = prepared.workspace
        workspace = torch.empty(size, dtype=torch.uint8, device=device) if size else None
        bias = None if bias is None else bias.resolve_neg().contiguous()
        prepared.launch(
            a.data_ptr(),
            b.data_ptr(),
            out.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
            workspace=0 if workspace is None else workspace.data_ptr(),
            stream=current_stream(device.index),
        )
        return out

    def run_theirs(self, pass_: str, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        spec = self.spec
        if pass_ == "forward":
            result = torch.convolution(a, b, bias, *spec.geometry)
        else:
            data = pass_ == "backward_data"
            shape = spec.x_shape if data else spec.w_shape
            unread = torch.empty(shape, dtype=a.dtype, device=a.device, memory_format=self._format)
            tensors, wanted = (a, unread, b) if data else (b, a, unread), [data, not data, False]
            results = torch.ops.aten.convolution_backward(*tensors, None, *spec.geometry, wanted)
            result = results[0 if data else 1]
        return result.contiguous(memory_format=self._format)


_known: Bounded[object, Passes] = Bounded(512)


def passes_for(spec: Spec, like: Tensor, selective: bool) -> Passes:
    """The shared passes under PyTorch's current flags. Only `selective` ones lose races."""
    key = spec, like.dtype, like.device, selective, *(settings := flags())
    return _known.get(key) or _known.put(key, Passes(spec, like.dtype, *settings))
