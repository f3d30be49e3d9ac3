"""Checks a call's arrays against a layer, and binds them to a problem and its selection."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import Any

from .calls import Call, Request
from .candidates.bias import bias_gradient
from .errors import ArgumentError, ArgumentTypeError, CudnnError, OutOfMemoryError, UnsupportedError
from .geometry import Geometry
from .lowlevel.native import dtype_name
from .problem import OPERANDS, Pass, Problem, Role, Shape
from .runtime.arrays import Array, Form, is_channels_last, numpy_dtype
from .runtime.context import Context
from .tuning.choice import Choice
from .tuning.selection import Selection
from .tuning.selector import Selector
from .workloads import record
from .workloads.fields import as_flags
from .workloads.layer import Layer

#: What each pass of a layer calls its two inputs.
NAMES = {
    "forward": ("x", "w"),
    "backward_data": ("dy", "w"),
    "backward_filter": ("x", "dy"),
    "backward_bias": ("dy", "dy"),
}


def common_dtype(request: Request) -> str:
    first, second = NAMES[request.pass_]
    try:
        dtype = dtype_name(request.a.dtype)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{first}: {error}; convert it with {first}.astype(...)") from None
    for name, array in ((second, request.b), ("bias", request.bias), ("out", request.out)):
        if array is not None and array.dtype != request.a.dtype:
            raise ArgumentTypeError(
                f"{name} is {array.dtype} but {first} is {dtype}; use one dtype, as in "
                f"{name}.astype({first}.dtype)"
            )
    return dtype


def require_shape(array: Array | None, shape: Shape, name: str) -> None:
    if array is not None and array.shape != shape:
        raise ArgumentError(f"{name} has shape {array.shape}, but this call needs {shape}")


def memory_order(geometry: Geometry, array: Array) -> bool:
    shape, strides = geometry.inward(array.shape), geometry.inward(array.strides)
    return is_channels_last(shape, strides, default=geometry.layout == "NHWC")


def _form(geometry: Geometry, shape: Shape, dtype: str, channels_last: bool) -> Form:
    dense = Form.dense(shape, numpy_dtype(dtype), channels_last)
    return Form(geometry.outward(shape), geometry.outward(dense.strides), dense.dtype)


def forms_of(geometry: Geometry, pass_: Pass, problem: Problem) -> tuple[Form, Form, Form, Form]:
    """The dense forms of a layer's two inputs, its output and its bias."""
    p = problem
    roles: tuple[Role, ...] = ("y", "x", "w") if geometry.swaps(pass_) else OPERANDS[p.pass_]
    a, b, out = (_form(geometry, p.shape(role), p.dtype, p.channels_last) for role in roles)
    return a, b, out, Form.dense(p.shape(p.written)[1:2], out.dtype)


@dataclass(frozen=True)
class Binding:
    """One pass of a layer on fixed shapes, with its alpha and beta."""

    geometry: Geometry
    selector: Selector
    pass_: Pass
    problem: Problem
    alpha: float
    beta: float

    @property
    def forms(self) -> tuple[Form, Form, Form, Form]:
        return forms_of(self.geometry, self.pass_, self.problem)

    def as_layer(self) -> Layer:
        described = self.geometry, self.selector.policy, self.pass_, self.problem
        return Layer.of_call(*described, alpha=self.alpha, beta=self.beta)

    def explain(self, error: BaseException) -> None:
        policy, algo = self.selector.policy, self.selector.algos[self.pass_]
        flags = f"{as_flags(self.as_layer())} --algo {algo if isinstance(algo, str) else algo.name}"
        if policy.workspace_limit is not None:
            flags += f" --workspace-limit {policy.workspace_limit}"
        error.add_note(f"To reproduce: cudnn-select explain {flags}")

    def oriented(self, selection: Selection) -> Selection:
        """The selection with a launch that takes the inputs in the layer's order."""
        if not self.geometry.swaps(self.pass_):
            return selection
        inner = selection.launch

        def run(context: Context, x: int, dy: int, out: int, bias: int, workspace: int) -> None:
            inner.run(context, dy, x, out, bias, workspace)

        return replace(selection, launch=replace(inner, run=run))

    def select(self, calls: int = 0) -> Selection:
        self._record()
        try:
            chosen = self.selector.select(self.pass_, self.problem, self.alpha, self.beta, calls)
        except (CudnnError, UnsupportedError, OutOfMemoryError) as error:
            self.explain(error)
            raise
        return self.oriented(chosen)

    def _record(self) -> None:
        if (path := record.destination()) and self.problem.n:
            seen = _recorded.setdefault(self.selector, set())
            if (self.pass_, self.problem) not in seen:
                seen.add((self.pass_, self.problem))
                record.append(path, self.as_layer())

    def _smaller(self, workspace: int) -> Selection | None:
        found = self.selector.select_smaller(
            self.pass_, self.problem, self.alpha, self.beta, workspace
        )
        return found and self.oriented(found)

    def check(self, request: Request) -> None:
        arrays = request.a, request.b, request.out, request.bias
        names = (*NAMES[self.pass_], "out", "bias")
        for array, form, name in zip(arrays, self.forms, names, strict=True):
            require_shape(array, form.shape, name)

    def call(self, selection: Selection) -> Call:
        return Call(selection, self.forms, self._smaller, self.explain)


_recorded: weakref.WeakKeyDictionary[Selector, set[object]] = weakref.WeakKeyDictionary()


def bind(geometry: Geometry, selector: Selector, pass_: Pass, request: Request) -> Binding:
    """Raises an error that names the argument if the arrays do not make a convolution."""
    dtype, a, b = common_dtype(request), request.a, request.b
    geometry.checked_shape(a.shape, NAMES[pass_][0])
    shapes: dict[str, Any] = {"x": request.shape, "w": request.shape}
    shapes |= dict(zip(NAMES[pass_], (a.shape, b.shape), strict=True))
    problem = geometry.problem(
        *(pass_, shapes["x"], shapes["w"], dtype),
        channels_last=memory_order(geometry, a),
        bias=request.bias is not None,
        scaled=request.alpha != 1,
        accumulates=request.beta != 0,
    )
    binding = Binding(geometry, selector, pass_, problem, request.alpha, request.beta)
    binding.check(request)
    return binding


def bind_bias_gradient(geometry: Geometry, request: Request) -> Call:
    dtype = common_dtype(request)
    shape = geometry.inward(geometry.checked_shape(request.a.shape, "dy"))
    require_shape(request.out, shape[1:2], "out")
    channels_last = memory_order(geometry, request.a)
    launch = bias_gradient(dtype, shape, channels_last, request.alpha, request.beta)
    dy, db = _form(geometry, shape, dtype, channels_last), Form.dense(shape[1:2], request.a.dtype)
    selection = Selection(Choice("sum", launch.workspace, None, "heuristic", ()), launch)
    return Call(selection, (dy, dy, db, db), smaller=lambda _: None, explain=lambda _: None)
