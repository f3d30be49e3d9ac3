"""The compare command."""

from __future__ import annotations

import functools
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..errors import NoDeviceError
from ..lowlevel.library import version_text
from ..runtime.context import current_context
from . import comparison, offline, report
from .options import ProfileFlag, Rules, WorkloadFlags, with_shared_flags
from .output import Status, require_writable, say, work_through
from .plot import draw, new_figure
from .trace import write_trace


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


@with_shared_flags
def compare(
    flags: WorkloadFlags,
    rules: Rules,
    format: Annotated[Format, typer.Option(help="Of standard output.")] = Format.table,
    plot: Annotated[Path | None, typer.Option(help="Draw it as .png, .svg or .pdf.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace of the runs.")] = None,
    device_profile: ProfileFlag = None,
) -> None:
    """Time classic Get, classic Find, the graph heuristic and our timed choice on each layer."""
    jobs = flags.jobs(rules)
    require_writable(plot)
    require_writable(trace)
    if plot:
        new_figure(plot)
    profile = offline.profile_to_use(device_profile)
    if profile and (plot or trace):
        raise NoDeviceError("--plot and --trace show timings, which need a GPU")
    work = functools.partial(comparison.measure, rules=rules)
    if profile:
        work = functools.partial(comparison.predict, rules=rules, profile=profile)
    gpu = profile.name if profile else current_context().hardware.name
    kinds = sorted({f"{layer.dtype} {layer.memory_order}" for layer, _ in jobs})
    tf32 = ", TF32 allowed" if any(layer.allow_tf32 for layer, _ in jobs) else ""
    title = f"{', '.join(kinds)}{tf32}; {gpu}, cuDNN {version_text()}"
    say(f"{len(jobs)} passes in {title}")

    rows, interrupted = work_through(jobs, work)
    table = report.as_choices if profile else report.as_table
    print({"table": table, "csv": report.as_csv, "json": report.as_json}[format](rows))
    if verdict := report.verdict(rows):
        (print if format == Format.table else say)(f"\n{verdict}")
    if plot and any(row.time("timed") for row in rows):
        draw(rows, f"{Path(flags.workload or rows[0].layer.name).name}: {title}", plot)
    if trace:
        runs = (
            (comparison.METHODS[method], f"{row.layer.name} {row.pass_}", run)
            for row in rows
            for method, result in row.results.items()
            for run in result.runs
        )
        write_trace(trace, runs)
    failed = any(row.failed for row in rows)
    raise typer.Exit(
        Status.INTERRUPTED if interrupted else Status.FAILED if failed else Status.DONE
    )
