"""Turns a program's steps into launches. Nothing else in the package launches anything."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..fusion import Bias, Factor, Fusion, Residual
from ..lowlevel import driver
from ..lowlevel.cublas import Gemm
from ..lowlevel.tensor_maps import Argument
from ..problem import ALIGNMENT, OPERANDS
from ..runtime import compiler, streams
from ..runtime.context import Context, current_context
from ..runtime.memory import Block
from ..runtime.replay import Nodes, Replays
from .kernels import KernelCall, text_of
from .steps import OUT, A, B, Blas, Classic, Cudnn, Fft, Kernel, Mend, Program, Ref, Step

#: Of the program's operands. With a `Factor`, two numbers may follow.
Addresses = tuple[Any, ...]
_Launcher = Callable[[int, Addresses], None]
#: Gives the index among the addresses, and the offset, of each in turn.
_Locate = Callable[..., list[int]]

_MOST_REPLAYED = 256  # steps

# The parts of `Operands` in element.cuh.
_POINTERS, _SCALARS, _FIXED = struct.Struct("5Q"), struct.Struct("3d"), struct.Struct("5Q3d2i")


def _scalars(fusion: Fusion) -> tuple[float, float, float]:
    return fusion.alpha, fusion.bias_scale, fusion.beta


def _first_argument(step: Kernel) -> bytes:
    """With its addresses yet to be written."""
    fusion, numbers = step.fusion, step.fusion.arguments.values()
    fixed = _FIXED.pack(0, 0, 0, 0, 0, *_scalars(fusion), step.activate, step.mend)
    return fixed + struct.pack(f"{8 * len(fusion.operands)}x{len(numbers)}d", *numbers)


def _kernel(step: Kernel, context: Context, locate: _Locate) -> _Launcher:
    call, fusion = step.call, step.fusion
    function = compiler.load(text_of(step.source), call.name, call.shared, context.device)
    block, fields = array("B", _first_argument(step)), Argument(call.maps, call.packed())
    table = array("Q", (block.buffer_info()[0], fields.address))
    held = table.buffer_info()[0], table, fields
    launch_kernel, write = compiler.launcher(), _POINTERS.pack_into
    x, y, z = (*call.grid, 1, 1)[:3]
    threads, shared, biased = call.threads, call.shared, Bias in fusion
    i, di, j, dj, k, dk, n, dn = locate(step.a, step.b, step.out, step.sums)
    m, dm = locate(step.bias if biased else step.out)

    def launch(stream: int, at: Addresses) -> None:
        write(block, 0, at[i] + di, at[j] + dj, at[k] + dk, at[m] + dm if biased else 0, at[n] + dn)
        launch_kernel(function, x, y, z, threads, 1, 1, shared, stream, held[0], 0)

    more = [locate(step.place(each.name)) for each in fusion.operands]
    write_more, varies = struct.Struct(f"{len(more)}Q").pack_into, Factor in fusion
    alpha, shift, beta = _scalars(fusion)

    def launch_with_more(stream: int, at: Addresses) -> None:
        write_more(block, _FIXED.size, *[at[index] + offset for index, offset in more])
        if varies:
            first, second = at[-2:] if type(at[-1]) is float else (1, 1)
            _SCALARS.pack_into(block, _POINTERS.size, alpha * first, shift * first, beta * second)
        launch(stream, at)

    inner = launch_with_more if more or varies else launch
    places = [locate(step.place(each.buffer)) for each in call.maps]

    def launch_with_maps(stream: int, at: Addresses) -> None:
        fields.point([at[index] + offset for index, offset in places])
        inner(stream, at)

    return launch_with_maps if places else inner


def _by_role(step: Cudnn | Classic) -> tuple[Ref, ...]:
    refs = dict(zip(OPERANDS[step.pass_], (step.a, step.b, step.out), strict=True))
    return refs["x"], refs["w"], refs["y"], step.workspace


def _cudnn(step: Cudnn, context: Context, locate: _Locate) -> _Launcher:
    execute, handle = step.plan.launch, context.handle.pointer
    x, dx, w, dw, y, dy, r, dr = locate(*_by_role(step))
    if Bias not in step.fusion:
        return lambda _, at: execute(handle, (at[x] + dx, at[w] + dw, at[y] + dy, at[r] + dr))
    adds = Residual in step.fusion
    m, dm, z, dz = locate(step.bias, step.residual if adds else step.out)

    def launch(stream: int, at: Addresses) -> None:
        room, bias = at[r] + dr, at[m] + dm
        if bias % ALIGNMENT:
            streams.copy(room + step.spare, bias, step.bias_bytes, stream)
            bias = room + step.spare
        more = (bias, at[z] + dz, room) if adds else (bias, room)
        execute(handle, (at[x] + dx, at[w] + dw, at[y] + dy, *more))

    return launch


def _classic(step: Classic, context: Context, locate: _Locate) -> _Launcher:
    alpha, beta = step.fusion.alpha, step.fusion.beta
    run = functools.partial(
        step.convolution.run, step.pass_, step.algorithm, alpha=alpha, beta=beta
    )
    x, dx, w, dw, y, dy, r, dr = locate(*_by_role(step))
    return lambda _, at: run(at[x] + dx, at[w] + dw, at[y] + dy, at[r] + dr, step.room)


def _blas(step: Blas, context: Context, locate: _Locate) -> _Launcher:
    alpha, beta = step.fusion.alpha, step.fusion.beta
    gemm, handle = (
        Gemm(step.product, step.dtype, step.out_dtype, step.tf32, alpha, beta),
        context.blas,
    )
    i, di, j, dj, k, dk, r, dr = locate(step.a, step.b, step.out, step.workspace)

    def launch(stream: int, at: Addresses) -> None:
        handle.use(stream, at[r] + dr, step.room)
        gemm(handle, at[i] + di, at[j] + dj, at[k] + dk)

    return launch


def _fft(step: Fft, context: Context, locate: _Locate) -> _Launcher:
    run = step.transform.launch
    i, di, k, dk, r, dr = locate(step.a, step.out, step.workspace)
    return lambda stream, at: run(stream, at[i] + di, at[k] + dk, at[r] + dr)


_BINDERS: dict[type[Step], Callable[[Any, Context, _Locate], _Launcher]] = {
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

        def locate(*refs: Ref) -> list[int]:
            return [
                each for name, offset in refs for each in (program.operands.index(name), offset)
            ]

        self._launchers = [_BINDERS[type(step)](step, context, locate) for step in program.steps]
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
        """The same, less our own kernels' ops that hide errors, and maybe less the repair."""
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
        if type(at[-1]) is float:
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
        if graph := self._graphs.get(key := (at[:-2],)):
            first, second = at[-2:]
            for node, update, alpha, shift, beta in graph.nodes:
                _SCALARS.pack_into(
                    node.argument, _POINTERS.size, alpha * first, shift * first, beta * second
                )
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
            if isinstance(step, Kernel) and Factor in step.fusion:
                node = driver.KernelNode(stream, len(_first_argument(step)))
                nodes.append((node, *_scalars(step.fusion)))
        return nodes


def launch_kernel(call: KernelCall, a: int = 0, b: int = 0, out: int = 0) -> None:
    """Launch a kernel once, on CuPy's current stream."""
    context = current_context()
    Executable(Program((Kernel(call),)), context).launch(context.stream, (a, b, out))
