"""The tune command."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Annotated

import typer

from ..errors import ArgumentError, CudnnSelectError, InstallationError
from ..problem import Pass
from ..runtime.context import current_context
from ..text import aligned, format_size, format_time
from ..tuning.cache import Cache
from ..tuning.ranking import Effort
from ..tuning.store.format1 import Key
from ..workloads.layer import Layer
from .exercise import make_layer, prepare
from .options import Rules, WorkloadFlags, with_shared_flags
from .output import Job, Status, one_line, say, work_through


def shard_of(jobs: Sequence[Job], shard: str) -> Sequence[Job]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise ArgumentError(f"--shard {shard} must be I/N with I from 0 to N - 1, as in 0/4")
    return jobs[int(match[1]) :: int(match[2])]


@with_shared_flags
def tune(
    flags: WorkloadFlags,
    rules: Rules,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Tune only share I of N; I counts from 0.")
    ] = "0/1",
) -> None:
    """Search ahead of time, and store the choices in the cache."""
    jobs, folder = shard_of(flags.jobs(rules), shard), rules.choices.path
    if rules.algo not in ("timed", "exhaustive"):
        raise ArgumentError(f"--algo {rules.algo} stores nothing; use timed or exhaustive")
    if folder is None:
        raise ArgumentError("the cache is off, so nothing would be kept; pass --cache FOLDER")
    hardware = current_context().hardware

    def work(layer: Layer, pass_: Pass) -> tuple[str, ...]:
        policy, head = layer.policy(rules.policy), (layer.name, pass_)
        if policy.deterministic:
            return *head, "skipped", "-", "-", "a deterministic layer ignores stored choices"
        try:
            conv = make_layer(layer, policy, algo=rules.algo, cache=rules.choices)
            choice = prepare(conv, layer, pass_).choice
        except InstallationError:
            raise
        except CudnnSelectError as error:
            return *head, "failed", "-", "-", one_line(error)
        key = Key.of(layer.problem(pass_), policy, hardware)
        on_disk = Cache(folder).get(key, Effort(0, policy.workspace_limit))
        state = "unstored" if not on_disk else "tuned" if choice.source == "timed" else "known"
        return *head, state, format_time(choice.time), format_size(choice.workspace), choice.name

    rows, interrupted = work_through(jobs, work)
    print(aligned([("layer", "pass", "state", "time", "workspace", "choice"), *rows], "<<<>><"))
    states = [row[2] for row in rows]
    say(f"{states.count('tuned')} tuned and {states.count('known')} already known, in {folder}")
    failed = {"failed", "unstored"} & set(states)
    raise typer.Exit(
        Status.INTERRUPTED if interrupted else Status.FAILED if failed else Status.DONE
    )
