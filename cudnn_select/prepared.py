"""A convolution whose choice has been made, to be run later."""

from __future__ import annotations

import threading
from typing import Any

from . import dispatch
from .binding import NAMES, Binding, common_dtype
from .calls import Call, Request
from .candidates import registry
from .candidates.base import Launch
from .candidates.bias import EmptyBatch
from .errors import ArgumentError, ArgumentTypeError, CudnnError
from .lowlevel.driver import relaxed_capture
from .lowlevel.native import Buffer, address, stream_address
from .problem import ALIGNMENT, Shape
from .runtime import capture
from .runtime.arrays import Array
from .runtime.context import Context, current_context
from .runtime.cuda import cupy
from .runtime.memory import WORKSPACE_ALIGNMENT
from .tuning.selection import Selection


class Prepared:
    """One pass on fixed shapes, made by a layer's `prepare`. Any thread may run it.

    Attributes
    ----------
    choice : Choice
    workspace : int
        Bytes that `launch` needs.
    shape : tuple of int
        Of the result.
    settled : bool
        False if the choice is a makeshift: made during graph capture, while memory was short, or
        by "adaptive" before it has tuned. Preparing again later may find a better one.
    """

    def __init__(self, binding: Binding) -> None:
        self._binding, self._token, self._last = binding, object(), threading.local()
        selection, context = binding.select(), current_context()
        self.choice, self.workspace = selection.choice, selection.launch.workspace
        self.settled = selection.review_after is None
        self.shape: Shape = binding.forms[2].shape
        self._device, self._biased = context.device, binding.problem.bias
        self._thread = threading.local()
        self._thread.ready = context, selection.launch, cupy().cuda.runtime.getDevice

    def __repr__(self) -> str:
        return f"<Prepared {self._binding.problem}: {self.choice.name}>"

    def __call__(
        self, a: Array, b: Array, bias: Array | None = None, *, out: Array | None = None
    ) -> Array:
        """Run on arrays: the pass's two inputs, in the order that the layer's method takes them."""
        binding = self._binding
        return dispatch.run(self, binding.pass_, a, b, bias, None, out, binding.alpha, binding.beta)

    def launch(
        self,
        a: Buffer,
        b: Buffer,
        out: Buffer,
        *,
        bias: Buffer = None,
        workspace: Buffer = None,
        stream: Any = None,
    ) -> None:
        """Run on device addresses, allocating nothing.

        The tensors must be dense, in the prepared memory order and aligned to 16 bytes, and
        `out` must overlap nothing. `workspace` must hold `self.workspace` bytes, aligned to 256.
        `stream` is an address or a stream object, and defaults to CuPy's current stream.
        """
        try:
            context, launch, get_device = self._thread.ready
        except AttributeError:
            context, launch, get_device = self._ready()
        if not type(a) is type(b) is type(out) is int:
            a, b, out = address(a, "a"), address(b, "b"), address(out, "out")
        if type(workspace) is not int:
            if getattr(workspace, "nbytes", self.workspace) < self.workspace:
                raise ArgumentError(f"workspace must hold {self.workspace} bytes")
            workspace = address(workspace, "workspace")
        if type(bias) is not int:
            bias = address(bias, "bias")
        if type(stream) is not int:
            stream = stream_address(stream or cupy().cuda.get_current_stream())
        if (
            (a | b | out) % ALIGNMENT
            or not (a and b and out)
            or workspace % WORKSPACE_ALIGNMENT
            or (self.workspace and not workspace)
            or bool(bias) is not self._biased
            or get_device() != self._device
        ):
            self._refuse(a, b, out, bias, workspace)
        if stream and capture.is_capturing(stream):
            capture.current_capture(stream).kept += [launch, context]
        if stream != context.stream:
            context.use_stream(stream)
        try:
            launch.run(context, a, b, out, bias, workspace)
        except CudnnError as error:
            self._binding.explain(error)
            raise

    def _refuse(self, a: int, b: int, out: int, bias: int, workspace: int) -> None:
        self._require_device()
        self._require_bias(bool(bias))
        for name, at, form in zip(
            ("a", "b", "out"), (a, b, out), self._binding.forms, strict=False
        ):
            if at % ALIGNMENT or (form.nbytes and not at):
                raise ArgumentError(f"{name} must be a device address aligned to {ALIGNMENT} bytes")
        if self.workspace and (workspace % WORKSPACE_ALIGNMENT or not workspace):
            raise ArgumentError(
                f"workspace must be {self.workspace} bytes, aligned to {WORKSPACE_ALIGNMENT}"
            )

    def _require_device(self) -> None:
        if (device := current_context().device) != self._device:
            raise ArgumentError(
                f"this was prepared on device {self._device}, not on device {device}"
            )

    def _require_bias(self, given: bool) -> None:
        if given != self._biased:
            needs = "needs a bias" if self._biased else "takes no bias"
            raise ArgumentError(f"this was prepared with bias={self._biased}, so it {needs}")

    def _ready(self) -> tuple[Context, Launch, Any]:
        """This thread's own launch of the choice."""
        if not hasattr(self._thread, "ready"):
            self._require_device()
            binding, selector = self._binding, self._binding.selector
            candidate = registry.parse(self.choice.name) if binding.problem.n else EmptyBatch()
            with relaxed_capture():
                chooser = selector.chooser(
                    binding.problem, binding.alpha, binding.beta, selector.policy
                )
                selection = binding.oriented(Selection(self.choice, chooser.prepare(candidate)))
            self._thread.ready = current_context(), selection.launch, cupy().cuda.runtime.getDevice
        ready: tuple[Context, Launch, Any] = self._thread.ready
        return ready

    def _names(self, pass_: str) -> tuple[str, str]:
        return NAMES[pass_]

    def _resolve(self, request: Request, calls: int) -> Call:
        binding = self._binding
        if (dtype := common_dtype(request)) != binding.problem.dtype:
            raise ArgumentTypeError(
                f"this was prepared for {binding.problem.dtype}, not for {dtype}"
            )
        self._require_device()
        self._require_bias(request.bias is not None)
        binding.check(request)
        return binding.call(Selection(self.choice, self._ready()[1]))
