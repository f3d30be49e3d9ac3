"""A machine with no GPU that runs the shipped path, from a layer's call to each launch.

The real cuDNN ranks engines and builds their plans, for the bundled profile. Only what needs a GPU
is replaced: CuPy by host memory, NVRTC by g++ on our kernels' own source, and the running of a plan
or a matrix product by NumPy. Timings are scripted.
"""

import contextlib
import ctypes
import functools
import gc
import hashlib
import os
import re
import shutil
import subprocess
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from reference import activated, convolve

from cudnn_select import errors, lowlevel
from cudnn_select.candidates.cudnn import engine
from cudnn_select.candidates.direct.dense import solver as dense
from cudnn_select.candidates.fft import solver as fft
from cudnn_select.lowlevel import driver
from cudnn_select.problem import OPERANDS, Problem
from cudnn_select.program import executable, kernels
from cudnn_select.runtime import capture, compiler, context, cuda, hardware, memory, once, replay
from cudnn_select.tuning.cache import shared_cache
from cudnn_select.tuning.checking import reference
from cudnn_select.tuning.search import timer

from . import cupy

FOLDER = Path(__file__).parent
BUILT = FOLDER.parents[1] / ".pytest_cache" / "kernels"
# A misaligned vector access is an error on the GPU, so it must be one here.
FLAGS = (
    "-std=c++17 -shared -fPIC -w -fno-gnu-unique -fsanitize=alignment,bounds -fno-sanitize-recover"
)


@functools.cache
def compiled(text, capability):
    real, ours = ((each / "intrinsics.cuh").read_text() for each in (kernels.HEADERS, FOLDER))
    text = text.replace(real, ours)
    text += "".join(f"\nEXPORT({name})" for name in re.findall(r"(?m)^KERNEL (\w+)", text))
    library = BUILT / f"{hashlib.sha1(text.encode()).hexdigest()}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = ["g++", *FLAGS.split(), "-x", "c++", "-", "-o", partial]
        if (done := subprocess.run(command, input=text, text=True, capture_output=True)).returncode:
            return done.stderr
        partial.rename(library)
    return bytes(library)


class Profile(lowlevel.DeviceProfile):
    """In a handle's place."""

    pointer = property(lambda self: self)

    def _set_stream(self, stream):
        assert stream or not cupy.state.captures, "cuDNN refuses the default stream in a capture"
        self._stream = stream

    stream = property(lambda self: getattr(self, "_stream", 0), _set_stream)


class Graph(lowlevel.Graph):
    def __init__(self, target, pass_, x, w, y, **stated):
        super().__init__(target, pass_, x, w, y, **stated)
        geometry = x.shape[2:], w.shape[2:], stated["stride"], stated["padding"], stated["dilation"]
        mirrored = stated["mode"] == lowlevel.ConvolutionMode.CONVOLUTION
        channels, groups = (x.shape[1], w.shape[0]), x.shape[1] // w.shape[1]
        self.problem = Problem(
            pass_, x.shape[0], *channels, *geometry, groups, x.dtype, mirrored=mirrored
        )
        self.specs, self.scalars = (x, w, y), (stated["alpha"], stated["beta"])
        self.added = list(filter(None, (stated.get("bias"), stated.get("residual"))))
        self.activation = stated.get("activation")


class Plan(lowlevel.Plan):
    def __init__(self, graph, config):
        super().__init__(graph, config)
        self.graph, self.config = graph, config

    def launch(self, handle, addresses):
        p, machine = self.graph.problem, Machine.running
        seconds = machine.seconds(self.config, p)
        cupy.submit(handle.stream, lambda: self._compute(p, addresses), str(self.config), seconds)

    def _compute(self, p, addresses):
        arrays = {}
        for role, spec, at in zip("xwy", self.graph.specs, addresses, strict=False):
            assert at % spec.alignment == 0
            arrays[role] = cupy.view(at, spec.shape, spec.dtype, spec.strides)
        added = list(zip(self.graph.added, addresses[3:-1], strict=True))
        assert not any(at % spec.alignment for spec, at in added)
        added = [cupy.view(at, s.shape, s.dtype, s.strides).astype(float) for s, at in added]
        ctypes.memset(addresses[-1], 0x7F, self.workspace_size)
        a, b, out = (arrays[role] for role in OPERANDS[p.pass_])
        (alpha, beta), fault = self.graph.scalars, Machine.running.fault(self.config, p)
        with np.errstate(all="ignore"):
            result = (fault or convolve)(p, a, b)
            result = alpha * result + (beta * out.astype(float) if beta else 0) + sum(added)
            result = activated(result, self.graph.activation)
            swallows = self.graph.activation and Machine.running.swallows_nan
            out[...] = np.nan_to_num(result) if swallows else result


class Blas:
    def use(self, stream, workspace, size):
        self.stream, self.workspace = stream, (workspace, size)


