"""Lists of small records by subject, for what frameworks measure beside our choices.

Each list is a file of JSON lines. A line that is torn or lost costs only measuring again.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from ...bounded import Bounded

_LARGEST_FILE = 2**20  # bytes; then it starts afresh
_UNSAVED, _MOST_UNSAVED = 16384, 1024  # subjects, and records of each

Record = dict[str, Any]


def digest(*parts: object) -> str:
    """A subject's name, from values that have a stable repr."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Ledgers:
    def __init__(self, parent: Path | None) -> None:
        self.folder = parent / "ledgers" if parent else None
        self._unsaved: Bounded[str, list[str]] = Bounded(_UNSAVED)

    def read(self, subject: str) -> list[Record]:
        """Oldest first. Readers must check each record's fields."""
        lines, records = [], []
        if self.folder:
            with contextlib.suppress(OSError), (self.folder / subject).open("rb") as file:
                lines = file.read(2 * _LARGEST_FILE).decode(errors="replace").split("\n")
        for line in filter(None, lines + (self._unsaved.get(subject) or [])):
            with contextlib.suppress(ValueError, RecursionError):
                records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict)]

    def append(self, subject: str, record: Record) -> None:
        line = json.dumps(record)
        if self.folder:
            with contextlib.suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                with (self.folder / subject).open("ab", buffering=0) as file:
                    if file.tell() > _LARGEST_FILE:
                        file.truncate(0)
                    file.write(f"\n{line}".encode())  # so that a torn line spoils only itself
                return
        self._unsaved.put(subject, [*(self._unsaved.get(subject) or ()), line][-_MOST_UNSAVED:])

    def clear(self) -> None:
        self._unsaved.clear()
        for path in self.folder.glob("[0-9a-f]" * 32) if self.folder else ():
            path.unlink(missing_ok=True)
