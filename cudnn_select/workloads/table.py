"""Reads a workload from CSV, in the forms that people and spreadsheets save it."""

from __future__ import annotations

import csv
import difflib
import io
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from ..errors import ArgumentError, CudnnSelectWarning
from .fields import PARSERS, REQUIRED, FieldError, column_name, parse_layer
from .layer import Layer

LARGEST_FILE = 16 * 2**20
MOST_ROWS = 100_000
_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_HEADER_WITHIN = 50  # lines
_NEAR = 0.75
_OTHER_NAMES = {"batch": "n", "batch_size": "n", "pad": "padding", "pads": "padding", "g": "groups"}
_OTHER_NAMES |= {"precision": "dtype", "format": "layout", "act": "activation", "repeats": "count"}


def _decode(data: bytes, path: Path) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ArgumentError(f"{path} is a spreadsheet or an archive; save it as CSV")
    # A table of numbers is too little like prose for the readings to be ranked by their language.
    readings = from_bytes(data, threshold=math.inf, cp_isolation=_ENCODINGS)
    best = max(readings, key=lambda each: ("kernel" in str(each).lower(), each.encoding == "utf_8"))
    return str(best).rstrip("\x1a")


def _rows(
    text: str, separator: str, path: Path, first_line: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ArgumentError(f"{path}, line {line}: {error}") from None


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    """The index of the line that names the most columns, and the separator that shows them."""

    def known(index: int, separator: str) -> int:
        cells = lines[index][:4096].split(separator)
        return len({column_name(cell.strip().strip("\"'")) for cell in cells} & PARSERS.keys())

    places = [(i, s) for i in range(min(len(lines), _HEADER_WITHIN)) for s in _SEPARATORS]
    best = max(places, key=lambda place: known(*place), default=None)
    if best is None or known(*best) < 2:
        raise ArgumentError(
            f"{path} has no header in its first {_HEADER_WITHIN} lines; it needs the columns "
            f"{', '.join(REQUIRED)}, separated by commas, semicolons, tabs or |"
        )
    return best


def _meant(name: str, names: list[str]) -> str | None:
    """The column that a heading nearly names. Skipping that would give its default instead."""
    absent = [each for each in PARSERS if each not in names]
    words = {_OTHER_NAMES.get(word, word) for word in (name, *re.split(r"[\W_]+", name))}
    named = [each for each in absent if each in words and (len(each) > 1 or name in _OTHER_NAMES)]
    return next(iter(named or difflib.get_close_matches(name, absent, 1, _NEAR)), None)


def _columns(cells: list[str], where: str) -> list[str]:
    names = [column_name(cell) for cell in cells]
    for number, name in enumerate(names, 1):
        if name and name not in PARSERS:
            unknown = f"{where}, column {number}: {name[:60]!r} is unknown"
            if meant := _meant(name, names):
                raise ArgumentError(f"{unknown}; did you mean {meant!r}?")
            warnings.warn(f"{unknown}, and is skipped", CudnnSelectWarning, stacklevel=2)
        elif name and names.index(name) + 1 != number:
            raise ArgumentError(f"{where}, column {number}: {name!r} is there twice")
    if missing := [name for name in REQUIRED if name not in names]:
        raise ArgumentError(f"{where}: the header lacks the column {missing[0]!r}")
    return names


def _layer(names: list[str], cells: list[str], where: str) -> Layer:
    for number, cell in enumerate(cells, 1):
        if cell.strip() and (number > len(names) or not names[number - 1]):
            raise ArgumentError(f"{where}, column {number}: {cell[:60]!r} has no heading above it")
    # A file that was cut off must not pass for one with defaults.
    if lacking := [name for name in names[len(cells) :] if name in PARSERS]:
        number = names.index(lacking[0]) + 1
        raise ArgumentError(f"{where}, column {number} ({lacking[0]}): the row ends before it")
    try:
        return parse_layer(
            {name: cell for name, cell in zip(names, cells, strict=False) if name in PARSERS}
        )
    except FieldError as error:
        number = names.index(error.field) + 1
        raise ArgumentError(f"{where}, column {number} ({error.field}): {error.cause}") from None


def read_csv(path: Path) -> list[Layer]:
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise ArgumentError(f"{path} is larger than {LARGEST_FILE >> 20} MiB, the limit for a CSV")
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", _decode(data, path))
    if sum(bool(line.strip(_SEPARATORS + '" \r\n')) for line in lines) > MOST_ROWS + 1:
        raise ArgumentError(f"{path} has more than {MOST_ROWS} rows, the limit")
    start, separator = _find_header(lines, path)
    rows = _rows("".join(lines[start:]), separator, path, start + 1)
    names = _columns(next(rows)[1], f"{path}, line {start + 1}")
    layers = []
    for line, cells in rows:
        filled = [cell for cell in cells if cell.strip()]
        comment = len(filled) == 1 and filled[0].startswith("#")
        header_again = [column_name(cell.lstrip("\ufeff")) for cell in cells] == names
        if filled and not comment and not header_again:
            layers.append(_layer(names, cells, f"{path}, line {line}"))
    if not layers:
        raise ArgumentError(f"{path} has a header but no layers")
    return layers
