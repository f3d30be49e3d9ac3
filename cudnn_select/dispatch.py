"""The path of every call: from arrays, through this thread's prepared calls, to a launch."""

from __future__ import annotations

import contextlib
from numbers import Real
from typing import Any

from .calls import Call, Owner, Request, ThreadCalls, per_thread
from .candidates.base import Launch
from .errors import ArgumentError, ArgumentTypeError, CudnnError, OutOfMemoryError
from .lowlevel.driver import relaxed_capture
from .runtime import arrays, capture, memory
from .runtime.arrays import Array
from .runtime.context import Context, current_context
from .runtime.cuda import cupy, refuse_if_forked


def _key(
    owner: Owner,
    device: int,
    pass_: str,
    a: Array,
    b: Array,
    bias: Array | None,
    shape: Any,
    out: Array | None,
    alpha: float,
    beta: float,
) -> object:
    # One flat tuple is the quickest to build and to hash. Only CuPy's types are ever stored.
    return (
        owner._token, device, pass_, shape, alpha, beta,
        type(a), a.shape, a.strides, a.dtype,
        type(b), b.shape, b.strides, b.dtype,
        None if bias is None else (type(bias), bias.shape, bias.strides, bias.dtype),
        None if out is None else (type(out), out.shape, out.strides, out.dtype),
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
) -> Array:
    """A call that has been seen before, on dense CuPy arrays. Anything else goes the long way.

    Every line here is paid for by every call.
    """
    try:
        state = per_thread.state
        ndarray, get_stream, allocate, get_device = state.tools
        device = get_device()
        call = state.calls[_key(owner, device, pass_, a, b, bias, shape, out, alpha, beta)]
        context, launch, workspace, form, a_size, b_size, out_size, bias_size = call.fast
        stream = get_stream(device)
        at = stream.ptr
        if not call.uses_left or (at and capture.is_capturing(at)):
            raise LookupError
        a_memory, b_memory = a.data, b.data
        if a_memory.device_id != device or b_memory.device_id != device:
            raise LookupError
        a_at, b_at, bias_at = a_memory.ptr, b_memory.ptr, 0
        if bias is not None:
            bias_at = bias.data.ptr
            if bias.data.device_id != device:
                raise LookupError
        if out is None:
            out_memory = allocate(out_size)
            out_at = out_memory.ptr
        else:
            out_memory = out.data
            out_at = out_memory.ptr
            if (
                out_memory.device_id != device
                or -out_size < out_at - a_at < a_size
                or -out_size < out_at - b_at < b_size
                or -out_size < out_at - bias_at < bias_size
            ):
                raise LookupError
        if (a_at | b_at | out_at) & 15:
            raise LookupError
        block = context.workspace(workspace, stream) if workspace else None
    except (AttributeError, LookupError, TypeError, MemoryError):
        call = None
    if call is None:
        out_memory = None
        return _run_any(owner, Request(pass_, a, b, bias, shape, out, alpha, beta))
    if at != context.stream:
        context.use_stream(at)
    try:
        launch(context, a_at, b_at, out_at, bias_at, 0 if block is None else block.ptr)
    except CudnnError as error:
        call.explain(error)
        raise
    call.uses_left -= 1
    call.recently_used = True
    setattr(owner._last, pass_, call.selection.choice)
    return ndarray(form.shape, form.dtype, out_memory, form.strides) if out is None else out


def scalar(value: Any, name: str) -> float:
    if not isinstance(value, Real):
        raise ArgumentTypeError(
            f"{name} must be a real number on the host, not {type(value).__name__}"
        )
    return float(value)


