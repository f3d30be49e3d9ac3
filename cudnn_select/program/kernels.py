"""A launch of one of our own CUDA kernels, as data.

Each takes the same two arguments: `Operands`, declared in element.cuh, and a struct of numbers.
That struct starts with the kernel's tensor maps, if it has any.
"""

from __future__ import annotations

import functools
import hashlib
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..lowlevel.tensor_maps import TensorMap
from ..problem import ROLES, Problem

HEADERS = Path(__file__).parent
THREADS = 256
#: Kernels that index with 32 bits take tensors of fewer elements than this.
INDEX_LIMIT = 2**31 - 2**20


class Wide(int):
    """A field that is a ``long long``."""


_CODES: dict[type, str] = {Wide: "q", float: "d"}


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


def is_small(problem: Problem) -> bool:
    return max(map(problem.elements, ROLES)) < INDEX_LIMIT


@functools.cache
def _beside(module: str, name: str) -> Path:
    return Path(module).with_name(name)


class Source(NamedTuple):
    """A .cu file with the macros that specialise it."""

    path: Path
    dtype: str
    macros: tuple[tuple[str, int | str], ...] = ()

    @classmethod
    def beside(cls, module: str, name: str, dtype: str, /, **macros: int | str) -> Source:
        return cls(_beside(module, name), dtype, tuple(macros.items()))


@functools.cache
def text_of(source: Source) -> str:
    """One whole text, so that the cache of compiled kernels sees a change in any header."""
    defines = {source.dtype.upper(): 1, "THREADS": THREADS, **dict(source.macros)}
    head = "".join(f"#define {name} {value}\n" for name, value in defines.items())
    return head + _with_includes(source.path, set())


@functools.cache
def digest_of(source: Source) -> str:
    return hashlib.sha256(text_of(source).encode()).hexdigest()


def _with_includes(path: Path, seen: set[str]) -> str:
    def included(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        beside = path.with_name(match[1])
        return _with_includes(beside if beside.exists() else HEADERS / match[1], seen)

    return re.sub(r'(?m)^#include "(.+)"$', included, path.read_text())


def _flatten(fields: Iterable[Any]) -> Iterator[int | float]:
    for each in fields:
        if isinstance(each, int | float):
            yield each
        else:
            yield from _flatten(each)


class KernelCall(NamedTuple):
    """One launch, less its addresses and scalars. `fields` may nest, as the struct does."""

    source: Source
    name: str
    grid: tuple[int, ...]  # of one to three axes
    fields: tuple[Any, ...]
    shared: int = 0
    threads: int = THREADS
    maps: tuple[TensorMap, ...] = ()

    def packed(self) -> bytes:
        """The fields in C's layout."""
        values = list(_flatten(self.fields))
        codes = [_CODES.get(type(value), "I") for value in values]
        words = [value if type(value) in _CODES else int(value) & 0xFFFFFFFF for value in values]
        return struct.pack("".join(codes) + "0q", *words)
