"""What a selection found: the choice, and the evidence for it."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import msgspec

from ..errors import WrongResultError
from ..text import aligned, format_size, format_time

Origin = Literal["heuristic", "timed", "stored", "borrowed", "estimated", "pinned"]

Bytes = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]

#: The note of a trial that was dropped for its results.
WRONG = "WRONG"

_ROWS_SHOWN = 12
# Host times are of plain launches. A replay takes about this share of that, or less.
_REPLAYED = 1 / 3


@dataclass(frozen=True)
class Trial:
    """One candidate's outcome. Times are seconds for one call."""

    name: str
    workspace: Bytes | None = None
    time: Seconds | None = None  # on the device
    host_time: Seconds | None = None
    dropped: str | None = None  # why it cannot or need not run
    checked: bool = False
    notes: tuple[str, ...] = ()

    @classmethod
    def refused(cls, name: str, error: Exception) -> Trial:
        notes = (WRONG,) if isinstance(error, WrongResultError) else ()
        return cls(name, dropped=str(error), notes=notes)

    @cached_property
    def cost(self) -> float:
        """Calls in a row go at the pace of the slower side."""
        return max(self.time or 0, self.host_cost)

    @property
    def host_cost(self) -> float:
        return _REPLAYED * (self.host_time or 0)

    @property
    def remarks(self) -> str:
        notes = ("checked", *self.notes) if self.checked else self.notes
        said = [note.lower().replace("_", " ") for note in notes]
        return f"dropped: {self.dropped}" if self.dropped else ", ".join(said)


@dataclass(frozen=True, repr=False)
class Choice:
    """The way that a problem is run. Printing it shows what lost to it.

    Attributes
    ----------
    name : str
        Can be passed as ``algo`` to pin it.
    workspace : int
        Bytes, a rewrite's temporaries included.
    time : float or None
        Seconds on the device, if it was timed.
    source : {"heuristic", "timed", "stored", "borrowed", "estimated", "pinned"}
    ranking : tuple of Trial
        Every candidate tried, best first, each with its time or the reason it was dropped.
    """

    name: str
    workspace: int
    time: float | None
    source: Origin
    ranking: tuple[Trial, ...]

    def __repr__(self) -> str:
        details = f"{self.source}, {format_time(self.time)}, {format_size(self.workspace)}"
        return f"<Choice {self.name} ({details})>"

    def __str__(self) -> str:
        return self.table(_ROWS_SHOWN)

    def table(self, most: int | None = None) -> str:
        """The ranking as text, with the choice marked; all of it unless `most` rows are given."""
        shown = [
            trial
            for place, trial in enumerate(self.ranking)
            if most is None or place < most or trial.name == self.name
        ]
        rows = [("", "device", "host", "workspace", "candidate")]
        for trial in shown:
            size = format_size(trial.workspace)
            times = format_time(trial.time), format_time(trial.host_time)
            described = f"{trial.name}  ({trial.remarks})" if trial.remarks else trial.name
            rows.append(("*" if trial.name == self.name else "", *times, size, described))
        lines = [f"{self.name} ({self.source})", aligned(rows, ">>>><")]
        if hidden := len(self.ranking) - len(shown):
            lines.append(f"and {hidden} more; .table() shows them all")
        return "\n".join(lines)
