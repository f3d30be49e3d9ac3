"""The rows of a comparison as a table, CSV or JSON, and the verdict on them."""

from __future__ import annotations

import csv
import io
import json
import statistics
from collections.abc import Sequence
from typing import Any

from ..text import aligned, format_size, format_time
from ..workloads.fields import spreadsheet_text
from .comparison import METHODS, Row

_FIGURES = ("name", "workspace", "time", "host_time", "tflops", "gbps", "error")
_GAINS_SHOWN = 5


def as_json(rows: Sequence[Row]) -> str:
    return json.dumps([row.to_json() for row in rows], indent=1)


def _wrong(row: Row, method: str) -> str | None:
    wrong = (row.figures(method) or {}).get("wrong_first")
    return wrong and f"WRONG: cuDNN's first choice, {wrong['name']}: {wrong['reason']}"


def _barred(row: Row) -> str | None:
    if not (row.barred and row.barred.time):
        return None
    gain = (row.time("timed") or 0) / row.barred.time
    return f"--allow-transforms would be {gain:.2f}x as fast, with {row.barred.choice.name}"


def as_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    columns = [f"{method}_{figure}" for method in METHODS for figure in _FIGURES]
    columns += "speedup", "within_noise", "errors", "barred"
    writer.writerow(["name", "pass", "count", *columns])
    for row in rows:
        figures = [(row.figures(m) or {}).get(figure) for m in METHODS for figure in _FIGURES]
        remarks = [*row.errors.items(), *((m, _wrong(row, m)) for m in METHODS)]
        errors = "; ".join(f"{method}: {remark}" for method, remark in remarks if remark)
        head = spreadsheet_text(row.layer.name), row.pass_, row.layer.count
        writer.writerow([*head, *figures, row.speedup, row.within_noise, errors, _barred(row)])
    return text.getvalue().rstrip("\n")


def _name(row: Row) -> str:
    return f"{row.layer.name} (x{row.layer.count})" if row.layer.count > 1 else row.layer.name


def as_choices(rows: Sequence[Row]) -> str:
    """The table when nothing was timed."""
    lines = [("layer", "pass", "workspace", "heuristic choice (precompiled engines only)")]
    for row in rows:
        found = row.results["heuristic"].choice if row.results else None
        outcome = found.name if found else f"cannot run: {row.errors['layer']}"
        lines.append(
            (_name(row), row.pass_, format_size(found.workspace if found else None), outcome)
        )
        if wrong := _wrong(row, "heuristic"):
            lines.append(("", "", "", wrong))
    return aligned(lines, "<<><")


def _cells(figures: dict[str, Any], timed: float | None) -> tuple[str, ...]:
    time, size = figures["time"], format_size(figures["workspace"])
    rates = (f"{figures['tflops']:.1f}", f"{figures['gbps']:.0f}") if time else ("-", "-")
    ratio = f"{time / timed:.2f}x" if time and timed else "-"
    return format_time(time), ratio, *rates, size, figures["name"]


def as_table(rows: Sequence[Row]) -> str:
    lines = [("layer", "method", "time", "of timed", "TFLOP/s", "GB/s", "workspace", "choice")]
    for row in rows:
        outcomes = []
        for method, label in ({"layer": ""} | METHODS).items():
            if figures := row.figures(method):
                outcomes.append((label, *_cells(figures, row.time("timed"))))
                if wrong := _wrong(row, method):
                    outcomes.append((*[""] * 6, wrong))
            elif method in row.errors:
                outcomes.append((label, *[""] * 5, f"cannot run: {row.errors[method]}"))
        if barred := _barred(row):
            outcomes.append((*[""] * 6, barred))
        labels = [_name(row), f"  {row.pass_}", *[""] * len(outcomes)]
        outcomes += [("",) * 7] * (2 - len(outcomes))
        lines += [(label, *outcome) for label, outcome in zip(labels, outcomes, strict=False)]  # type: ignore[misc]
    return aligned(lines, "<<>>>>><")


def _total(rows: Sequence[Row], method: str) -> float:
    return sum(row.layer.count * (row.time(method) or 0) for row in rows)


def _totals(rows: Sequence[Row]) -> str:
    lines = []
    for method, label in METHODS.items():
        if ran := [row for row in rows if row.time(method)]:
            total, timed = _total(ran, method), _total(ran, "timed")
            gain = f"timed is {total / timed:.2f}x as fast" if method != "timed" else ""
            partial = f", on the {len(ran)} that it ran" * (len(ran) < len(rows))
            lines.append((f"  {label}", format_time(total), gain + partial))
    return aligned(lines, "<><")


def _gains(rows: Sequence[Row]) -> str:
    def saved(row: Row) -> float:
        return _total([row], "heuristic") - _total([row], "timed")

    lines = [
        (f"  {_name(row)}", row.pass_, f"{row.speedup:.2f}x", f"saves {format_time(saved(row))}")
        for row in sorted(rows, key=saved, reverse=True)[:_GAINS_SHOWN]
    ]
    return aligned(lines, "<<><")


def _listed(rows: Sequence[Row]) -> str:
    names = [f"{row.layer.name} {row.pass_}" for row in rows]
    return ", ".join(names[:_GAINS_SHOWN]) + f" and {len(names) - _GAINS_SHOWN} more" * (
        len(names) > _GAINS_SHOWN
    )


def verdict(rows: Sequence[Row]) -> str:
    parts = []
    if timed := [row for row in rows if row.time("timed")]:
        parts.append(
            f"Total device time of {len(timed)} passes, weighted by count:\n{_totals(timed)}"
        )
    if paired := [row for row in timed if row.speedup]:
        mean = statistics.geometric_mean(row.speedup or 1 for row in paired)
        level = [row for row in paired if row.within_noise]
        faster = [row for row in paired if not row.within_noise and (row.speedup or 1) > 1]
        slower = [row for row in paired if not row.within_noise and (row.speedup or 1) < 1]
        parts.append(
            f"Against the heuristic, timed is faster on {len(faster)}, within noise on "
            f"{len(level)} "
            f"and slower on {len(slower)}; geometric mean {mean:.2f}x."
        )
        parts += [f"Largest gains:\n{_gains(faster)}"] if faster else []
        parts += [f"Within noise: {_listed(level)}."] if level else []
        parts += [f"Slower on the device: {_listed(slower)}."] if slower else []
    if barred := [row for row in rows if row.barred]:
        parts.append(f"A transform would be faster, under --allow-transforms: {_listed(barred)}.")
    if failed := [row for row in rows if row.failed]:
        parts.append(f"Could not run: {_listed(failed)}.")
    return "\n".join(parts)
