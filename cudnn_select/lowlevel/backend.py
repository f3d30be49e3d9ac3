"""The graph interface's one native type: a descriptor with typed attributes."""

from __future__ import annotations

from typing import Any, Self

from .backend_enums import Attr, Kind, Type
from .library import call, cudnn, ffi
from .native import Native

_CTYPES = {
    Type.HANDLE: "cudnnHandle_t[]",
    Type.BOOLEAN: "char[]",
    Type.INT64: "int64_t[]",
    Type.FLOAT: "float[]",
    Type.DOUBLE: "double[]",
    Type.CHAR: "char[]",
    Type.BACKEND_DESCRIPTOR: "void *[]",
}
_ENUM = "int[]"


class Descriptor(Native):
    """Set its attributes, finalize it, then read from it."""

    __slots__ = ("_parts",)

    def __init__(self, kind: Kind) -> None:
        out = ffi.new("void **")
        call("cudnnBackendCreateDescriptor", kind, out)
        super().__init__(out[0], cudnn().cudnnBackendDestroyDescriptor)
        self._parts: list[Native] = []  # cuDNN may go on pointing into these

    def set(self, name: Attr, type_: Type, *values: Any) -> Self:
        array = ffi.new(_CTYPES.get(type_, _ENUM), values)
        call("cudnnBackendSetAttribute", self.pointer, name, type_, len(values), array)
        return self

    def link(self, name: Attr, *parts: Native) -> Self:
        """Set an attribute that holds other descriptors, or the handle."""
        self._parts += parts
        plain = all(isinstance(part, Descriptor) for part in parts)
        type_ = Type.BACKEND_DESCRIPTOR if plain else Type.HANDLE
        return self.set(name, type_, *(part.pointer for part in parts))

    def set_text(self, name: Attr, text: str) -> Self:
        array = ffi.new("char[]", text.encode())
        call("cudnnBackendSetAttribute", self.pointer, name, Type.CHAR, len(array), array)
        return self

    def finalize(self) -> Self:
        call("cudnnBackendFinalize", self.pointer)
        return self

    def _read(self, name: Attr, type_: Type, array: Any) -> int:
        count, capacity = ffi.new("int64_t *"), len(array) if array else 0
        call("cudnnBackendGetAttribute", self.pointer, name, type_, capacity, count, array)
        return int(count[0])

    def count(self, name: Attr, type_: Type) -> int:
        return self._read(name, type_, ffi.NULL)

    def get(self, name: Attr, type_: Type, capacity: int = 1) -> list[int]:
        array = ffi.new(_CTYPES.get(type_, _ENUM), capacity)
        return list(array[0 : min(capacity, self._read(name, type_, array))])

    def get_int(self, name: Attr, type_: Type = Type.INT64) -> int:
        return self.get(name, type_)[0]

    def get_text(self, name: Attr) -> str:
        array = ffi.new("char[]", self.count(name, Type.CHAR) + 1)
        self._read(name, Type.CHAR, array)
        return str(ffi.string(array).decode())

    def children(self, name: Attr, kind: Kind, capacity: int) -> list[Descriptor]:
        """Read an attribute that holds up to `capacity` descriptors."""
        blanks = [Descriptor(kind) for _ in range(capacity)]
        if not blanks:
            return []
        array = ffi.new("void *[]", [blank.pointer for blank in blanks])
        return blanks[: self._read(name, Type.BACKEND_DESCRIPTOR, array)]
