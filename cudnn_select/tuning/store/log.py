"""Small entries by subject: what the check has found, and what frameworks measure.

They are lines of JSON in a few files, so that adding one is a short write and the folder stays
bounded. A line that is torn or lost costs only measuring again.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from ...runtime.cuda import launches_block
from ...table import Table

T = TypeVar("T")

_LINE = re.compile(rb"([0-9a-f]{32}) (.+)")
_LARGEST_FILE = 2**20  # bytes; then it starts afresh
_UNSAVED, _MOST_UNSAVED = 16384, 1024  # subjects, and entries of each


def digest(*parts: object) -> str:
    """A subject's name, from values that have a stable repr."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Log:
    def __init__(self, parent: Path | None, name: str) -> None:
        self.folder = parent / name if parent else None
        self._unsaved: Table[str, list[bytes]] = Table(_UNSAVED)

    def read(self, subject: str, kind: type[T]) -> list[T]:
        """The entries that are sound, oldest first."""
        lines, entries = [], []
        if self.folder:
            with contextlib.suppress(OSError), (self.folder / subject[:2]).open("rb") as file:
                _, *rests = file.read(2 * _LARGEST_FILE).split(f"\n{subject} ".encode())
                lines = [rest.partition(b"\n")[0] for rest in rests]
        unsaved = self._unsaved.get(subject) or []
        for line in lines + [each.partition(b" ")[2] for each in unsaved]:
            with contextlib.suppress(ValueError, RecursionError):
                entries.append(msgspec.json.decode(line, type=kind))
        return entries

    def append(self, subject: str, entry: object) -> None:
        line = f"{subject} ".encode() + msgspec.json.encode(entry)
        if self.folder and not launches_block():
            with contextlib.suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                with (self.folder / subject[:2]).open("ab", buffering=0) as file:
                    if file.tell() > _LARGEST_FILE:
                        file.truncate(0)
                    file.write(b"\n" + line)  # a torn line spoils only itself
                return
        self._unsaved.put(subject, [*(self._unsaved.get(subject) or ()), line][-_MOST_UNSAVED:])

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9a-f][0-9a-f]")) if self.folder else []

    def everything(self) -> Iterator[tuple[str, object]]:
        """Each sound entry with its subject."""
        lines = list[bytes]()
        for path in self._files():
            with contextlib.suppress(OSError), path.open("rb") as file:
                lines += file.read(2 * _LARGEST_FILE).split(b"\n")
        lines += [line for unsaved in self._unsaved.held() for line in unsaved]
        for found in filter(None, map(_LINE.fullmatch, lines)):
            with contextlib.suppress(ValueError, RecursionError):
                yield found[1].decode(), msgspec.json.decode(found[2])

    def clear(self) -> None:
        self._unsaved.clear()
        for path in self._files():
            path.unlink(missing_ok=True)
