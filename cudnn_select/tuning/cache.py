"""Rankings, shared by threads in memory and by processes on disk.

Each search has a file of its own, named for its key and its effort and renamed into place. So
writers need no lock, and a lesser search never replaces a fuller one.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from ..errors import ArgumentTypeError, StorageError, warn_once
from ..policy import OFF
from ..runtime.files import PARTIAL, expanded, read_at_most, write_whole
from ..table import Table
from .choice import Choice
from .ranking import Effort, Ranking
from .store.exports import Export, entry_text, export_text
from .store.format1 import FORMAT, Entry, Key, LaterReleaseError
from .store.log import Log
from .store.neighbours import Neighbours
from .store.plans import Plans

VARIABLE = "CUDNN_SELECT_CACHE"
_IN_MEMORY = 1024  # keys
_LENDERS = 8  # of the nearest, that are looked at
_FURTHEST = 256  # times the work; beyond that another size's winner says little
_LARGEST_ENTRY = 2**24
_UNSAVED = "memory "

_labelled: weakref.WeakValueDictionary[str, Cache] = weakref.WeakValueDictionary()


def _file_name(ranking: Ranking) -> str:
    effort = ranking.effort
    kind = "brief" if ranking.brief else "exhaustive" if effort.exhaustive else "timed"
    reach = "finished" if effort.finished else f"{effort.seconds!r}s"
    limit = "unlimited" if effort.workspace_limit is None else f"{effort.workspace_limit}B"
    return f"v{FORMAT}-{kind}-{reach}-{limit}{'-frugal' if effort.frugal else ''}.json"


class Cache:
    """Stored choices.

    Parameters
    ----------
    path : path or None
        A folder, made when first needed, that any number of processes may share. With None the
        choices stay in memory.
    """

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        if path is not None and not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"a Cache takes a folder's path or None, not {path!r}")
        self.path = None if path is None else expanded(path).absolute()
        self.plans = Plans(self.path)
        #: What frameworks have measured, and what the check has found on this machine.
        self.log, self.checks = Log(self.path, "log"), Log(self.path, "checks")
        self._neighbours = Neighbours(self.path)
        #: Names it in compiled code, which can hold only text.
        self.label = str(self.path or _UNSAVED + uuid.uuid4().hex)
        _labelled.setdefault(self.label, self)
        #: The answers of the modes that do not search, which are kept only in memory.
        self.answers: Table[object, Choice] = Table(_IN_MEMORY)
        self._memory: Table[str, dict[str, Entry]] = Table(_IN_MEMORY if path else 16 * _IN_MEMORY)

    def __repr__(self) -> str:
        return f"Cache({None if self.path is None else str(self.path)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.path,)

    def __deepcopy__(self, memo: object) -> Cache:
        return self  # a copied layer goes on sharing its choices

    def searches(self, key: Key) -> list[Ranking]:
        """Every stored search of one key, those of other processes too."""
        return [entry.ranking for entry in self._entries(key.digest, lambda _: False)]

    def _entries(self, digest: str, suffices: Callable[[Ranking], bool]) -> list[Entry]:
        known = self._memory.get(digest) or {}
        if self.path and not any(suffices(entry.ranking) for entry in known.values()):
            for entry in self._read_folder(self.path / "choices" / digest):
                known = self._remember(entry)
        return list(known.values())

    def _best(self, digest: str, suffices: Callable[[Ranking], bool]) -> Entry | None:
        entries = (entry for entry in self._entries(digest, suffices) if suffices(entry.ranking))
        return max(entries, key=lambda entry: entry.ranking.merit, default=None)

    def get(self, key: Key, asked: Effort) -> Ranking | None:
        """The best stored search that was at least as thorough as `asked`."""
        entry = self._best(key.digest, lambda ranking: ranking.covers(asked))
        return entry.ranking if entry else None

    def lender(self, key: Key, asked: Effort) -> Entry | None:
        """Such a search of the same layer at the nearest size, or one under laxer rules."""
        laxer = key.laxer()
        digests = [each.digest for each in laxer]
        for each in (key, *laxer):
            digests += self._neighbours.nearest(each, _LENDERS)
        for digest in digests:
            entry = self._best(digest, lambda ranking: not ranking.brief and ranking.covers(asked))
            if entry and 1 / _FURTHEST <= entry.key.problem.flops / key.problem.flops <= _FURTHEST:
                return entry
        return None

    def put(self, key: Key, ranking: Ranking) -> None:
        entry = Entry(key, ranking)
        self._remember(entry)
        try:
            if not ranking.disturbed:
                self._write(entry)
        except OSError as error:
            message = f"cannot store choices in {self.path}: {error}; keeping them in memory"
            warn_once(f"write {self.path}", message)

    def _remember(self, entry: Entry) -> dict[str, Entry]:
        digest = entry.key.digest
        if not entry.ranking.brief:
            self._neighbours.add(entry.key)
        return self._memory.put(
            digest, (self._memory.get(digest) or {}) | {_file_name(entry.ranking): entry}
        )

    def _write(self, entry: Entry) -> None:
        if self.path:
            folder = self.path / "choices" / entry.key.digest
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / _file_name(entry.ranking), entry_text(entry) + "\n")
            self._neighbours.index(entry.key.digest)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot change the cache in {self.path}: {error}") from error

    def _read_folder(self, folder: Path) -> Iterator[Entry]:
        try:
            names = sorted(name for name in os.listdir(folder) if name.endswith(".json"))
        except OSError:
            return
        for path in map(folder.joinpath, names):
            try:
                entry = Entry.from_json(json.loads(read_at_most(path, _LARGEST_ENTRY)))
                if entry.key.digest != folder.name:
                    raise ValueError("its key does not match its folder")
            except (FileNotFoundError, LaterReleaseError):
                continue  # cleared just now, or not for us
            except (OSError, ValueError, RecursionError) as error:
                warn_once(f"read {path}", f"ignoring the stored choice {path}: {error}")
            else:
                yield entry

    def _folders(self) -> list[Path]:
        found = (self.path / "choices").glob("*") if self.path else ()
        return sorted(path for path in found if re.fullmatch("[0-9a-f]{32}", path.name))

    def entries(self) -> list[Entry]:
        """Every stored search."""
        found = [entry for known in self._memory.held() for entry in known.values()]
        found = [entry for entry in found if not entry.ranking.disturbed]
        found += [entry for folder in self._folders() for entry in self._read_folder(folder)]
        return list({(e.key, _file_name(e.ranking)): e for e in found}.values())

    def export_text(self) -> str:
        """Every stored search and verdict as one JSON document, without compiled code."""
        return export_text(self.entries(), self.log.everything())

    def merge(self, path: str | os.PathLike[str]) -> tuple[int, int]:
        """Add an exported file; return how many of its searches were new, and how many it holds.

        Nothing is added unless the whole file is sound. Candidates from it are checked again
        before they first run here.
        """
        export, added = Export(path), 0
        for entry in export.entries():
            effort = entry.ranking.effort
            asked = replace(effort, seconds=math.inf) if effort.finished else effort
            if (held := self.get(entry.key, asked)) is None or held.disturbed:
                trials = tuple(replace(trial, checked=False) for trial in entry.ranking.trials)
                entry = Entry(entry.key, replace(entry.ranking, trials=trials))
                with self._changing():
                    self._write(entry)
                self._remember(entry)
                added += 1
        for subject, line in export.log:
            if line not in self.log.read(subject, object):
                self.log.append(subject, line)
        return added, export.count

    def clear(self) -> int:
        """Forget every choice, measurement and compiled plan; return how many searches went.

        Other files in the folder are left. Calls that are already prepared keep their choice.
        """
        with self._changing():
            return self._clear()

    def _clear(self) -> int:
        removed = 0
        for folder in self._folders():
            for path in [*folder.glob("v*.json"), *folder.glob(f".*{PARTIAL}")]:
                path.unlink(missing_ok=True)
                removed += path.suffix == ".json"
            with contextlib.suppress(OSError):
                folder.rmdir()
        self.plans.clear()
        self.log.clear()
        self.checks.clear()
        self._neighbours.clear()
        self.answers.clear()
        self._memory.clear()
        return removed


def require_cache(cache: object) -> None:
    if cache is not None and not isinstance(cache, Cache):
        raise ArgumentTypeError(f"cache must be a Cache, as in Cache({cache!r})")


@functools.cache
def cache_for(setting: str | None) -> Cache:
    """The cache that a value of the variable stands for."""
    if setting is None:
        return Cache(platformdirs.user_cache_path("cudnn_select"))
    return Cache(None if setting.strip().lower() in OFF else setting)


def labelled(label: str) -> Cache:
    """The cache that has this label. An empty one stands for the shared cache."""
    if not label:
        return shared_cache()
    if (found := _labelled.get(label)) is None:
        found = _labelled[label] = Cache(None if label.startswith(_UNSAVED) else label)
    return found


def shared_cache() -> Cache:
    """The cache of layers that are not given one."""
    return cache_for(os.environ.get(VARIABLE))