def gemm(product, dtype, out_dtype, tf32, alpha, beta):
    def matrix(at, steps, rows, columns, dtype):
        shape = product.batches, rows, columns
        return cupy.view(at, shape, dtype, (steps.batch, steps.row, steps.column))

    @np.errstate(all="ignore")
    def compute(workspace, a, b, out):
        ctypes.memset(workspace[0], 0x7F, workspace[1])
        left = matrix(a, product.a, product.m, product.k, dtype).astype(float)
        right = matrix(b, product.b, product.k, product.n, dtype).astype(float)
        result = matrix(out, product.out, product.m, product.n, out_dtype)
        result[...] = alpha * left @ right + (beta * result.astype(float) if beta else 0)

    return lambda blas, *at: cupy.submit(
        blas.stream, functools.partial(compute, blas.workspace, *at), "gemm", 3e-5
    )


class Transform:
    workspace_size = 512

    def __init__(self, shape, batch, dtype, inverse):
        self.shape, self.dtype, self.inverse = (batch, *shape), np.dtype(dtype), inverse

    def launch(self, stream, source, target, workspace):
        cupy.submit(stream, lambda: self._compute(source, target, workspace), "fft", 1e-5)

    def _compute(self, source, target, workspace):
        ctypes.memset(workspace, 0x7F, self.workspace_size)
        real, (*rest, last), axes = self.dtype.kind == "f", self.shape, range(1, len(self.shape))
        forms = [
            (self.shape, self.dtype),
            ((*rest, last // 2 + 1 if real else last), np.result_type(self.dtype, 1j)),
        ]
        given, wanted = (
            cupy.view(at, *form)
            for at, form in zip((source, target), forms[:: -1 if self.inverse else 1], strict=True)
        )
        function = getattr(np.fft, "i" * self.inverse + "r" * real + "fftn")
        with np.errstate(all="ignore"):
            wanted[...] = function(
                given, self.shape[1:], axes, "forward" if self.inverse else "backward"
            )
        if self.inverse:
            given[...] = np.nan


class Machine:
    """Tests replace `seconds` and `fault`, and read `launched` and `timed`."""

    running = None
    swallows_nan = False  # in a fused activation

    def __init__(self):
        self.cupy, self.launched, self.timed, self.now = cupy, cupy.launched, [], 0.0

    def leave_free(self, size):
        gc.collect()  # else what earlier tests dropped could make room at any time
        cupy.state.limit = cupy.state.used + size

    def seconds(self, config, problem):
        return 2e-5 + 1e-7 * config.engine

    def fault(self, config, problem):
        """What an engine computes in place of `reference.convolve`, if it is to be wrong."""

    def timing(self, work, repeats=1):
        with cupy.only_timed() as queued:
            work()
        self.timed.append([name for name, _ in queued])
        seconds = sum(each for _, each in queued)
        self.now += 1e-3 + repeats * seconds
        return timer.Timing(seconds, 5e-6 * len(queued))

    def burst(self, work, expected, seconds, most):
        repeats = max(1, min(most, round(seconds / expected.cost)))
        return timer.Burst(self.timing(work, repeats), self.now, repeats)


class Watch:
    def __init__(self, graph):
        self.finished = lambda: graph() is None


def _forget():
    """Nothing that one machine has found out holds for another."""
    hardware.hardware_of.cache_clear()
    shared_cache().clear()


@contextlib.contextmanager
def running():
    if not shutil.which("g++"):
        pytest.skip("running kernels on the CPU needs g++")
    machine = Machine()
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, value in (
            (Machine, "running", machine),
            (cuda, "_module", cupy),
            (driver, "call", lambda *_: None),
            (driver, "KernelNode", cupy.KernelNode),
            (capture, "capture_of", cupy.capture_of),
            (capture, "GraphWatch", Watch),
            (capture, "_captures", {}),
            (capture, "_watcher", None),
            (replay, "_recorded", deque()),
            (memory, "_own_pool", cupy.cuda.MemoryPool),
            (context, "Handle", Profile.bundled),
            (context, "BlasHandle", Blas),
            (context, "_idle", []),
            (context, "_all", []),
            (context.this_thread, "lease", None),
            (context.this_thread, "state", None),
            (compiler, "_compiled", compiled),
            (compiler, "_options", lambda _: ((), True)),
            (compiler, "_file", lambda *_: None),
            (compiler, "_ready", set()),
            (compiler, "_module", functools.cache(compiler._module.__wrapped__)),
            (compiler, "load", functools.cache(compiler.load.__wrapped__)),
            (
                cupy,
                "kernel_seconds",
                dict.fromkeys(("expand", "contract", "outer", "stencil"), 4e-5),
            ),
            (dense, "has_wgmma", lambda _: False),  # which is not emulated
            (engine, "Graph", Graph),
            (engine, "Plan", Plan),
            (executable, "Gemm", gemm),
            (fft, "Transform", Transform),
            (fft, "_recent", fft._Recent()),
            (reference, "_SAMPLES", (32, 96)),
            (timer, "first_call", machine.timing),
            (timer, "burst", machine.burst),
            (once, "clock", lambda: machine.now),
            (errors, "_warned", set()),
        ):
            patch.setattr(owner, name, value)
        cupy.reset()
        _forget()
        try:
            yield machine
        finally:
            with capture.LOCK:
                capture._captures.clear()
            for owner in filter(None, (each() for each, _ in replay._recorded)):
                owner.graphs.clear()
            if watcher := capture._watcher:
                watcher.join()
            _forget()
    assert not cupy.overruns
