"""Compiled plans, kept for a quick start. They hold machine code, so they are the user's alone."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from ...candidates.builder import PlanKey
from ...runtime.files import write_whole
from ...table import Table
from .format1 import plan_name

#: In the folder; each takes about 40 KB.
MOST_PLANS = 2048


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _drop_the_oldest(folder: Path) -> None:
    if len(paths := list(folder.iterdir())) > MOST_PLANS:
        for path in sorted(paths, key=lambda path: path.stat().st_mtime)[: -MOST_PLANS * 3 // 4]:
            path.unlink(missing_ok=True)


class Plans:
    """Whatever goes wrong with the folder costs only compiling again."""

    def __init__(self, parent: Path | None) -> None:
        self.folder = parent / f"compiled-{os.getuid()}" if parent else None
        self._recent: Table[PlanKey, str] = Table(64)

    def load(self, key: PlanKey) -> str | None:
        return self._recent.get(key) or self._read(plan_name(key))

    def _read(self, name: str) -> str | None:
        if self.folder is not None:
            with (
                contextlib.suppress(OSError, ValueError),
                (self.folder / _digest(name)).open() as file,
            ):
                if _private(self.folder.lstat()) and _private(os.fstat(file.fileno())):
                    checksum, _, plan = file.read().partition("\n")
                    return plan if checksum == _digest(name + plan) else None
        return None

    def save(self, key: PlanKey, plan: str) -> None:
        self._recent.put(key, plan)
        if self.folder is not None:
            name = plan_name(key)
            with contextlib.suppress(OSError):
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                if _private(self.folder.lstat()):
                    write_whole(
                        self.folder / _digest(name), f"{_digest(name + plan)}\n{plan}", 0o600
                    )
                    _drop_the_oldest(self.folder)

    def clear(self) -> None:
        self._recent.clear()
        if self.folder and self.folder.exists() and _private(self.folder.lstat()):
            for path in self.folder.iterdir():
                path.unlink(missing_ok=True)
