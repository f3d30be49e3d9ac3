"""Prepared calls, and each thread's bounded store of them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .runtime.arrays import Array, Form
from .runtime.context import Context
from .runtime.cuda import cupy
from .tuning.selection import Selection

#: Prepared calls that one thread keeps. A plan holds about 200 KiB of host memory.
MOST_CALLS = 1024


class Request(NamedTuple):
    """A call's arguments. `shape` is that of the result, where the inputs leave it open."""

    pass_: str
    a: Array
    b: Array
    bias: Array | None
    shape: Any
    out: Array | None
    alpha: float
    beta: float


@dataclass(slots=True, eq=False)
class Call:
    """A selection, with the forms that it needs its two inputs, its output and its bias in."""

    selection: Selection
    forms: tuple[Form, Form, Form, Form]
    smaller: Callable[[int], Selection | None]  # something that needs less than this workspace
    explain: Callable[[BaseException], None]  # adds the way to reproduce an error
    fast: tuple[Any, ...] | None = field(init=False, default=None)
    uses_left: int = field(init=False, default=0)
    recently_used: bool = field(init=False, default=False)

    def adopt(self, selection: Selection, request: Request, context: Context) -> None:
        self.selection, self.uses_left = selection, selection.review_after or -1
        given = request.a, request.b, request.out, request.bias
        pairs = zip(self.forms, given, strict=True)
        dense = all(array is None or form.describes(array) for form, array in pairs)
        out, launch = self.forms[2], selection.launch
        sizes = (form.nbytes for form in self.forms)
        fast = context, launch.run, launch.workspace, out, *sizes
        self.fast = fast if dense and out.nbytes else None


class Owner(Protocol):
    """A layer, or the result of its `prepare`."""

    _token: object  # stands for it in keys, without keeping it alive
    _last: threading.local  # this thread's last choice, by pass

    def _names(self, pass_: str) -> tuple[str, str]: ...

    def _resolve(self, request: Request, calls: int) -> Call: ...


class ThreadCalls:
    """One thread's prepared calls, and the parts of CuPy that each call needs."""

    def __init__(self) -> None:
        cp = cupy()
        self.calls: dict[object, Call] = {}
        runtime = cp.cuda.runtime
        self.tools = cp.ndarray, cp.cuda.get_current_stream, cp.cuda.alloc, runtime.getDevice

    def keep(self, key: object, call: Call) -> None:
        """Make room by dropping the oldest call that has not been used since it was last oldest."""
        while key not in self.calls and len(self.calls) >= MOST_CALLS:
            oldest = self.calls.pop(oldest_key := next(iter(self.calls)))
            if oldest.recently_used:
                oldest.recently_used = False
                self.calls[oldest_key] = oldest
        self.calls[key] = call


per_thread = threading.local()
os.register_at_fork(after_in_child=lambda: vars(per_thread).clear())
