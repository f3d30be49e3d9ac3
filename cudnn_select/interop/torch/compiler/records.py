"""What was decided for each compiled graph, kept so that Inductor's caches can be trusted.

Those caches know our pass by a token. A graph keeps its token only while the verdicts behind it
stand, so a stale graph is never found, and a graph that is found can still be reported.
"""

from __future__ import annotations

import contextlib
import itertools
import uuid
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ....tuning.store.ledgers import Ledgers
from .. import private


class Row(NamedTuple):
    layer: str
    shape: str
    taken: bool
    theirs: float
    ours: float
    remark: str


class Record:
    """Of one graph of Dynamo's, which becomes a forward and a backward graph."""

    def __init__(self, ledgers: Ledgers, subject: str, inputs: Iterable[object]) -> None:
        self._ledgers, self._subject = ledgers, subject
        self._tensors = [weakref.ref(each) for each in inputs if isinstance(each, torch.Tensor)]
        self.token, self.rows = uuid.uuid4().hex, dict[str, list[Row]]()
        self.orders: dict[str, bool] = {}  # that the forward graph chose
        with contextlib.suppress(KeyError, TypeError, ValueError, IndexError, AttributeError):
            self._resume()
        _records.append(self)

    def _resume(self) -> None:
        entries = self._ledgers.read(self._subject)
        token = entries[-1]["token"]
        entries = [each for each in entries if each["token"] == token]
        for subject, count in (pair for each in entries for pair in each["open"].items()):
            if not subject.isalnum() or len(self._ledgers.read(subject)) != count:
                return
        kinds = str, str, bool, float, float, str
        self.rows = {
            str(each["graph"]): [
                Row(*(kind(cell) for kind, cell in zip(kinds, row, strict=True)))
                for row in each["rows"]
            ]
            for each in entries
        }
        self.orders = {str(kind): bool(last) for kind, last in entries[-1]["orders"].items()}
        self.token = str(token)

    def add(self, graph: str, rows: list[Row], undecided: Iterable[str], lasting: bool) -> None:
        """A later verdict on one of the `undecided` subjects makes the graph stale."""
        self.rows[graph] = rows
        counts = {each: len(self._ledgers.read(each)) if lasting else -1 for each in undecided}
        entry = {"token": self.token, "graph": graph, "rows": rows, "open": counts}
        self._ledgers.append(self._subject, entry | {"orders": self.orders})

    def took(self, ids: set[int]) -> bool:
        return any(id(each()) in ids for each in self._tensors)


_records: deque[Record] = deque(maxlen=1024)


def rows_of(model: Any) -> Iterator[Row]:
    """Of the graphs that took the model's tensors. If a compiled model has none, of all graphs."""
    records = list(_records)
    if model is not None:
        held = (each for module in model.modules() for each in vars(module).values())
        tensors = itertools.chain(model.parameters(), model.buffers(), held)
        ids = {id(each) for each in tensors if isinstance(each, torch.Tensor)}
        own = [record for record in records if record.took(ids)]
        records = records if not own and private.uncompiled(model) is not model else own
    return (row for record in records for rows in list(record.rows.values()) for row in rows)
