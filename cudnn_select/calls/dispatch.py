"""The path of every call: from arrays, through this thread's routes, to a launch."""

from __future__ import annotations

import contextlib
from numbers import Real
from typing import Any

from .. import activations
from ..errors import (
    ArgumentError,
    ArgumentTypeError,
    CudnnError,
    OutOfMemoryError,
    UnsupportedError,
)
from ..lowlevel.driver import relaxed_capture
from ..program.executable import Addresses, Executable
from ..runtime import arrays, foreign, memory, streams
from ..runtime.arrays import Array
from ..runtime.capture import Capture, current_capture, is_capturing
from ..runtime.context import Context, ThreadState, current_context, this_thread
from ..runtime.cuda import cupy, refuse_if_forked
from ..runtime.foreign import Loan
from . import scalars
from .binding import NAMES
from .routes import Extra, Owner, Request, Route, keep


def _layout(array: Array | None) -> object:
    return None if array is None else (array.shape, array.strides, array.dtype)


def _key(
    token: object,
    device: int,
    pass_: str,
    a: Array,
    b: Array,
    bias: Array | None,
    shape: Any,
    out: Array | None,
    alpha: float,
    beta: float,
    extra: Extra | None,
) -> object:
    more = extra and (extra.activation, extra.factors is None, _layout(extra.residual))
    # One flat tuple is the quickest to build and to hash.
    return (
        token, device, pass_, shape, alpha, beta, more,
        a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype,
        None if bias is None else (bias.shape, bias.strides, bias.dtype),
        None if out is None else (out.shape, out.strides, out.dtype),
    )  # fmt: skip


def run(
    owner: Owner,
    pass_: str,
    a: Array,
    b: Array,
    bias: Array | None,
    shape: Any,
    out: Array | None,
    alpha: float,
    beta: float,
    extra: Extra | None,
) -> Array:
    if (state := this_thread.state) is not None:
        result = None
        if pass_ in owner._changing and (changed := scalars.at_once(pass_, a, alpha, beta, extra)):
            result = _short(state, owner, pass_, a, b, bias, shape, out, *changed)
        if result is None:
            result = _short(state, owner, pass_, a, b, bias, shape, out, alpha, beta, extra)
        if result is not None:
            return result
    request = Request(pass_, a, b, bias, shape, out, alpha, beta, extra)
    if extra is None or extra.factors is None:
        numbers = scalars.checked(alpha, "alpha"), scalars.checked(beta, "beta")
        if numbers[0] is None or numbers[1] is None:
            owner._changing.add(pass_)
            return _variable(owner, request, *numbers)
        request = request._replace(alpha=numbers[0], beta=numbers[1])
        if owner._varies(request):
            owner._changing.add(pass_)
            with contextlib.suppress(UnsupportedError):  # as when the limit has no room for it
                return _variable(owner, request, *numbers)
    return _long(owner, request)


def _variable(owner: Owner, given: Request, alpha: float | None, beta: float | None) -> Array:
    """A call whose scalars are in no plan. None stands for one that is an array."""
    refuse_if_forked()
    _require_out_for(given.beta, given.out)
    fixed = scalars.fixed_part(alpha, given.pass_, given.a)
    factor = given.alpha if alpha is None else alpha / fixed
    with scalars.Factors(factor, given.beta if beta is None else beta) as held:
        extra = Extra(*(given.extra or Extra())[:2], held.values)
        return run(owner, *given[:6], fixed, float(beta != 0), extra)


def _require_out_for(beta: Any, out: Array | None) -> None:
    if out is None and not (isinstance(beta, Real) and beta == 0):
        said = f"beta={beta}" if isinstance(beta, Real) else "beta"
        raise ArgumentError(f"{said} adds to the old values of out; pass out, or leave beta 0")


def _short(
    state: ThreadState,
    owner: Owner,
    pass_: str,
    a: Array,
    b: Array,
    bias: Array | None,
    shape: Any,
    out: Array | None,
    alpha: float,
    beta: float,
    extra: Extra | None,
) -> Array | None:
    """A call that has been seen before, on dense CuPy arrays; None for any other.

    Every line here is paid for by every call.
    """
    ndarray, get_stream, allocate, get_device = state.tools
    if not (
        isinstance(a, ndarray)
        and isinstance(b, ndarray)
        and (bias is None or isinstance(bias, ndarray))
        and (out is None or isinstance(out, ndarray))
        and (extra is None or extra.residual is None or isinstance(extra.residual, ndarray))
    ):
        return None
    device = get_device()
    try:
        route = state.routes.get(
            _key(owner._token, device, pass_, a, b, bias, shape, out, alpha, beta, extra)
        )
    except TypeError:  # the shape or a scalar cannot be hashed
        return None
    if route is None or route.short is None or not route.uses_left:
        return None
    context, launch, workspace, choice, form, a_size, b_size, out_size, bias_size = route.short
    stream, a_memory, b_memory = get_stream(device), a.data, b.data
    at, a_at, b_at, bias_at = stream.ptr, a_memory.ptr, b_memory.ptr, 0
    if a_memory.device_id != device or b_memory.device_id != device or (at and is_capturing(at)):
        return None
    if bias is not None:
        bias_at = bias.data.ptr
        if bias.data.device_id != device:
            return None
    try:
        out_memory = allocate(out_size) if out is None else out.data
        block = context.workspace(workspace, stream) if workspace else None
    except MemoryError:
        return None
    out_at = out_memory.ptr
    if (a_at | b_at | out_at) & 15 or (
        out is not None
        and (
            out_memory.device_id != device
            or -out_size < out_at - a_at < a_size
            or -out_size < out_at - b_at < b_size
            or -out_size < out_at - bias_at < bias_size
        )
    ):
        return None
    addresses: Addresses = a_at, b_at, out_at, bias_at, 0 if block is None else block.ptr
    if extra is not None:
        added_at = 0
        if extra.residual is not None:
            added = extra.residual.data
            added_at = added.ptr
            if added.device_id != device or added_at & 15 or 0 < abs(out_at - added_at) < out_size:
                return None
        addresses += added_at, *(extra.factors or (0, 0))
    try:
        launch(at, addresses)
    except CudnnError as error:
        route.explain(error)
        raise
    route.uses_left -= 1
    route.recently_used = True
    setattr(owner._last, pass_, choice)
    return ndarray(form.shape, form.dtype, out_memory, form.strides) if out is None else out


