"""What was decided for each compiled graph, kept so that Inductor's caches can be trusted.

Those caches know our pass by a token. A graph keeps its token only while the verdicts behind it
stand, so a stale graph is never found, and a graph that is found can still be reported.
"""

from __future__ import annotations

import functools
import itertools
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import torch
from torch.fx import Node

from ....problem import Shape, crossed
from ....tuning.store.log import Log
from . import inductor
from .nodes import layer_of


class Row(NamedTuple):
    layer: str
    shape: str
    runs: str
    theirs: float
    ours: float
    remark: str


def row_of_rule(node: Node, shape: Shape, name: str) -> Row:
    return Row(layer_of(node), crossed(shape), "rule", 0, 0, name)


class _Line(NamedTuple):
    """Of the log. `undecided` has the number of verdicts on each subject that was provisional."""

    token: str
    graph: str
    rows: list[Row]
    undecided: dict[Annotated[str, msgspec.Meta(pattern="^[0-9a-f]+$")], int]
    orders: dict[str, bool]


class Decisions:
    """Of one graph of Dynamo's, which becomes a forward and a backward graph."""

    def __init__(self, log: Log, subject: str, inputs: Sequence[object]) -> None:
        self._log, self._subject = log, subject
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        self._owners = [weakref.ref(each) for each in (*tensors, *inductor.modules_in_frame())]
        # Equal blocks share one graph, and differ in their parameters.
        places = (i for i, each in enumerate(inputs) if isinstance(each, torch.nn.Parameter))
        self._place, self._has_run = next(places, None), False
        self._parameters = weakref.WeakValueDictionary[int, torch.Tensor]()
        self.token, self.rows = uuid.uuid4().hex, dict[str, list[Row]]()
        self.orders: dict[str, bool] = {}  # that the forward graph chose
        if lines := log.read(subject, _Line):
            self._resume([each for each in lines if each.token == lines[-1].token])
        _records.append(self)

    def _count(self, subject: str) -> int:
        return len(self._log.read(subject, object))

    def _resume(self, lines: list[_Line]) -> None:
        counts = (pair for each in lines for pair in each.undecided.items())
        if all(self._count(subject) == count for subject, count in counts):
            self.rows = {each.graph: each.rows for each in lines}
            self.token, self.orders = lines[-1].token, lines[-1].orders

    def add(self, graph: str, rows: list[Row], undecided: Iterable[str], lasting: bool) -> None:
        """A later verdict on one of the `undecided` subjects makes the graph stale."""
        self.rows[graph] = rows
        counts = {each: self._count(each) if lasting else -1 for each in undecided}
        self._log.append(self._subject, _Line(self.token, graph, rows, counts, self.orders))

    def noting_calls(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        place, parameters = self._place, self._parameters

        @functools.wraps(compiled)
        def run(*arguments: Any) -> Any:
            self._has_run = True
            if place is not None and id(arguments[place]) not in parameters:
                parameters[id(arguments[place])] = arguments[place]
            return compiled(*arguments)

        return run

    def uses(self, ids: set[int] | None) -> int:
        """How many blocks it has run for: of the model that has these parts, or of any."""
        if not self._has_run:
            return 0
        parameters = set(self._parameters)
        if ids is not None and (own := parameters & ids):
            return len(own)
        # FSDP hands it other tensors than the model holds.
        is_its = ids is None or any(id(each()) in ids for each in self._owners)
        return max(1, len(parameters)) if is_its else 0


_records: deque[Decisions] = deque(maxlen=1024)


def rows_of(model: Any) -> Iterator[Row]:
    """Of the graphs that have run for the model, or for any."""
    ids = None
    if model is not None:
        held = (each for module in model.modules() for each in vars(module).values())
        tensors = (each for each in held if isinstance(each, torch.Tensor))
        parts = itertools.chain(model.modules(), model.parameters(), model.buffers(), tensors)
        ids = set(map(id, parts))
    for record in list(_records):
        for rows in list(record.rows.values()):
            yield from rows * record.uses(ids)
