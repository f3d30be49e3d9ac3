"""What the check has said of each candidate on each problem.

Verdicts are lines in a few files, so that a first call costs one short write and the folder stays
bounded. A line that is torn or lost costs only checking again.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from ...bounded import Bounded
from ...program.steps import Flaw

_LARGEST_FILE = 2**18  # bytes; then it starts afresh
_IN_MEMORY = 4096


class Finding(NamedTuple):
    """Another process's failure may have had a passing cause, so it does not stand."""

    flaw: Flaw | None
    stands: bool = True


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Verdicts:
    def __init__(self, parent: Path | None) -> None:
        self.folder = parent / "verdicts" if parent else None
        self._recent: Bounded[str, Finding] = Bounded(_IN_MEMORY)

    def get(self, subject: str) -> Finding | None:
        if (verdict := self._recent.get(subject)) or self.folder is None:
            return verdict
        digest = _digest(subject)
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            with (self.folder / digest[:2]).open("rb") as file:
                text = file.read(2 * _LARGEST_FILE)
            line, _, _ = text[text.rindex(f"{digest} ".encode()) + len(digest) :].partition(b"\n")
            if (flaw := json.loads(line)) is not None:
                reason, wrong, error, repairable = flaw
                flaw = Flaw(str(reason), bool(wrong), float(error), bool(repairable))
            return self._recent.put(subject, Finding(flaw, stands=flaw is None))
        return None

    def put(self, subject: str, verdict: Finding) -> None:
        self._recent.put(subject, verdict)
        if self.folder is not None:
            digest = _digest(subject)
            with contextlib.suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                with (self.folder / digest[:2]).open("ab", buffering=0) as file:
                    if file.tell() > _LARGEST_FILE:
                        file.truncate(0)
                    file.write(f"{digest} {json.dumps(verdict.flaw)}\n".encode())

    def clear(self) -> None:
        self._recent.clear()
        for path in self.folder.glob("[0-9a-f][0-9a-f]") if self.folder else ():
            path.unlink(missing_ok=True)
