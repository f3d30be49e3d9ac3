"""Runs our CUDA kernels on the CPU, and recipes with NumPy as the inner solver."""

import ctypes
import functools
import re
import shutil
import struct
import subprocess
import tempfile
from math import prod
from pathlib import Path

import numpy as np
import pytest
from reference import blended

from cudnn_select.candidates.recipe import Copy
from cudnn_select.problem import OPERANDS, dense_strides
from cudnn_select.runtime.arrays import numpy_dtype

GUARD = 4096


@functools.cache
def _compiled(source):
    if not shutil.which("g++"):
        pytest.skip("running kernels on the CPU needs g++")
    text = source.text(headers=Path(__file__).parent / "host")
    text += "".join(f"\nEXPORT({name})" for name in re.findall(r"(?m)^KERNEL (\w+)", text))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        # A misaligned vector access is an error on the GPU, so it must be one here.
        flags = "-std=c++17 -shared -fPIC -w -fsanitize=alignment,bounds -fno-sanitize-recover"
        command = ["g++", *flags.split(), "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=text.encode(), check=True)
        return ctypes.CDLL(str(library))


def launch(call, source, other, out, bias, alpha=1, bias_scale=0, beta=0):
    operands, shape = call.arguments(alpha, bias_scale, beta)
    struct.pack_into("4Q", operands, 0, source, other, out, bias)
    sizes = (ctypes.c_int * 4)(*call.grid, call.threads, call.shared)
    assert call.shared <= 48 * 1024
    overran = getattr(_compiled(call.source), f"run_{call.name}")(operands, shape, sizes)
    assert not overran, "wrote past its shared memory"


class Memory:
    """Aligned bytes that start as NaN, between guards that are NaN too."""

    def __init__(self, size):
        self.size, self.raw = size, np.full(size + 2 * GUARD + 256, 0xFF, np.uint8)
        self.start = GUARD + -self.raw.ctypes.data % 256
        self.address = self.raw.ctypes.data + self.start

    @classmethod
    def holding(cls, array, channels_last=False):
        memory = cls(array.nbytes)
        memory.view(array.shape, array.dtype.name, channels_last)[...] = array
        return memory

    def view(self, shape, dtype, channels_last=False, offset=0):
        dtype = numpy_dtype(dtype)
        assert offset + prod(shape) * dtype.itemsize <= self.size
        strides = [
            s * dtype.itemsize for s in dense_strides(shape, channels_last and len(shape) > 1)
        ]
        return np.ndarray(shape, dtype, self.raw, self.start + offset, strides)

    def assert_guards_intact(self):
        assert (self.raw[: self.start] == 0xFF).all()
        assert (self.raw[self.start + self.size :] == 0xFF).all()


def run_chain(rewrites, problem, tensors, bias, alpha, beta):
    """`tensors` maps x, w and y to a `Memory` and an offset."""
    p = problem
    if not rewrites:
        a, b, out = (
            tensors[role][0].view(p.shape(role), p.dtype, p.channels_last, tensors[role][1])
            for role in OPERANDS[p.pass_]
        )
        assert all(offset % p.alignment == 0 for _, offset in tensors.values())
        values = bias.view((out.shape[1],), p.dtype) if p.bias else None
        assert not p.bias or values.nbytes == bias.size
        out[...] = blended(p, a, b, values, out, alpha, beta)
        return
    recipe = rewrites[0].apply(p)
    buffers = tensors | {name: (Memory(size), 0) for name, size in recipe.temporaries.items()}

    def place(ref):
        return buffers[ref.buffer][0], buffers[ref.buffer][1] + ref.offset

    for step in recipe.steps:
        if isinstance(step, Copy):
            source, out = (
                m.address + offset for m, offset in map(place, (step.source, step.target))
            )
            biases = bias.address if step.last and p.bias else 0
            launch(step.kernel, source, 0, out, biases, *step.scalars(alpha, beta))
        else:
            inner = step.problem
            scalars = alpha if inner.scaled else 1, beta if inner.accumulates else 0
            places = {role: place(ref) for role, ref in step.tensors.items()}
            run_chain(rewrites[1:], inner, places, bias, *scalars)
    for memory, _ in buffers.values():
        memory.assert_guards_intact()
