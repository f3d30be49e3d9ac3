"""Compiles and launches our own CUDA kernels.

Each takes the same two arguments: `Operands`, declared in element.cuh, and a struct of integers.
"""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InstallationError, OutOfMemoryError
from ..lowlevel.installation import INSTALL_HINT
from . import once
from .cuda import cupy

HEADERS = Path(__file__).parent
THREADS = 256
#: Kernels that index with 32 bits take tensors of fewer elements than this.
INDEX_LIMIT = 2**31 - 2**20

_POINTERS = struct.Struct("4Q")
_OPERANDS = struct.Struct("4Q3d")


class Wide(int):
    """A field that is a ``long long``."""


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of a `Divisor`, which divides numbers below 2**31 by multiplying."""
    shift = (value - 1).bit_length()
    return value, (2**32 * (2**shift - value)) // value + 1, shift


def widest_vector(itemsize: int, alignment: int, *counts: int) -> int:
    """The most elements that one aligned access can move, if it must divide all of `counts`."""
    width = max(1, min(16, alignment) // itemsize)
    while any(count % width for count in counts):
        width //= 2
    return width


@dataclass(frozen=True)
class Source:
    """A .cu file with the macros that specialise it."""

    path: Path
    dtype: str
    macros: tuple[tuple[str, int], ...] = ()

    def text(self, headers: Path = HEADERS) -> str:
        """One whole text, so that CuPy's kernel cache sees a change in any header."""
        defines = {self.dtype.upper(): 1, "THREADS": THREADS, **dict(self.macros)}
        head = "".join(f"#define {name} {value}\n" for name, value in defines.items())
        return head + _with_includes(self.path, [headers, HEADERS, self.path.parent])


def _with_includes(path: Path, folders: list[Path]) -> str:
    def included(match: re.Match[str]) -> str:
        found = next(folder / match[1] for folder in folders if (folder / match[1]).exists())
        return _with_includes(found, folders)

    return re.sub(r'(?m)^#include "(.+)"$', included, path.read_text())


@functools.cache
def _module(source: Source, device: int) -> Any:
    module = cupy().RawModule(code=source.text(), options=("--std=c++17",))
    try:
        module.compile()
    except (OSError, RuntimeError) as error:
        if "OUT_OF_MEMORY" in str(error):
            raise OutOfMemoryError("the GPU has no room to load a kernel") from error
        if "nvrtc" not in str(error).lower():
            raise
        raise InstallationError(f"cannot compile kernels: {error}\n{INSTALL_HINT}") from error
    return module


@functools.cache
def _function(source: Source, name: str, device: int) -> Any:
    with once.setting_up():
        return _module(source, device).get_function(name).kernel


def _flatten(fields: Iterable[Any]) -> Iterator[int]:
    for field in fields:
        if isinstance(field, int):
            yield field
        else:
            yield from _flatten(field)


#: Takes the stream, then the addresses of the input, the other input, the output and the bias.
Launcher = Callable[[int, int, int, int, int], None]


@dataclass(frozen=True)
class KernelCall:
    """One launch, less its addresses and scalars. `fields` may nest, as the struct does."""

    source: Source
    name: str
    grid: tuple[int, int]
    fields: tuple[Any, ...]
    shared: int = 0
    threads: int = THREADS

    def arguments(self, alpha: float, bias_scale: float, beta: float) -> tuple[Any, Any]:
        """The two arguments in C's layout, with null addresses."""
        values = list(_flatten(self.fields))
        layout = "".join("q" if isinstance(value, Wide) else "I" for value in values) + "0q"
        words = [value if isinstance(value, Wide) else value & 0xFFFFFFFF for value in values]
        operands = _OPERANDS.pack(0, 0, 0, 0, alpha, bias_scale, beta)
        return (
            ctypes.create_string_buffer(operands),
            ctypes.create_string_buffer(struct.pack(layout, *words)),
        )

    def bind(self, alpha: float = 1, bias_scale: float = 0, beta: float = 0) -> Launcher:
        """Compile if need be, and return what launches it. That serves one thread."""
        cuda = cupy().cuda
        function = _function(self.source, self.name, cuda.runtime.getDevice()).ptr
        operands, shape = self.arguments(alpha, bias_scale, beta)
        table = (ctypes.c_void_p * 2)(ctypes.addressof(operands), ctypes.addressof(shape))
        launch_kernel, write, at = cuda.driver.launchKernel, _POINTERS.pack_into, ctypes.addressof
        (across, down), threads, shared = self.grid, self.threads, self.shared
        held = table, shape

        def launch(stream: int, source: int, other: int, out: int, bias: int) -> None:
            write(operands, 0, source, other, out, bias)
            launch_kernel(function, across, down, 1, threads, 1, 1, shared, stream, at(held[0]), 0)

        return launch
