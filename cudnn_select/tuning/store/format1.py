"""A stored ranking with its key, and its JSON form. docs/cache.md describes the format.

Every field is listed by hand, since a digest must not change with the classes behind it. A field
that is added later is written only where it is not at its default.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...activations import FUNCTIONS
from ...candidates import registry
from ...candidates.candidate import PlanKey
from ...dtypes import DTYPES
from ...lowlevel.library import cudnn, version
from ...policy import Policy
from ...problem import PASSES, Problem
from ...runtime.hardware import Hardware
from ..choice import Trial
from ..ranking import Effort, Ranking

FORMAT = 1
# Settings of NVIDIA's libraries that change which engines there are, or how they compute.
_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "CUDNN_CONV_WSCAP_DBG", "CUDNN_ERRATA_JSON_FILE")


class LaterReleaseError(ValueError):
    """An entry is about something that this release cannot be asked for."""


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
    allow_transforms: bool = False  # beside strict_nan; without that they are allowed anyway

    @classmethod
    def of(cls, problem: Problem, policy: Policy, hardware: Hardware) -> Key:
        allow_tf32, strict_nan = policy.uses_tf32(problem.dtype), policy.strict_nan
        settings = " ".join(
            f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ
        )
        cuda = cudnn().cudnnGetCudartVersion() // 1000
        if problem.variable or problem.cropped:  # these cost every candidate about the same
            problem = problem.replace(variable=False, cropped=False)
        machine = hardware.name, hardware.processors, version(), int(cuda), settings
        transforms = strict_nan and policy.allow_transforms
        return cls(problem, allow_tf32, strict_nan, *machine, transforms)

    @property
    def takes_transforms(self) -> bool:
        return self.allow_transforms or not self.strict_nan

    def laxer(self) -> list[Key]:
        """The keys of searches that had every candidate which this one allows."""
        if not self.strict_nan:
            return []
        keys = [] if self.allow_transforms else [replace(self, allow_transforms=True)]
        return [*keys, replace(self, strict_nan=False, allow_transforms=False)]

    def to_json(self) -> dict[str, Any]:
        added = {"allow_transforms": True} if self.allow_transforms else {}
        return _to_json(self, _KEY) | added | {"problem": problem_to_json(self.problem)}

    @classmethod
    def from_json(cls, data: Any) -> Key:
        is_later = isinstance(data, dict) and "allow_transforms" in data
        types = _KEY | {"allow_transforms": bool} if is_later else _KEY
        fields = _record(data, "key", types, strict=True)
        return cls(problem_from_json(fields.pop("problem")), **fields)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    key: Key
    ranking: Ranking

    def to_json(self) -> dict[str, Any]:
        ranking = self.ranking
        return {
            "format": FORMAT,
            "key": self.key.to_json(),
            "effort": _to_json(ranking.effort, _EFFORT),
            **(
                {}
                if ranking.known == _first_kinds(ranking.trials)
                else {"known": sorted(ranking.known)}
            ),
            **({"brief": True} if ranking.brief else {}),
            "ranking": [_to_json(trial, _TRIAL) for trial in ranking.trials],
        }

    @classmethod
    def from_json(cls, data: Any) -> Entry:
        """Raises ValueError, naming the field, unless `data` is a whole and sound entry."""
        check_format(data)
        entry = _record(data, "the entry", _ENTRY)
        key = Key.from_json(entry["key"])
        effort = Effort(**_record(entry["effort"], "effort", _EFFORT))
        trials = tuple(map(_trial, entry["ranking"]))
        timed = [trial.name for trial in trials if not trial.dropped]
        if not timed:
            raise ValueError("the ranking has no timed candidate")
        if not any(map(registry.known, timed)):  # names of later releases are kept, and skipped
            registry.parse(timed[0])
        added = _record(
            {"known": [], "brief": False} | data, "the entry", {"known": list, "brief": bool}
        )
        known = frozenset(map(str, added["known"])) if "known" in data else _first_kinds(trials)
        return cls(key, Ranking(trials, effort, known, added["brief"]))


def _first_kinds(trials: tuple[Trial, ...]) -> frozenset[str]:
    """What a search knew that does not say. Only some such had the sliding kernels."""
    kinds = {"gemm", "depthwise", "subsample", "transpose", "flip", "pad", "fold"}
    return frozenset(kinds | {"sliding" for trial in trials if trial.name.startswith("sliding")})


def check_format(data: Any) -> None:
    found = data.get("format") if isinstance(data, dict) else None
    if type(found) is int and found > FORMAT:
        raise ValueError(f"it has format {found}, and this release reads up to {FORMAT}")
    if found != FORMAT:
        raise ValueError("it has no format number")


_NONE = type(None)
_SECONDS = (float, int, _NONE)
_Types = dict[str, Any]
_ENTRY: _Types = {"format": int, "key": dict, "effort": dict, "ranking": list}
_KEY: _Types = {
    "problem": dict,
    "allow_tf32": bool,
    "strict_nan": bool,
    "gpu": str,
    "processors": int,
    "cudnn": int,
    "cuda": int,
    "environment": str,
}
_EFFORT: _Types = {
    "seconds": (float, int),
    "workspace_limit": (int, _NONE),
    "exhaustive": bool,
    "finished": bool,
}
_TRIAL: _Types = {
    "name": str,
    "workspace": (int, _NONE),
    "time": _SECONDS,
    "host_time": _SECONDS,
    "dropped": (str, _NONE),
    "checked": bool,
    "notes": list,
}
# In the order that the keys of compiled plans have them.
_PROBLEM: _Types = (
    {"pass": str, "n": int, "c": int, "k": int}
    | dict.fromkeys(("size", "kernel", "stride", "padding", "dilation"), list)
    | {"groups": int, "dtype": str}
    | dict.fromkeys(("channels_last", "mirrored", "bias", "scaled", "accumulates"), bool)
    | {"alignment": int}
)
_AXES = ("size", "kernel", "stride", "dilation")
#: Fields of a problem that format 1 did not start with, and their defaults.
_ADDED = dict.fromkeys(("wide", "residual", "wide_bias", "variable", "conjugated"), False) | {
    "activation": ""
}


def _to_json(record: Any, types: _Types) -> dict[str, Any]:
    return {name: getattr(record, "pass_" if name == "pass" else name) for name in types}


def _record(data: Any, what: str, types: _Types, *, strict: bool = False) -> dict[str, Any]:
    """The known fields. Others are skipped, unless they may change what the record is about."""
    if not isinstance(data, dict):
        raise ValueError(f"{what} is not an object")
    if missing := types.keys() - data.keys():
        raise ValueError(f"{what} lacks the field {min(missing)!r}")
    if strict and (unknown := data.keys() - types.keys()):
        raise LaterReleaseError(f"{what} has an unknown field, {min(unknown)!r}")
    for name, allowed in types.items():
        value = data[name]
        if type(value) not in (allowed if isinstance(allowed, tuple) else (allowed,)):
            raise ValueError(f"{name!r} of {what} has the wrong type")
        if type(value) in (int, float) and not 0 <= value <= sys.float_info.max:
            raise ValueError(f"{name!r} of {what} is negative or too large")
    return {name: data[name] for name in types}


def _trial(data: Any) -> Trial:
    fields = _record(data, "a candidate", _TRIAL)
    fields["notes"] = tuple(map(str, fields["notes"]))
    trial = Trial(**fields)
    if not trial.dropped and (trial.workspace is None or trial.time is None):
        raise ValueError(f"{trial.name} has neither a time and workspace nor a reason")
    return trial


def problem_to_json(problem: Problem) -> dict[str, Any]:
    added = _to_json(problem, _ADDED)
    return _to_json(problem, _PROBLEM) | {k: v for k, v in added.items() if v != _ADDED[k]}


def problem_from_json(data: dict[str, Any]) -> Problem:
    added = {name: type(default) for name, default in _ADDED.items() if name in data}
    fields = _record(data, "the problem", _PROBLEM | added, strict=True)
    pairs, rank = fields["padding"], len(fields["size"])
    if fields["dtype"] not in DTYPES:
        raise LaterReleaseError(f"the problem has an unknown dtype, {fields['dtype']!r}")
    if fields.get("activation", "") not in FUNCTIONS:
        raise LaterReleaseError(f"the problem has an unknown activation, {fields['activation']!r}")
    sound = fields["pass"] in PASSES and 1 <= rank <= 3
    sound &= (
        all(len(fields[name]) == rank for name in (*_AXES, "padding"))
        and min(fields[name] for name in ("n", "c", "k", "groups")) > 0
    )
    sound &= all(type(size) is int and size > 0 for name in _AXES for size in fields[name])
    sound &= all(type(pair) is list and list(map(type, pair)) == [int, int] for pair in pairs)
    if not sound:
        raise ValueError("the problem is not a convolution")
    fields |= {name: tuple(fields[name]) for name in _AXES}
    fields["padding"] = tuple(map(tuple, pairs))
    return Problem(fields.pop("pass"), **fields)


def plan_names(key: PlanKey) -> list[str]:
    """What a compiled plan is stored under; then how earlier releases wrote unused scalars."""
    fields = (f"{k}={v!r}" for k, v in problem_to_json(key.problem).items())
    problem = f"Problem({', '.join(fields).replace('pass=', 'pass_=')})"
    head = f"({key.gpu!r}, {key.cudnn}, {problem}, {key.engine!r}"
    alpha, beta = float(key.alpha), float(key.beta)
    scalars = (
        (alpha, beta),
        (alpha if key.problem.scaled else 1, beta if key.problem.accumulates else 0),
    )
    return [f"{head}, {alpha!r}, {beta!r})" for alpha, beta in scalars]