def _run_any(owner: Owner, given: Request) -> Array:
    refuse_if_forked()
    names = (*owner._names(given.pass_), "bias", "out")
    values = given.a, given.b, given.bias, given.out
    present = {i: value for i, value in enumerate(values) if i < 2 or value is not None}
    for i, value in present.items():
        arrays.require_gpu_array(value, names[i])
    alpha, beta = scalar(given.alpha, "alpha"), scalar(given.beta, "beta")
    if beta and given.out is None:
        raise ArgumentError(f"beta={beta} adds to the old values of out; pass out, or leave beta 0")
    context = current_context()
    capturing = capture.is_capturing(context.stream)
    views = {i: arrays.as_cupy(value, names[i]) for i, value in present.items()}
    for i, view in views.items():
        if view.size and (device := view.data.device_id) != context.device:
            raise ArgumentError(
                f"{names[i]} is on device {device}, but the current device is {context.device}; "
                f"make the call inside `with cupy.cuda.Device({device})`, with all arrays there"
            )
    shape = tuple(given.shape) if isinstance(given.shape, list) else given.shape
    request = Request(
        given.pass_, views[0], views[1], views.get(2), shape, views.get(3), alpha, beta
    )
    with relaxed_capture() if capturing else contextlib.nullcontext():
        if not capturing:
            capture.release_finished()
        call = _find(owner, request, context)
        if request.out is not None:
            _check_out(request.out, {names[i]: view for i, view in views.items() if i < 3})
        try:
            result = _launch(call, request, names, context, capturing)
        except (CudnnError, OutOfMemoryError) as error:
            call.explain(error)
            raise
    setattr(owner._last, given.pass_, call.selection.choice)
    for i, value in present.items():
        if value is not views[i]:
            arrays.hand_back(value)
    return result


def _find(owner: Owner, request: Request, context: Context) -> Call:
    if not hasattr(per_thread, "state"):
        per_thread.state = ThreadCalls()
    state: ThreadCalls = per_thread.state
    key = _key(owner, context.device, *request)
    try:
        call = state.calls.get(key)
    except TypeError:
        raise ArgumentTypeError(f"a shape must be a tuple of ints, not {request.shape!r}") from None
    if call is None or not call.uses_left:
        call = owner._resolve(request, (call.selection.review_after or 0) if call else 0)
        call.adopt(call.selection, request, context)
        state.keep(key, call)
    else:
        call.recently_used = True
    call.uses_left -= 1
    return call


def _check_out(out: Array, inputs: dict[str, Array]) -> None:
    if arrays.repeats_elements(out):
        raise ArgumentError("out is a broadcast view, whose elements share memory; pass a copy")
    for name, array in inputs.items():
        if arrays.overlaps(out, array):
            raise ArgumentError(f"out overlaps {name}; pass a separate array, or leave out unset")


def _launch(
    call: Call, request: Request, names: tuple[str, ...], context: Context, capturing: bool
) -> Array:
    a_form, b_form, out_form, bias_form = call.forms
    out = request.out
    target = out if out is not None and out_form.fits(out) else out_form.empty("the result")
    if not target.size:
        return target if out is None else out
    a = a_form.conform(request.a, names[0])
    b = a if request.b is request.a and a_form == b_form else b_form.conform(request.b, names[1])
    bias = None if request.bias is None else bias_form.conform(request.bias, "bias")
    if request.beta and target is not out:
        target[...] = out
    graph = capture.current_capture(context.stream) if capturing else None
    if graph:
        pairs = (a, request.a), (b, request.b), (bias, request.bias)
        graph.kept += [context, *(ours for ours, theirs in pairs if ours is not theirs)]
        graph.kept += [target] * (out is not None and target is not out)
    addresses = a.data.ptr, b.data.ptr, target.data.ptr, 0 if bias is None else bias.data.ptr
    while error := _try_launch(call.selection.launch, addresses, context, graph, request.beta):
        if (selection := call.smaller(call.selection.launch.workspace)) is None:
            raise error
        call.adopt(selection, request, context)
    if out is None:
        return target
    if target is not out:
        out[...] = target
    return out


def _try_launch(
    launch: Launch,
    addresses: tuple[int, int, int, int],
    context: Context,
    graph: capture.Capture | None,
    beta: float,
) -> Exception | None:
    """The error, if memory ran short and something smaller may be run in its place."""
    size, stream, block = launch.workspace, cupy().cuda.get_current_stream(), None
    try:
        if size:
            block = graph.workspace(size, stream.ptr) if graph else context.workspace(size, stream)
    except OutOfMemoryError as error:
        return error
    if graph:
        graph.kept.append(launch)
    try:
        launch.run(context, *addresses, 0 if block is None else block.ptr)
    except CudnnError as error:
        # Kernels load at their first launch, into memory that the workspace may just have taken.
        # With a beta, a launch that failed halfway cannot be done again.
        if beta or graph or not memory.is_scarce():
            raise
        block = None
        memory.release_spare()
        return error
    return None
