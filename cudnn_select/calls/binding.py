"""Checks a call's arrays against a layer, and binds them to a problem and its choice."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from ..candidates.rewrites.blocks import Blocks
from ..errors import (
    ArgumentError,
    ArgumentTypeError,
    CudnnError,
    OutOfMemoryError,
    UnsupportedError,
)
from ..fusion import Factor, Fusion, Pitch
from ..geometry import Geometry
from ..lowlevel.native import dtype_name
from ..problem import OPERANDS, Pass, Problem, Role, Shape
from ..program.bias import bias_gradient
from ..program.executable import Executable
from ..runtime.arrays import Array, Form, is_channels_last, numpy_dtype
from ..tuning.algo import SEARCHING
from ..tuning.modes import Tuner
from ..tuning.plan import Plan
from ..workloads import record
from ..workloads.fields import as_flags
from ..workloads.layer import Layer
from .request import Extra, Request, Shortcut

#: What each pass of a layer calls its two inputs.
NAMES = {
    "forward": ("x", "w"),
    "backward_data": ("dy", "w"),
    "backward_filter": ("x", "dy"),
    "backward_bias": ("dy", "dy"),
}


def is_wide(request: Request, name: str) -> bool:
    """Whether the bias, or the result of a gradient of parameters, is float32 beside 16 bits."""
    sums = request.pass_ in ("backward_filter", "backward_bias")
    array = request.bias if name == "bias" else request.out if name == "out" and sums else None
    return array is not None and array.dtype == "float32" and request.a.dtype.itemsize == 2


def common_dtype(request: Request) -> str:
    first, second = NAMES[request.pass_]
    try:
        dtype = dtype_name(request.a.dtype)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{first}: {error}; convert it with {first}.astype(...)") from None
    others = {second: request.b, "bias": request.bias, "out": request.out}
    for name, array in (others | {"residual": request.residual}).items():
        if array is not None and array.dtype != request.a.dtype and not is_wide(request, name):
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


def _form(geometry: Geometry, shape: Shape, whole: Shape, dtype: str, channels_last: bool) -> Form:
    """Of a tensor that is, or is a slice of, a dense one of shape `whole`."""
    dense = Form.dense(whole, numpy_dtype(dtype), channels_last)
    gaps = dense.nbytes - prod(shape) * dense.dtype.itemsize
    return Form(geometry.outward(shape), geometry.outward(dense.strides), dense.dtype, gaps)


def forms_of(geometry: Geometry, pass_: Pass, problem: Problem) -> tuple[Form, Form, Form, Form]:
    """The dense forms of a layer's two inputs, its output and its bias."""
    p = problem
    roles: tuple[Role, ...] = ("y", "x", "w") if geometry.swaps(pass_) else OPERANDS[p.pass_]
    a, b, out = (
        _form(geometry, p.shape(role), p.shape_in_memory(role), p.dtype_of(role), p.channels_last)
        for role in roles
    )
    return a, b, out, Form.dense(p.shape(p.written)[1:2], numpy_dtype(p.bias_dtype))


