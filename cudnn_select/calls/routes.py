"""The route of a call that has been seen before, and each thread's bounded store of them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..runtime.arrays import Array, Form
from ..tuning.audition import Ready

#: Routes that one thread keeps. A plan holds about 200 KiB of host memory.
MOST_ROUTES = 1024


class Extra(NamedTuple):
    """What few calls have. `factors` scale alpha and beta: two pointers, and maybe two numbers."""

    residual: Array | None = None
    activation: Any = None
    factors: tuple[float, ...] | None = None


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
    extra: Extra | None

    @property
    def residual(self) -> Array | None:
        return self.extra and self.extra.residual


@dataclass(slots=True, eq=False)
class Route:
    """A choice, with the forms that it needs its two inputs, its output and its bias in."""

    ready: Ready
    forms: tuple[Form, Form, Form, Form]
    smaller: Callable[[int], Ready | None] = lambda _: None  # needs less than this workspace
    explain: Callable[[BaseException], None] = lambda _: None  # adds the way to reproduce an error
    short: tuple[Any, ...] | None = field(init=False, default=None)  # all that the short path needs
    uses_left: int = field(init=False, default=0)
    recently_used: bool = field(init=False, default=False)

    def adopt(self, ready: Ready, request: Request) -> None:
        self.ready, self.uses_left = ready, ready.review_after or -1
        given = request.a, request.b, request.out, request.bias, request.residual
        pairs = zip((*self.forms, self.forms[2]), given, strict=True)
        dense = all(array is None or form.describes(array) for form, array in pairs)
        out, executable = self.forms[2], ready.executable
        sizes = (form.nbytes for form in self.forms)
        short = executable.context, executable.run, executable.program.workspace, ready.choice, out
        self.short = (*short, *sizes) if dense and out.nbytes else None


class Owner(Protocol):
    """A layer, or the result of its `prepare`."""

    _token: object  # stands for it in keys, without keeping it alive
    _last: threading.local  # this thread's last choice, by pass
    _changing: set[str]  # passes whose alpha or beta has been seen to change

    def _resolve(self, request: Request, calls: int) -> Route: ...

    def _varies(self, request: Request) -> bool: ...


def keep(routes: dict[object, Route], key: object, route: Route) -> None:
    """Make room by dropping the oldest route that has not been used since it was last oldest."""
    while key not in routes and len(routes) >= MOST_ROUTES:
        oldest = routes.pop(oldest_key := next(iter(routes)))
        if oldest.recently_used:
            oldest.recently_used = False
            routes[oldest_key] = oldest
    routes[key] = route
