"""The transform of weights that the caller says will never change."""

from __future__ import annotations

from ..errors import ArgumentError, ArgumentTypeError
from ..program.executable import Executable
from ..runtime import foreign, memory, streams
from ..runtime.arrays import Array
from ..runtime.capture import is_capturing
from ..tuning.plan import Plan
from .binding import Binding, require_shape


def fix_weights(plan: Plan, w: Array, binding: Binding) -> None:
    """If the plan has a use for it. This waits, so that any stream may read the spectrum."""
    if binding.pass_ == "backward_filter":
        raise ArgumentError("backward_filter does not read w, so it takes no fixed_w")
    executable = plan.executable()
    foreign.require_gpu_array(w, "fixed_w")
    with foreign.Loan() as loan:
        view, form, stream = loan.view(w, "fixed_w"), binding.forms[1], streams.current()
        require_shape(view, form.shape, "fixed_w")
        if view.dtype != form.dtype:
            raise ArgumentTypeError(f"fixed_w is {view.dtype}, but the dtype is {form.dtype}")
        if executable.program.fixed is None or is_capturing(stream):
            return
        fixed, dense = executable.program.fixed(), form.conform(view, "fixed_w")
        spectrum = memory.allocate(fixed.size, "the transformed weights")
        room = memory.allocate(fixed.first.workspace, "workspace")
        first = Executable(fixed.first, executable.context)
        first.launch(stream, (0, dense.data.ptr, spectrum.ptr, 0, room.ptr))
        streams.synchronize()

    def reading_it(executable: Executable) -> Executable:
        assert executable.program.fixed
        program = executable.program.fixed().program.taking(binding.problem.fusion)
        return Executable(program, executable.context).reading(spectrum)

    plan.change(reading_it)
