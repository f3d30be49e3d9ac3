"""Turns a program's steps into launches. Nothing else in the package launches anything."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..lowlevel.cublas import Gemm
from ..problem import OPERANDS
from ..runtime import compiler
from ..runtime.context import Context, current_context
from ..runtime.cuda import cupy
from .epilogue import PLAIN, Epilogue
from .kernels import KernelCall, text_of
from .replay import Replays
from .steps import OUT, A, B, Blas, Classic, Cudnn, Kernel, Program, Step

#: Of the two inputs, the output, the bias (0 for none) and the workspace.
Addresses = tuple[int, int, int, int, int]
_Launcher = Callable[[int, Addresses], None]

_MOST_REPLAYED = 256  # steps
_POINTERS = struct.Struct("4Q")
_OPERANDS = struct.Struct("4Q3d")


def _kernel(step: Kernel, context: Context) -> _Launcher:
    call, (alpha, beta, bias) = step.call, step.epilogue
    function = compiler.load(text_of(call.source), call.name, call.shared, context.device)
    operands = array("B", _OPERANDS.pack(0, 0, 0, 0, alpha, bias or 0, beta))
    fields = array("B", call.packed())
    table = array("Q", (operands.buffer_info()[0], fields.buffer_info()[0]))
    held = table.buffer_info()[0], table, fields
    launch_kernel, write = cupy().cuda.driver.launchKernel, _POINTERS.pack_into
    x, y, z = (*call.grid, 1, 1)[:3]
    threads, shared, biased = call.threads, call.shared, bias is not None
    i, di, j, dj, k, dk = map(int, (*step.a, *step.b, *step.out))

    def launch(stream: int, at: Addresses) -> None:
        write(operands, 0, at[i] + di, at[j] + dj, at[k] + dk, at[3] if biased else 0)
        launch_kernel(function, x, y, z, threads, 1, 1, shared, stream, held[0], 0)

    return launch


def _by_role(step: Cudnn | Classic) -> Iterator[int]:
    """The buffer and the offset of x, w, y and the workspace."""
    refs = dict(zip(OPERANDS[step.pass_], (step.a, step.b, step.out), strict=True))
    return map(int, (*refs["x"], *refs["w"], *refs["y"], *step.workspace))


def _cudnn(step: Cudnn, context: Context) -> _Launcher:
    execute, handle = step.plan.launch, context.handle.pointer
    x, dx, w, dw, y, dy, r, dr = _by_role(step)
    return lambda _, at: execute(handle, (at[x] + dx, at[w] + dw, at[y] + dy, at[r] + dr))


def _classic(step: Classic, context: Context) -> _Launcher:
    alpha, beta, _ = step.epilogue
    run = functools.partial(
        step.convolution.run, step.pass_, step.algorithm, alpha=alpha, beta=beta
    )
    x, dx, w, dw, y, dy, r, dr = _by_role(step)
    return lambda _, at: run(at[x] + dx, at[w] + dw, at[y] + dy, at[r] + dr, step.room)


def _blas(step: Blas, context: Context) -> _Launcher:
    alpha, beta, _ = step.epilogue
    gemm, handle = (
        Gemm(step.product, step.dtype, step.out_dtype, step.tf32, alpha, beta),
        context.blas,
    )
    i, di, j, dj, k, dk, r, dr = map(int, (*step.a, *step.b, *step.out, *step.workspace))

    def launch(stream: int, at: Addresses) -> None:
        handle.use(stream, at[r] + dr, step.room)
        gemm(handle, at[i] + di, at[j] + dj, at[k] + dk)

    return launch


_BINDERS: dict[type[Step], Callable[[Any, Context], _Launcher]] = {
    Kernel: _kernel,
    Cudnn: _cudnn,
    Classic: _classic,
    Blas: _blas,
}


class Executable:
    """A program with its kernels loaded, for the thread that holds `context`.

    Making one raises UnsupportedError if a kernel does not compile.
    """

    __slots__ = ("__weakref__", "_graphs", "_launchers", "_replays", "context", "program")

    def __init__(self, program: Program, context: Context, *, replay: bool = False) -> None:
        self.program, self.context = program, context
        self._launchers = [_BINDERS[type(step)](step, context) for step in program.steps]
        self._replays = Replays() if replay and len(program.steps) <= _MOST_REPLAYED else None
        self._graphs = self._replays.graphs if self._replays else {}

    def swapped(self) -> Executable:
        """The same, with its two inputs the other way round."""
        program = replace(self.program, steps=self.program.placed(B, A, OUT))
        return Executable(program, self.context, replay=bool(self._replays))

    def launch(self, stream: int, at: Addresses) -> None:
        """Queue each step. This is the only way into a stream that is being captured."""
        if stream != self.context.stream:
            self.context.use_stream(stream)
        for launcher in self._launchers:
            launcher(stream, at)

    def run(self, stream: int, at: Addresses) -> None:
        """`launch`, or one launch of a CUDA graph if these addresses have kept coming back."""
        if self._graphs and (graph := self._graphs.get(at)):
            graph.launch(graph.address, stream)
            return
        context = self.context  # `launch` again, since a call costs as much as these lines
        if stream != context.stream:
            context.use_stream(stream)
        for launcher in self._launchers:
            launcher(stream, at)
        if self._replays and self._replays.is_due(at):
            self._replays.record(at, self.launch, context)


def launch_kernel(
    call: KernelCall,
    a: int = 0,
    b: int = 0,
    out: int = 0,
    bias: int = 0,
    epilogue: Epilogue = PLAIN,
) -> None:
    """Launch a kernel once, on CuPy's current stream."""
    context, step = current_context(), Kernel(call, epilogue=epilogue._replace(bias=1.0))
    _kernel(step, context)(context.stream, (a, b, out, bias, 0))
