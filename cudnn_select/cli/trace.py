"""Timed runs as a Chrome trace, for chrome://tracing or Perfetto."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..tuning.search.timer import Burst


def write_trace(path: Path, runs: Iterable[tuple[str, str, Burst]]) -> None:
    """Each run comes with its lane and its name. Lengths are the device's, starts the host's."""
    runs, lanes = list(runs), dict[str, int]()
    origin = min((run.start for *_, run in runs), default=0)
    events: list[dict[str, Any]] = [
        {
            "name": name,
            "ph": "X",
            "pid": 0,
            "tid": lanes.setdefault(lane, len(lanes)),
            "ts": (run.start - origin) * 1e6,
            "dur": run.timing.device * run.repeats * 1e6,
            "args": {
                "calls": run.repeats,
                "device_us": run.timing.device * 1e6,
                "host_us": run.timing.host * 1e6,
            },
        }
        for lane, name, run in runs
    ]
    events += [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": number, "args": {"name": lane}}
        for lane, number in lanes.items()
    ]
    path.write_text(json.dumps({"traceEvents": events}))
