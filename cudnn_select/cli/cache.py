"""The cache commands."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..errors import ArgumentError
from ..fusion import Accumulate, Bias, Scale
from ..runtime.files import write_whole
from ..text import aligned, format_size, format_time
from ..tuning.cache import VARIABLE, Cache, cache_for, shared_cache
from ..tuning.store.format1 import Entry
from ..workloads.fields import plain_name
from .output import require_writable, say

app = typer.Typer(help="List, export, import or clear the stored choices.", no_args_is_help=True)

Folder = Annotated[str | None, typer.Option("--cache", help="Default: the shared cache.")]


def _open(folder: str | None) -> Cache:
    cache = shared_cache() if folder is None else cache_for(folder)
    if cache.path is None:
        raise ArgumentError(f"the cache is off; unset {VARIABLE} or pass --cache FOLDER")
    return cache


def _row(entry: Entry) -> tuple[str, ...]:
    key, effort = entry.key, entry.ranking.effort
    best, p = next(trial for trial in entry.ranking.trials if not trial.dropped), key.problem
    marks = {"bias": Bias in p.fusion, "alpha": Scale in p.fusion, "beta": Accumulate in p.fusion}
    marks["mirrored"] = p.mirrored
    marks |= {"TF32": key.allow_tf32, "lax NaN": not key.strict_nan}
    marks["transforms"] = key.allow_transforms
    search = ["brief" if entry.ranking.brief else "exhaustive" if effort.exhaustive else "timed"]
    if not effort.finished:
        search.append(f"cut at {effort.seconds:g} s")
    if effort.workspace_limit is not None:
        search.append(f"within {format_size(effort.workspace_limit)}")
    return (
        f"{plain_name(key.gpu)}, cuDNN {key.cudnn}",
        ", ".join([str(p), *(mark for mark, on in marks.items() if on)]),
        ", ".join(search),
        format_time(best.time),
        format_size(best.workspace),
        best.name,
    )


@app.command("list")
def list_entries(cache: Folder = None) -> None:
    """Show each stored search and its winner."""
    opened = _open(cache)
    rows = sorted(map(_row, opened.entries()))
    if rows:
        print(
            aligned([("for", "problem", "search", "time", "workspace", "choice"), *rows], "<<<>><")
        )
    say(f"{len(rows)} stored searches in {opened.path}")


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="Default: standard output.")] = None,
    cache: Folder = None,
) -> None:
    """Write every stored search and verdict as one JSON file, without compiled code."""
    require_writable(file)
    opened = _open(cache)
    is_empty = not (opened.entries() or any(opened.log.everything()))
    if file is not None and file.is_file() and file.stat().st_size and is_empty:
        raise ArgumentError(
            f"there are no stored searches in {opened.path}; {file} is left as it is"
        )
    if cache is not None and opened.path and not opened.path.is_dir():
        raise ArgumentError(f"there is no cache in {opened.path}")
    text = opened.export_text()
    if file is None or str(file) == "-":
        print(text, end="")
    elif file.exists() and not file.is_file():  # a pipe or a device cannot be renamed over
        file.write_text(text)
    else:
        write_whole(file.resolve(), text)


@app.command("import")
def import_file(file: Path, cache: Folder = None) -> None:
    """Check an exported file, and add the searches that go beyond those stored here."""
    added, held = _open(cache).merge(file)
    say(f"added {added} of {held} searches")


@app.command()
def clear(cache: Folder = None) -> None:
    """Remove every stored choice and compiled plan. Other files in the folder stay."""
    opened = _open(cache)
    say(f"removed {opened.clear()} stored searches from {opened.path}")
