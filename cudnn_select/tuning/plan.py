"""A choice that is ready to run, under layers, `Prepared`, filters and PyTorch alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from ..errors import CudnnError
from ..lowlevel.driver import relaxed_capture
from ..program.executable import Addresses, Executable
from ..program.steps import Program
from ..runtime.capture import current_capture, is_capturing
from ..runtime.context import current_context, this_thread
from .choice import Choice

#: Calls that a stopgap serves before we see whether memory has come free.
RETRY_AFTER = 1000


class Countdown:
    """Whoever uses it counts `uses_left` down, and at 0 chooses again. Below 0 it is final."""

    uses = uses_left = -1

    def lasting(self, uses: int) -> Self:
        self.uses = self.uses_left = uses
        return self


class Plan(Countdown):
    """Any thread may launch it. `build` makes the executable of the thread that calls it."""

    def __init__(
        self, choice: Choice, executable: Executable, build: Callable[[], Executable]
    ) -> None:
        self.choice, self.workspace, self._build = choice, executable.program.workspace, build
        # By the state that a thread holds, which outlives the thread.
        self._executables = {this_thread.state: executable}
        #: Whether it was chosen during a capture, or while memory was short.
        self.is_stopgap = False
        #: Adds the way to reproduce an error.
        self.explain: Callable[[BaseException], None] = lambda _: None
        #: What its launches read, and no caller owns.
        self.held: object = None

    @classmethod
    def of(cls, name: str, program: Callable[[], Program], sightings: int | None = None) -> Plan:
        """For work that leaves nothing to choose."""

        def build() -> Executable:
            return Executable(program(), current_context(), replay=True, sightings=sightings)

        with relaxed_capture():
            executable = build()
        return cls(
            Choice(name, executable.program.workspace, None, "heuristic", ()), executable, build
        )

    def for_now(self, uses: int = RETRY_AFTER) -> Self:
        self.is_stopgap = True
        return self.lasting(uses)

    def change(self, change: Callable[[Executable], Executable]) -> None:
        """Have every thread run what `change` makes of its executable. Call it before sharing."""
        build, executable = self._build, change(self.executable())
        self._build, self.workspace = lambda: change(build()), executable.program.workspace
        self._executables = {this_thread.state: executable}

    def executable(self) -> Executable:
        """This thread's own."""
        if this_thread.state not in self._executables:
            with relaxed_capture():
                executable = self._build()
            self._executables.setdefault(this_thread.state, executable)
        return self._executables[this_thread.state]

    def launch(self, stream: int, at: Addresses) -> None:
        executable = self._executables.get(this_thread.state) or self.executable()
        try:
            if stream and is_capturing(stream):
                current_capture(stream).kept += executable, self.held
                executable.launch(stream, at)
            else:
                executable.run(stream, at)
        except CudnnError as error:
            self.explain(error)
            raise
