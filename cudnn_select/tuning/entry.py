"""A stored ranking with its key, and its JSON form. docs/cache.md describes the format."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..candidates import registry
from ..lowlevel.library import cudnn, version
from ..policy import Policy
from ..problem import ITEMSIZE, PASSES, Problem
from ..runtime.hardware import Hardware
from .choice import Trial
from .ranking import Effort, Ranking

FORMAT = 1
# Settings of NVIDIA's libraries that change which engines there are, or how they compute.
_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "CUDNN_CONV_WSCAP_DBG", "CUDNN_ERRATA_JSON_FILE")


class NewerFormatError(ValueError):
    pass


@dataclass(frozen=True)
class Key:
    """Everything that a ranking depends on."""

    problem: Problem
    allow_tf32: bool
    strict_nan: bool
    gpu: str
    processors: int  # a partition of a GPU has the model's name and fewer of these
    cudnn: int
    cuda: int  # the major version that cuDNN was built for
    environment: str

    @classmethod
    def of(cls, problem: Problem, policy: Policy, hardware: Hardware) -> Key:
        allow_tf32, _, strict_nan = policy.numerics(problem.dtype)
        settings = " ".join(
            f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ
        )
        software = version(), cudnn().cudnnGetCudartVersion() // 1000, settings
        return cls(problem, allow_tf32, strict_nan, hardware.name, hardware.processors, *software)

    def to_json(self) -> dict[str, Any]:
        return _fields(self) | {"problem": problem_to_json(self.problem)}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    key: Key
    ranking: Ranking

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "key": self.key.to_json(),
            "effort": _fields(self.ranking.effort),
            "ranking": [_fields(trial) for trial in self.ranking.trials],
        }

    @classmethod
    def from_json(cls, data: Any) -> Entry:
        """Raises ValueError, naming the field, unless `data` is a whole and sound entry."""
        check_format(data)
        entry = _record(data, "the entry", format=int, key=dict, effort=dict, ranking=list)
        key = _record(entry["key"], "key", **_KEY)
        effort = Effort(**_record(entry["effort"], "effort", **_EFFORT))
        trials = tuple(map(_trial, entry["ranking"]))
        if not any(trial.time is not None and not trial.dropped for trial in trials):
            raise ValueError("the ranking has no timed candidate")
        key["problem"] = problem_from_json(key["problem"])
        return cls(Key(**key), Ranking(trials, effort))


def check_format(data: Any) -> None:
    found = data.get("format") if isinstance(data, dict) else None
    if type(found) is int and found > FORMAT:
        raise NewerFormatError(f"it has format {found}, and this release reads up to {FORMAT}")
    if found != FORMAT:
        raise ValueError("it has no format number")


_NONE = type(None)
_SECONDS = (float, int, _NONE)
_KEY: dict[str, Any] = {
    **{"problem": dict, "allow_tf32": bool, "strict_nan": bool, "gpu": str},
    **{"processors": int, "cudnn": int, "cuda": int, "environment": str},
}
_EFFORT: dict[str, Any] = {
    **{"seconds": (float, int), "workspace_limit": (int, _NONE)},
    **{"exhaustive": bool, "finished": bool},
}
_TRIAL: dict[str, Any] = {
    **{"name": str, "workspace": (int, _NONE), "time": _SECONDS, "host_time": _SECONDS},
    **{"dropped": (str, _NONE), "checked": bool, "notes": list},
}
_AXES = ("size", "kernel", "stride", "dilation")
_PROBLEM: dict[str, Any] = {
    **dict.fromkeys(("pass", "dtype"), str),
    **dict.fromkeys(("n", "c", "k", "groups", "alignment"), int),
    **dict.fromkeys((*_AXES, "padding"), list),
    **dict.fromkeys(("channels_last", "mirrored", "bias", "scaled", "accumulates"), bool),
}


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _record(data: Any, what: str, /, **types: Any) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise ValueError(f"{what} is not an object")
    if odd := data.keys() ^ types.keys():
        raise ValueError(f"{what} has a missing or unknown field, {min(odd)!r}")
    for name, allowed in types.items():
        value = data[name]
        if type(value) not in (allowed if isinstance(allowed, tuple) else (allowed,)):
            raise ValueError(f"{name!r} of {what} has the wrong type")
        if type(value) in (int, float) and not 0 <= value < 2**63:
            raise ValueError(f"{name!r} of {what} is negative or too large")
    return dict(data)


def _trial(data: Any) -> Trial:
    fields = _record(data, "a candidate", **_TRIAL)
    fields["notes"] = tuple(map(str, fields["notes"]))
    trial = Trial(**fields)
    if not trial.dropped:
        registry.parse(trial.name)
        if trial.workspace is None or trial.time is None:
            raise ValueError(f"{trial.name} has neither a time and workspace nor a reason")
    return trial


def problem_to_json(problem: Problem) -> dict[str, Any]:
    return {name.rstrip("_"): value for name, value in _fields(problem).items()}


def problem_from_json(data: Any) -> Problem:
    fields = _record(data, "the problem", **_PROBLEM)
    pairs, rank = fields["padding"], len(fields["size"])
    sound = fields["pass"] in PASSES and fields["dtype"] in ITEMSIZE and 1 <= rank <= 3
    sound &= all(len(fields[name]) == rank for name in (*_AXES, "padding")) and fields["groups"] > 0
    sound &= all(type(size) is int and size > 0 for name in _AXES for size in fields[name])
    sound &= all(type(pair) is list and list(map(type, pair)) == [int, int] for pair in pairs)
    if not sound:
        raise ValueError("the problem is not a convolution")
    fields |= {name: tuple(fields[name]) for name in _AXES}
    fields["padding"] = tuple(map(tuple, pairs))
    return Problem(fields.pop("pass"), **fields)
