"""A convolution whose choice has been made, to be run later."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from ..activations import argument
from ..errors import ArgumentError, ArgumentTypeError
from ..fusion import Bias, Residual
from ..lowlevel.native import Buffer, address, stream_address
from ..problem import ALIGNMENT, Shape
from ..program.executable import Addresses
from ..runtime import streams
from ..runtime.arrays import Array
from ..runtime.context import current_context, this_thread
from ..runtime.foreign import require_as_stored
from ..runtime.memory import WORKSPACE_ALIGNMENT
from . import dispatch, scalars
from .binding import Binding, common_dtype
from .fixed import fix_weights
from .request import Extra, Request, Shortcut

_NAMES = "a", "b", "out", "bias"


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
        False if the choice is a stopgap: made during graph capture, while memory was short, or
        by "adaptive" before it has tuned. Preparing again later may find a better one.
    """

    def __init__(
        self, binding: Binding, factors: Mapping[str, Array], fixed_w: Array | None = None
    ) -> None:
        self._binding, self._token, self._last = binding, object(), threading.local()
        self._changing: set[str] = set()
        self._plan = plan = binding.choose()
        if fixed_w is not None:
            fix_weights(plan, fixed_w, binding)
        self.choice, self.workspace, self.settled = plan.choice, plan.workspace, plan.uses < 0
        self.shape: Shape = binding.forms[2].shape
        plan.lasting(-1).held = factors
        self._device, fusion = current_context().device, binding.problem.fusion
        self._biased, self._adds = Bias in fusion, Residual in fusion
        self._scalars = fusion.alpha, fusion.beta
        self._activation = argument(fusion.activation.name, fusion.activation.slope)
        dtypes, self._pointers = scalars.described(factors, self._device)
        self._factor = dtypes if factors else None

    def __repr__(self) -> str:
        return f"<Prepared {self._binding.problem}: {self.choice.name}>"

    def __call__(
        self,
        a: Array,
        b: Array,
        bias: Array | None = None,
        *,
        out: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        """Run on arrays: the pass's two inputs, in the order that the layer's method takes them."""
        (alpha, beta), extra = self._scalars, None
        if residual is not None or self._activation or self._pointers:
            extra = Extra(residual, self._activation, self._factor, self._pointers)
        return dispatch.run(self, self._binding.pass_, a, b, bias, None, out, alpha, beta, extra)

    def launch(
        self,
        a: Buffer,
        b: Buffer,
        out: Buffer,
        *,
        bias: Buffer = None,
        residual: Buffer = None,
        workspace: Buffer = None,
        stream: Any = None,
    ) -> None:
        """Run on device addresses, allocating nothing.

        The tensors must be dense, in the prepared memory order and aligned to 16 bytes, and
        `out` must overlap nothing, though it may be `residual`.
        `workspace` must hold `self.workspace` bytes, aligned to 256.
        `stream` is an address or a stream object, and defaults to CuPy's current stream.
        """
        state = this_thread.state
        if not type(a) is type(b) is type(out) is int:
            a, b, out = map(self._address, (a, b, out), range(3))
        if type(workspace) is not int:
            if getattr(workspace, "nbytes", self.workspace) < self.workspace:
                raise ArgumentError(f"workspace must hold {self.workspace} bytes")
            workspace = address(workspace, "workspace")
        if type(bias) is not int:
            bias = self._address(bias, 3)
        if type(stream) is not int:
            stream = stream_address(stream or streams.current())
        if (
            (a | b | out) % ALIGNMENT
            or not (a and b and out)
            or workspace % WORKSPACE_ALIGNMENT
            or (self.workspace and not workspace)
            or bool(bias) is not self._biased
            or state is None
            or state.tools[3]() != self._device
        ):
            self._refuse(a, b, out, bias, workspace)
        at: Addresses = a, b, out, bias, workspace
        if residual is not None or self._adds:
            at += (self._residual_address(residual, out),)
        self._plan.launch(stream, at + self._pointers)

    def _residual_address(self, residual: Buffer, out: int) -> int:
        at = self._address(residual, 2, "residual")
        self._require("residual", bool(at), self._adds)
        if at % ALIGNMENT or (at and 0 < abs(at - out) < self._binding.forms[2].nbytes):
            raise ArgumentError(
                f"residual must be aligned to {ALIGNMENT} bytes, and be out or not overlap it"
            )
        return at

    def _address(self, buffer: Buffer, place: int, name: str = "") -> int:
        name, size = name or _NAMES[place], self._binding.forms[place].nbytes
        if buffer is not None and not isinstance(buffer, int):
            require_as_stored(buffer, name, name == "out")
            if getattr(buffer, "nbytes", size) < size:
                raise ArgumentError(f"{name} holds {buffer.nbytes} bytes, and must hold {size}")
        return address(buffer, name)

    def _refuse(self, a: int, b: int, out: int, bias: int, workspace: int) -> None:
        self._require_device()
        self._require("bias", bool(bias), self._biased)
        for name, at, form in zip(_NAMES, (a, b, out), self._binding.forms, strict=False):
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

    def _require(self, name: str, given: bool, wanted: bool) -> None:
        if given != wanted:
            needs = f"needs a {name}" if wanted else f"takes no {name}"
            raise ArgumentError(f"this was prepared with {name}={wanted}, so it {needs}")

    def _varies(self, request: Request) -> bool:
        return False

    def _resolve(self, request: Request, calls: int) -> Shortcut:
        binding = self._binding
        if (dtype := common_dtype(request)) != binding.problem.dtype:
            raise ArgumentTypeError(
                f"this was prepared for {binding.problem.dtype}, not for {dtype}"
            )
        self._require_device()
        self._require("bias", request.bias is not None, self._biased)
        self._require("residual", request.residual is not None, self._adds)
        for name, array, form in zip(
            _NAMES[2:], (request.out, request.bias), binding.forms[2:], strict=True
        ):
            if array is not None and array.dtype != form.dtype:
                raise ArgumentTypeError(
                    f"this was prepared for {name} in {form.dtype}, not {array.dtype}; see `mixed`"
                )
        binding.check(request)
        return binding.shortcut(self._plan)