def _long(owner: Owner, given: Request) -> Array:
    refuse_if_forked()
    names = (*NAMES[given.pass_], "bias", "out", "residual")
    values = given.a, given.b, given.bias, given.out, given.residual
    present = {names[i]: value for i, value in enumerate(values) if i < 2 or value is not None}
    for name, value in present.items():
        foreign.require_gpu_array(value, name)
    _require_out_for(given.beta, given.out)
    context = current_context()
    capturing = is_capturing(context.stream)
    with Loan() as loan, relaxed_capture() if capturing else contextlib.nullcontext():
        views = {name: loan.view(value, name, name == "out") for name, value in present.items()}
        for name, view in views.items():
            if view.size and (device := view.data.device_id) != context.device:
                raise ArgumentError(
                    f"{name} is on device {device}, but the current device is {context.device}; "
                    f"make the call inside `with cupy.cuda.Device({device})`, with all arrays there"
                )
        shape = tuple(given.shape) if isinstance(given.shape, list) else given.shape
        a, b, bias, out, residual = map(views.get, names)
        extra = given.extra and given.extra._replace(residual=residual)
        request = given._replace(a=a, b=b, bias=bias, shape=shape, out=out, extra=extra)
        route = _find(owner, request, context)
        if out is not None:
            _check_out(views.pop("out"), views)
        try:
            result = _launch(route, request, names, capturing)
        except (CudnnError, OutOfMemoryError) as error:
            route.explain(error)
            raise
    setattr(owner._last, given.pass_, route.ready.choice)
    return result


def _find(owner: Owner, request: Request, context: Context) -> Route:
    assert this_thread.state
    routes: dict[object, Route] = this_thread.state.routes
    key = _key(owner._token, context.device, *request)
    try:
        route = routes.get(key)
    except TypeError:
        activations.parse(request.extra and request.extra.activation)
        raise ArgumentTypeError(f"a shape must be a tuple of ints, not {request.shape!r}") from None
    if route is None or not route.uses_left:
        route = owner._resolve(request, (route.ready.review_after or 0) if route else 0)
        route.adopt(route.ready, request)
        keep(routes, key, route)
    else:
        route.recently_used = True
    route.uses_left -= 1
    return route


def _check_out(out: Array, inputs: dict[str, Array]) -> None:
    if arrays.repeats_elements(out):
        raise ArgumentError("out is a broadcast view, whose elements share memory; pass a copy")
    for name, array in inputs.items():
        itself = name == "residual" and _layout(out) == _layout(array)
        if not (itself and out.data.ptr == array.data.ptr) and arrays.overlaps(out, array):
            raise ArgumentError(f"out overlaps {name}; pass a separate array, or leave out unset")


def _launch(route: Route, request: Request, names: tuple[str, ...], capturing: bool) -> Array:
    a_form, b_form, out_form, bias_form = route.forms
    out = request.out
    target = out if out is not None and out_form.fits(out) else out_form.empty("the result")
    if not target.size:
        return target if out is None else out
    a = a_form.conform(request.a, names[0])
    b = a if request.b is request.a and a_form == b_form else b_form.conform(request.b, names[1])
    bias = None if request.bias is None else bias_form.conform(request.bias, "bias")
    added = None if request.residual is None else out_form.conform(request.residual, "residual")
    if request.beta and target is not out:
        target[...] = out
    graph = current_capture(streams.current()) if capturing else None
    if graph:
        pairs = (a, request.a), (b, request.b), (bias, request.bias), (added, request.residual)
        graph.kept += [ours for ours, theirs in pairs if ours is not theirs]
        graph.kept += [target] * (out is not None and target is not out)
    at = a.data.ptr, b.data.ptr, target.data.ptr, 0 if bias is None else bias.data.ptr
    more = (
        0 if added is None else added.data.ptr,
        *((request.extra and request.extra.factors) or (0, 0)),
    )
    once = bool(request.beta) or more[0] == at[2]
    while error := _try_launch(route.ready.executable, at, more, graph, once):
        if (ready := route.smaller(route.ready.executable.program.workspace)) is None:
            raise error
        route.adopt(ready, request)
    if out is None:
        return target
    if target is not out:
        out[...] = target
    return out


def _try_launch(
    executable: Executable, at: Addresses, more: Addresses, graph: Capture | None, once: bool
) -> Exception | None:
    """The error, if memory ran short and something smaller may be run in its place."""
    size, stream, block = executable.program.workspace, cupy().cuda.get_current_stream(), None
    try:
        if size:
            block = (
                graph.workspace(size, stream.ptr)
                if graph
                else executable.context.workspace(size, stream)
            )
    except OutOfMemoryError as error:
        return error
    if graph:
        graph.kept.append(executable)
    try:
        executable.launch(stream.ptr, (*at, 0 if block is None else block.ptr, *more))
    except CudnnError as error:
        # Kernels load at their first launch, into memory that the workspace may just have taken.
        # If it reads `out`, a launch that failed halfway cannot be done again.
        if once or graph or not memory.is_scarce():
            raise
        block = None
        memory.release_spare()
        return error
    return None
