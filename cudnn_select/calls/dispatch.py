"""The path of every call: from arrays, through this thread's shortcuts, to a launch."""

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
from ..program.executable import Addresses
from ..runtime import arrays, foreign, memory, streams
from ..runtime.arrays import Array
from ..runtime.capture import Capture, current_capture, is_capturing
from ..runtime.context import Context, ThreadState, current_context, this_thread
from ..runtime.cuda import refuse_if_forked
from ..runtime.foreign import Loan
from ..table import Table
from ..tuning.plan import Plan
from . import scalars
from .binding import NAMES
from .request import Extra, Owner, Request, Shortcut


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
    more = extra and (extra.activation, extra.factor, _layout(extra.residual))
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
    if extra is None or extra.factor is None:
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
        extra = Extra(*(given.extra or Extra())[:2], held.dtypes, held.values)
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
        shortcut = state.shortcuts.get(
            _key(owner._token, device, pass_, a, b, bias, shape, out, alpha, beta, extra)
        )
    except TypeError:  # the shape or a scalar cannot be hashed
        return None
    if shortcut is None or shortcut.short is None:
        return None
    plan, context, launch, workspace, form, a_size, b_size, out_size, bias_size = shortcut.short
    if not plan.uses_left:
        return None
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
        if extra.residual is not None:
            added = extra.residual.data
            added_at = added.ptr
            if added.device_id != device or added_at & 15 or 0 < abs(out_at - added_at) < out_size:
                return None
            addresses += (added_at,)
        addresses += extra.factors
    try:
        launch(at, addresses)
    except CudnnError as error:
        shortcut.plan.explain(error)
        raise
    plan.uses_left -= 1
    setattr(owner._last, pass_, plan.choice)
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
        shortcut = _find(owner, request, context)
        if out is not None:
            _check_out(views.pop("out"), views)
        try:
            result = _launch(shortcut, request, names, capturing)
        except (CudnnError, OutOfMemoryError) as error:
            shortcut.plan.explain(error)
            raise
    setattr(owner._last, given.pass_, shortcut.plan.choice)
    return result


def _find(owner: Owner, request: Request, context: Context) -> Shortcut:
    assert this_thread.state
    shortcuts: Table[object, Shortcut] = this_thread.state.shortcuts
    key = _key(owner._token, context.device, *request)
    try:
        shortcut = shortcuts.get(key)
    except TypeError:
        activations.parse(request.extra and request.extra.activation)
        raise ArgumentTypeError(f"a shape must be a tuple of ints, not {request.shape!r}") from None
    if shortcut is None or not shortcut.plan.uses_left:
        shortcut = owner._resolve(request, shortcut.plan.uses if shortcut else 0)
        shortcut.adopt(shortcut.plan, request)
        shortcuts.put(key, shortcut)
    shortcut.plan.uses_left -= 1
    return shortcut


def _check_out(out: Array, inputs: dict[str, Array]) -> None:
    if arrays.repeats_elements(out):
        raise ArgumentError("out is a broadcast view, whose elements share memory; pass a copy")
    for name, array in inputs.items():
        itself = name == "residual" and _layout(out) == _layout(array)
        if not (itself and out.data.ptr == array.data.ptr) and arrays.overlaps(out, array):
            raise ArgumentError(f"out overlaps {name}; pass a separate array, or leave out unset")


def _launch(shortcut: Shortcut, request: Request, names: tuple[str, ...], capturing: bool) -> Array:
    a_form, b_form, out_form, bias_form = shortcut.forms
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
        if out is not None and target is not out:
            graph.kept.append(target)
    at = a.data.ptr, b.data.ptr, target.data.ptr, 0 if bias is None else bias.data.ptr
    more: Addresses = () if added is None else (added.data.ptr,)
    once = bool(request.beta) or at[2] in more
    more += request.extra.factors if request.extra else ()
    while error := _try_launch(shortcut.plan, at, more, graph, once):
        if (plan := shortcut.smaller(shortcut.plan.workspace)) is None:
            raise error
        shortcut.adopt(plan, request)
    if out is None:
        return target
    if target is not out:
        out[...] = target
    return out


def _try_launch(
    plan: Plan, at: Addresses, more: Addresses, graph: Capture | None, once: bool
) -> Exception | None:
    """The error, if memory ran short and something smaller may be run in its place."""
    executable, size, stream, block = (
        plan.executable(),
        plan.workspace,
        streams.current_object(),
        None,
    )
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
        graph.kept += executable, plan.held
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
