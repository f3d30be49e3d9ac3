"""A stored ranking with its key, and its JSON form. docs/cache.md describes the format.

The stored fields are listed apart, since a digest must not change with the classes behind it. A
field that is added later is written only where it is not at its default.
"""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, TypeVar

import msgspec

from ...activations import FUNCTIONS, argument
from ...candidates import registry
from ...candidates.builder import PlanKey
from ...dtypes import DTYPES
from ...fusion import PLAIN, Accumulate, Bias, Blended, Factor, Fusion, Residual, Scale, Unrounded
from ...lowlevel.library import cudnn, version
from ...policy import Policy
from ...problem import Padding, Pass, Problem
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
        # A factor and cropping cost every candidate about the same.
        problem = problem.replace(fusion=problem.fusion.typical.without(Factor), cropped=False)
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
        stated = {name: getattr(self, name) for name in _Key.__struct_fields__}
        stated["problem"] = problem_to_json(self.problem)
        return _to_json(_Key(**stated))

    @classmethod
    def from_json(cls, data: Any) -> Key:
        stated = msgspec.structs.asdict(_whole(data, _Key))
        stated["problem"] = problem_from_json(stated["problem"])
        return cls(**stated)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    key: Key
    ranking: Ranking

    def to_json(self) -> dict[str, Any]:
        ranking = self.ranking
        known = None if ranking.known == _first_kinds(ranking.trials) else sorted(ranking.known)
        data = _to_json(
            _Entry(FORMAT, self.key.to_json(), ranking.effort, ranking.trials, known, ranking.brief)
        )
        if not ranking.effort.frugal:
            data["effort"].pop("frugal", None)
        return data

    @classmethod
    def from_json(cls, data: Any) -> Entry:
        """Raises ValueError, naming the field, unless `data` is a whole and sound entry."""
        check_format(data)
        entry = msgspec.convert(data, _Entry)
        key, timed = Key.from_json(entry.key), [each for each in entry.ranking if not each.dropped]
        if not timed or any(None in (trial.workspace, trial.time) for trial in timed):
            raise ValueError("the ranking needs a timed candidate, and a reason for any other")
        if not any(registry.known(trial.name) for trial in timed):  # later names are skipped
            registry.parse(timed[0].name)
        known = _first_kinds(entry.ranking) if entry.known is None else frozenset(entry.known)
        return cls(key, Ranking(entry.ranking, entry.effort, known, entry.brief))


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


S = TypeVar("S", bound=msgspec.Struct)
_Count = Annotated[int, msgspec.Meta(gt=0, le=2**63 - 1)]
_Axes = Annotated[tuple[_Count, ...], msgspec.Meta(min_length=1, max_length=3)]


class _Entry(msgspec.Struct, omit_defaults=True):
    format: int
    key: dict[str, Any]
    effort: Effort
    ranking: tuple[Trial, ...]
    known: list[str] | None = None
    brief: bool = False


class _Key(msgspec.Struct, omit_defaults=True):
    problem: dict[str, Any]
    allow_tf32: bool
    strict_nan: bool
    gpu: str
    processors: int
    cudnn: int
    cuda: int
    environment: str
    allow_transforms: bool = False


class _Problem(msgspec.Struct, omit_defaults=True, rename={"pass_": "pass"}):
    pass_: Pass
    n: _Count
    c: _Count
    k: _Count
    size: _Axes
    kernel: _Axes
    stride: _Axes
    padding: Padding
    dilation: _Axes
    groups: _Count
    dtype: str
    channels_last: bool
    mirrored: bool
    bias: bool
    scaled: bool
    accumulates: bool
    alignment: _Count
    wide: bool = False
    residual: bool = False
    wide_bias: bool = False
    conjugated: bool = False
    activation: str = ""
    ops: list[list[list[Any]]] | None = None  # those that no flag stands for


_SHARED = set(_Problem.__struct_fields__) & {field.name for field in fields(Problem)}


def _to_json(record: msgspec.Struct) -> dict[str, Any]:
    return dict(msgspec.to_builtins(record))


def _whole(data: Any, kind: type[S]) -> S:
    """For a record in which an unknown field may change what it is about."""
    record = msgspec.convert(data, kind)
    if unknown := data.keys() - set(kind.__struct_encode_fields__):
        raise LaterReleaseError(f"the key has an unknown field, {min(unknown)!r}")
    return record


def problem_to_json(p: Problem) -> dict[str, Any]:
    fusion, others = p.fusion, p.fusion.without(Blended, Unrounded)
    stated = _Problem(
        **{name: getattr(p, name) for name in _SHARED},
        bias=Bias in fusion,
        scaled=Scale in fusion,
        accumulates=Accumulate in fusion,
        wide=Unrounded in fusion,
        residual=Residual in fusion,
        wide_bias=p.bias_dtype != p.dtype,
        activation=fusion.activation.name,
        ops=None if others == PLAIN else others.to_data(),
    )
    return _to_json(stated)


def problem_from_json(data: dict[str, Any]) -> Problem:
    p = _whole(data, _Problem)
    if len({len(axes) for axes in (p.size, p.kernel, p.stride, p.padding, p.dilation)}) > 1:
        raise ValueError("the problem is not a convolution")
    if p.dtype not in DTYPES or p.activation not in FUNCTIONS:
        raise LaterReleaseError("the problem has an unknown dtype or activation")
    try:
        others = Fusion.from_data(p.ops or ())
        hash(others)
    except (KeyError, TypeError):
        raise LaterReleaseError("the problem has an unknown op") from None
    flags = {name: getattr(p, name) for name in ("bias", "residual", "wide_bias", "wide")}
    activation = argument(p.activation, 0.0)
    blended = Fusion.of(
        0.0 if p.scaled else 1.0, float(p.accumulates), activation=activation, **flags
    )
    fusion = others.having(*blended.typical.store)
    return Problem(**{name: getattr(p, name) for name in _SHARED}, fusion=fusion)


def plan_name(key: PlanKey) -> str:
    """What a compiled plan is stored under."""
    fusion = key.problem.fusion
    return json.dumps(
        [key.gpu, key.cudnn, problem_to_json(key.problem), key.engine, fusion.alpha, fusion.beta]
    )
