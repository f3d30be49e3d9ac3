"""Turns a program's steps into launches. Nothing else in the package launches anything."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..lowlevel import driver
from ..lowlevel.cublas import Gemm
from ..problem import ALIGNMENT, OPERANDS
from ..runtime import compiler, streams
from ..runtime.context import Context, current_context
from ..runtime.cuda import cupy
from ..runtime.memory import Block
from .epilogue import PLAIN, Epilogue
from .kernels import KernelCall, text_of
from .replay import Nodes, Replays
from .steps import OUT, A, B, Blas, Classic, Cudnn, Fft, Kernel, Mend, Program, Step

#: Of the two inputs, the output, the bias (0 for none) and the workspace. For an epilogue that has
#: a residual or is variable, also of the residual and of the factors of alpha and beta. A variable
#: one may end with two more factors, as numbers.
Addresses = tuple[Any, ...]
_Launcher = Callable[[int, Addresses], None]

_MOST_REPLAYED = 256  # steps
_NUMBERS = 8  # their place among the addresses
# These follow `Operands` in element.cuh.
_OPERANDS, _POINTERS = struct.Struct("5Q4d2i3Q"), struct.Struct("5Q")
_rescale, _SCALARS_AT = struct.Struct("3d").pack_into, _POINTERS.size


def _kernel(step: Kernel, context: Context) -> _Launcher:
    call, epilogue = step.call, step.epilogue
    function = compiler.load(text_of(step.source), call.name, call.shared, context.device)
    scalars = epilogue.alpha, epilogue.bias or 0, epilogue.beta, epilogue.slope
    activate, mend = step.activate, step.mend
    block = array("B", _OPERANDS.pack(0, 0, 0, 0, 0, *scalars, activate, mend, 0, 0, 0))
    fields = array("B", call.packed())
    table = array("Q", (block.buffer_info()[0], fields.buffer_info()[0]))
    held = table.buffer_info()[0], table, fields
    launch_kernel, write = cupy().cuda.driver.launchKernel, _POINTERS.pack_into
    x, y, z = (*call.grid, 1, 1)[:3]
    threads, shared, biased = call.threads, call.shared, epilogue.bias is not None
    i, di, j, dj, k, dk, m, dm = map(int, (*step.a, *step.b, *step.out, *step.bias))
    n, dn = map(int, step.sums)

    def launch(stream: int, at: Addresses) -> None:
        write(block, 0, at[i] + di, at[j] + dj, at[k] + dk, at[m] + dm if biased else 0, at[n] + dn)
        launch_kernel(function, x, y, z, threads, 1, 1, shared, stream, held[0], 0)

    alpha, shift, beta, slope = scalars
    variable, write_all = epilogue.variable, _OPERANDS.pack_into

    def launch_with_more(stream: int, at: Addresses) -> None:
        first, second = (variable and at[_NUMBERS:]) or (1, 1)
        write_all(
            block, 0, at[i] + di, at[j] + dj, at[k] + dk, at[m] + dm if biased else 0, at[n] + dn,
            alpha * first, shift * first, beta * second, slope, activate, mend,
            at[5] + dk, at[6], at[7],
        )  # fmt: skip
        launch_kernel(function, x, y, z, threads, 1, 1, shared, stream, held[0], 0)

    return launch_with_more if epilogue.residual or variable else launch


def _by_role(step: Cudnn | Classic) -> Iterator[int]:
    """The buffer and the offset of x, w, y and the workspace."""
    refs = dict(zip(OPERANDS[step.pass_], (step.a, step.b, step.out), strict=True))
    return map(int, (*refs["x"], *refs["w"], *refs["y"], *step.workspace))


def _cudnn(step: Cudnn, context: Context) -> _Launcher:
    execute, handle = step.plan.launch, context.handle.pointer
    x, dx, w, dw, y, dy, r, dr = _by_role(step)
    if step.epilogue.bias is None:
        return lambda _, at: execute(handle, (at[x] + dx, at[w] + dw, at[y] + dy, at[r] + dr))
    m, dm, dz, adds = *map(int, (*step.bias, step.out.offset)), step.epilogue.residual

    def launch(stream: int, at: Addresses) -> None:
        room, bias = at[r] + dr, at[m] + dm
        if bias % ALIGNMENT:
            streams.copy(room + step.spare, bias, step.bias_bytes, stream)
            bias = room + step.spare
        more = (bias, at[5] + dz, room) if adds else (bias, room)
        execute(handle, (at[x] + dx, at[w] + dw, at[y] + dy, *more))

    return launch


def _classic(step: Classic, context: Context) -> _Launcher:
    alpha, beta = step.epilogue[:2]
    run = functools.partial(
        step.convolution.run, step.pass_, step.algorithm, alpha=alpha, beta=beta
    )
    x, dx, w, dw, y, dy, r, dr = _by_role(step)
    return lambda _, at: run(at[x] + dx, at[w] + dw, at[y] + dy, at[r] + dr, step.room)


def _blas(step: Blas, context: Context) -> _Launcher:
    alpha, beta = step.epilogue[:2]
    gemm, handle = (
        Gemm(step.product, step.dtype, step.out_dtype, step.tf32, alpha, beta),
        context.blas,
    )
    i, di, j, dj, k, dk, r, dr = map(int, (*step.a, *step.b, *step.out, *step.workspace))

    def launch(stream: int, at: Addresses) -> None:
        handle.use(stream, at[r] + dr, step.room)
        gemm(handle, at[i] + di, at[j] + dj, at[k] + dk)

    return launch


def _fft(step: Fft, context: Context) -> _Launcher:
    run = step.transform.launch
    i, di, k, dk, r, dr = map(int, (*step.a, *step.out, *step.workspace))
    return lambda stream, at: run(stream, at[i] + di, at[k] + dk, at[r] + dr)


_BINDERS: dict[type[Step], Callable[[Any, Context], _Launcher]] = {
    Kernel: _kernel,
    Mend: _kernel,
    Cudnn: _cudnn,
    Classic: _classic,
    Blas: _blas,
    Fft: _fft,
}


class Executable:
    """A program with its kernels loaded, for the thread that holds `context`.

    Making one raises UnsupportedError if a kernel does not compile.
    """

    __slots__ = ("__weakref__", "_graphs", "_launchers", "_replays", "context", "program")

    def __init__(
        self,
        program: Program,
        context: Context,
        *,
        replay: bool = False,
        sightings: int | None = None,
    ) -> None:
        self.program, self.context = program, context
        self._launchers = [_BINDERS[type(step)](step, context) for step in program.steps]
        self._replays = (
            Replays(sightings) if replay and len(program.steps) <= _MOST_REPLAYED else None
        )
        self._graphs = self._replays.graphs if self._replays else {}

    def swapped(self) -> Executable:
        """The same, with its two inputs the other way round."""
        program = replace(self.program, steps=self.program.placed(B, A, OUT))
        return Executable(program, self.context, replay=bool(self._replays))

    def reading(self, block: Block) -> Executable:
        """The same, with `block` in the place of its second input."""

        def redirected(launcher: _Launcher) -> _Launcher:
            return lambda stream, at: launcher(stream, (at[0], block.ptr, *at[2:]))

        other = Executable(self.program, self.context, replay=True)
        other._launchers = [
            launcher if isinstance(step, Mend) else redirected(launcher)
            for step, launcher in zip(self.program.steps, other._launchers, strict=True)
        ]
        return other

    def linear(self, *, mend: bool) -> Executable:
        """The same, but for the activation in our own kernels, and maybe for the repair."""
        steps = tuple(
            replace(step, activate=False, mend=mend) if isinstance(step, Kernel) else step
            for step in self.program.steps
        )
        return Executable(replace(self.program, steps=steps), self.context)

    def launch(self, stream: int, at: Addresses) -> None:
        """Queue each step. This is the only way into a stream that is being captured."""
        if stream != self.context.stream:
            self.context.use_stream(stream)
        for launcher in self._launchers:
            launcher(stream, at)

    def run(self, stream: int, at: Addresses) -> None:
        """`launch`, or one launch of a CUDA graph if these addresses have kept coming back."""
        if len(at) > _NUMBERS:
            return self._run_with_numbers(stream, at)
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

    def _run_with_numbers(self, stream: int, at: Addresses) -> None:
        """One graph serves all numbers: each run writes its own into the kernels' nodes."""
        if graph := self._graphs.get(key := (at[:_NUMBERS],)):
            first, second = at[_NUMBERS:]
            for node, update, alpha, shift, beta in graph.nodes:
                _rescale(node.argument, _SCALARS_AT, alpha * first, shift * first, beta * second)
                update()
            graph.launch(graph.address, stream)
            return
        self.launch(stream, at)
        if self._replays and self._replays.is_due(key):
            self._replays.record(key, lambda private, _: self._capture(private, at), self.context)

    def _capture(self, stream: int, at: Addresses) -> Nodes:
        self.context.use_stream(stream)
        nodes = []
        for step, launcher in zip(self.program.steps, self._launchers, strict=True):
            launcher(stream, at)
            if (e := step.epilogue).variable:
                node = driver.KernelNode(stream, _OPERANDS.size)
                nodes.append((node, e.alpha, e.bias or 0, e.beta))
        return nodes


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
