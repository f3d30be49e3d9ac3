"""A cache as one JSON document. An import holds one search at a time, beside the file's text."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ...errors import ArgumentError
from ...runtime.files import read_at_most
from .format1 import FORMAT, Entry, LaterReleaseError, check_format

_LARGEST = 2**30
_Subject = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]


def entry_text(entry: Entry) -> str:
    """JSON with one candidate a line."""
    data = entry.to_json()
    rows = ",\n".join(f"  {json.dumps(trial)}" for trial in data.pop("ranking"))
    head = "".join(f" {json.dumps(name)}: {json.dumps(value)},\n" for name, value in data.items())
    return f'{{\n{head} "ranking": [\n{rows}\n ]\n}}'


def export_text(entries: Iterable[Entry], log: Iterable[tuple[str, object]]) -> str:
    searches, lines = ",\n".join(map(entry_text, entries)), ",\n".join(map(json.dumps, log))
    return f'{{"format": {FORMAT}, "entries": [\n{searches}\n], "log": [\n{lines}\n]}}\n'


class _Head(msgspec.Struct):
    format: Any = None


class _Document(msgspec.Struct):
    entries: list[msgspec.Raw]
    log: list[tuple[_Subject, Any]] = []


class Export:
    """Making one raises ArgumentError unless the whole file is sound."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._where = ""
        try:
            self._document = _read(Path(path))
            for _ in self.entries():
                pass
        except MemoryError:
            raise ArgumentError(f"cannot import {path}: there is too little memory") from None
        except RecursionError:
            raise ArgumentError(f"cannot import {path}: it is nested too deeply") from None
        except (OSError, ValueError, TypeError) as error:
            raise ArgumentError(f"cannot import {path}{self._where}: {error}") from error
        self.log, self.count = self._document.log, len(self._document.entries)

    def entries(self) -> Iterator[Entry]:
        for number, text in enumerate(self._document.entries, 1):
            self._where = f", entry {number}"
            with contextlib.suppress(LaterReleaseError):
                yield Entry.from_json(msgspec.json.decode(text))


def _read(path: Path) -> _Document:
    data = read_at_most(path, _LARGEST)
    text = data.decode(json.detect_encoding(data))
    del data
    check_format(msgspec.structs.asdict(msgspec.json.decode(text, type=_Head)))
    return msgspec.json.decode(text, type=_Document)
