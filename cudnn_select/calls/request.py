"""A call's arguments, and what a thread keeps of a call that it has seen before."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..program.executable import Addresses
from ..runtime.arrays import Array, Form
from ..tuning.plan import Plan


class Extra(NamedTuple):
    """What few calls have. `factors` has the addresses that `factor` reads, and any numbers."""

    residual: Array | None = None
    activation: Any = None
    factor: tuple[str, str] | None = None  # the fields of a `Factor`
    factors: Addresses = ()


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


class Shortcut:
    """A plan, with the forms that it needs its two inputs, its output and its bias in.

    `smaller` gives a plan that needs less than some workspace.
    """

    __slots__ = ("forms", "plan", "short", "smaller")

    def __init__(
        self,
        plan: Plan,
        forms: tuple[Form, Form, Form, Form],
        smaller: Callable[[int], Plan | None] = lambda _: None,
    ) -> None:
        self.plan, self.forms, self.smaller = plan, forms, smaller
        self.short: tuple[Any, ...] | None = None  # all that the short path needs

    def adopt(self, plan: Plan, request: Request) -> None:
        self.plan, out, executable = plan, self.forms[2], plan.executable()
        given = request.a, request.b, request.out, request.bias, request.residual
        pairs = zip((*self.forms, out), given, strict=True)
        dense = all(array is None or form.describes(array) for form, array in pairs)
        sizes = (form.nbytes for form in self.forms)
        short = plan, executable.context, executable.run, plan.workspace, out, *sizes
        self.short = short if dense and out.nbytes and not self.forms[0].gaps else None


class Owner(Protocol):
    """A layer, or the result of its `prepare`."""

    _token: object  # stands for it in keys, without keeping it alive
    _last: threading.local  # this thread's last choice, by pass
    _changing: set[str]  # passes whose alpha or beta has been seen to change

    def _resolve(self, request: Request, calls: int) -> Shortcut: ...

    def _varies(self, request: Request) -> bool: ...
