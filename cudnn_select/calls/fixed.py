"""The spectrum of weights that the caller says will never change."""

from __future__ import annotations

from ..errors import ArgumentError, ArgumentTypeError
from ..program.executable import Executable
from ..runtime import foreign, memory, streams
from ..runtime.arrays import Array
from ..runtime.capture import is_capturing
from ..runtime.memory import Block
from .binding import Binding, require_shape


def spectrum_of(w: Array, binding: Binding, executable: Executable) -> Block | None:
    """None if the choice has no use for one. It waits, so that any stream may read the result."""
    if binding.pass_ == "backward_filter":
        raise ArgumentError("backward_filter does not read w, so it takes no fixed_w")
    foreign.require_gpu_array(w, "fixed_w")
    with foreign.Loan() as loan:
        view, form, stream = loan.view(w, "fixed_w"), binding.forms[1], streams.current()
        require_shape(view, form.shape, "fixed_w")
        if view.dtype != form.dtype:
            raise ArgumentTypeError(f"fixed_w is {view.dtype}, but the dtype is {form.dtype}")
        if executable.program.fixed is None or is_capturing(stream):
            return None
        fixed, dense = executable.program.fixed(), form.conform(view, "fixed_w")
        spectrum = memory.allocate(fixed.size, "the kernel's spectrum")
        room = memory.allocate(fixed.first.workspace, "workspace")
        first = Executable(fixed.first, executable.context)
        first.launch(stream, (0, dense.data.ptr, spectrum.ptr, 0, room.ptr))
        streams.synchronize()
    return spectrum
