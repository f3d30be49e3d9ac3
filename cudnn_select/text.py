"""Sizes, times and tables as plain text."""

from __future__ import annotations

from collections.abc import Sequence


def format_size(size: int | None) -> str:
    if size is None:
        return "-"
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size} B"


def format_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 0.01 else f"{seconds * 1e3:.1f} ms"


def aligned(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Columns, each pushed to the side that `sides` gives as < or >. Nothing is cut or wrapped."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, side: str, width: int) -> str:
        gap = " " * (width - cell_len(cell))
        return cell + gap if side == "<" else gap + cell

    return "\n".join("  ".join(map(padded, row, sides, widths)).rstrip() for row in rows)