@dataclass(frozen=True)
class Binding:
    """One pass of a layer on fixed shapes."""

    geometry: Geometry
    tuner: Tuner
    pass_: Pass
    problem: Problem

    @classmethod
    def of(
        cls,
        geometry: Geometry,
        tuner: Tuner,
        pass_: Pass,
        shapes: tuple[Any, Any],
        dtype: str,
        channels_last: bool,
        fusion: Fusion,
    ) -> Binding:
        problem = geometry.problem(
            pass_, *shapes, dtype, channels_last=channels_last, fusion=fusion
        )
        return cls(geometry, tuner, pass_, problem)

    @cached_property
    def forms(self) -> tuple[Form, Form, Form, Form]:
        return forms_of(self.geometry, self.pass_, self.problem)

    def as_layer(self) -> Layer:
        return Layer.of_call(self.geometry, self.tuner.policy, self.pass_, self.problem)

    def explain(self, error: BaseException) -> None:
        policy, algo = self.tuner.policy, self.tuner.algos[self.pass_]
        flags = f"{as_flags(self.as_layer())} --algo {algo if isinstance(algo, str) else algo.name}"
        if policy.workspace_limit is not None:
            flags += f" --workspace-limit {policy.workspace_limit}"
        error.add_note(f"To reproduce: cudnn-select explain {flags}")

    def _adapted(self, plan: Plan) -> Plan:
        """The plan, taking the inputs in the layer's order."""
        if self.geometry.swaps(self.pass_):
            plan.change(Executable.swapped)
        plan.explain = self.explain
        return plan

    def choose(self, calls: int = 0) -> Plan:
        self._record()
        try:
            return self._adapted(self.tuner.choose(self.pass_, self.problem, calls))
        except (CudnnError, UnsupportedError, OutOfMemoryError) as error:
            self.explain(error)
            raise

    def _record(self) -> None:
        if (path := record.destination()) and self.problem.n:
            seen = _recorded.setdefault(self.tuner, set())
            if (self.pass_, self.problem) not in seen:
                seen.add((self.pass_, self.problem))
                record.append(path, self.as_layer())

    def _smaller(self, workspace: int) -> Plan | None:
        found = self.tuner.choose_smaller(self.pass_, self.problem, workspace)
        return found and self._adapted(found)

    def check(self, request: Request) -> None:
        arrays = request.a, request.b, request.out, request.bias
        names = (*NAMES[self.pass_], "out", "bias")
        for array, form, name in zip(arrays, self.forms, names, strict=True):
            require_shape(array, form.shape, name)
        require_shape(request.residual, self.forms[2].shape, "residual")

    def shortcut(self, plan: Plan) -> Shortcut:
        return Shortcut(plan, self.forms, self._smaller)


_recorded: weakref.WeakKeyDictionary[Tuner, set[object]] = weakref.WeakKeyDictionary()


def _fusion(request: Request) -> Fusion:
    residual, activation, factor, _ = request.extra or Extra()
    return Fusion.of(
        request.alpha,
        request.beta,
        bias=request.bias is not None,
        residual=residual is not None,
        activation=activation,
        factor=Factor(*factor) if factor else None,
        wide_bias=is_wide(request, "bias"),
        wide=is_wide(request, "out"),
    )


def bind(geometry: Geometry, tuner: Tuner, pass_: Pass, request: Request) -> Binding:
    """Raises an error that names the argument if the arrays do not make a convolution."""
    dtype, a, b = common_dtype(request), request.a, request.b
    geometry.checked_shape(a.shape, NAMES[pass_][0])
    given = dict(zip(NAMES[pass_], (a.shape, b.shape), strict=True))
    shapes = given.get("x", request.shape), given.get("w", request.shape)
    order = memory_order(geometry, a)
    binding = Binding.of(geometry, tuner, pass_, shapes, dtype, order, _fusion(request))
    binding.check(request)
    return _reading_in_place(binding, a) or binding


def _reading_in_place(binding: Binding, x: Array) -> Binding | None:
    """The same pass with a `Pitch`, if x is a slice of channels that may not need a copy."""
    p, policy = binding.problem, binding.tuner.policy
    channels = binding.geometry.inward(x.strides)[-1] // x.dtype.itemsize
    algo = binding.tuner.algos[binding.pass_]
    if isinstance(algo, str):
        # Else the copy would only move into the workspace, where a limit may leave it no room.
        is_free = policy.workspace_limit is None and not policy.deterministic
        may_gain = is_free and algo in (*SEARCHING, "instant")
    else:
        may_gain = any(isinstance(each, Blocks) for each in algo.rewrites)
    if channels <= p.c or not may_gain:
        return None
    sliced = replace(binding, problem=p.replace(fusion=Fusion(p.fusion.store, (Pitch(channels),))))
    is_able = binding.pass_ == "forward" and any(Blocks.propose(sliced.problem))
    return sliced if is_able and sliced.forms[0].fits(x) else None


def bind_bias_gradient(geometry: Geometry, request: Request) -> Shortcut:
    dtype = common_dtype(request)
    shape = geometry.inward(geometry.checked_shape(request.a.shape, "dy"))
    require_shape(request.out, shape[1:2], "out")
    channels_last = memory_order(geometry, request.a)
    out_dtype = "float32" if is_wide(request, "out") else dtype
    program = bias_gradient(dtype, out_dtype, shape, channels_last, _fusion(request))
    dy = _form(geometry, shape, shape, dtype, channels_last)
    db = Form.dense(shape[1:2], numpy_dtype(out_dtype))
    return Shortcut(Plan.of("sum", lambda: program), (dy, dy, db, db))
