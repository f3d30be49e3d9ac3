"""cuDNN's heuristic for a GPU that is not here, from its device profile."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from ..candidates.builder import Builder
from ..candidates.cudnn.ranking import in_cudnn_order
from ..candidates.lowering import lower_within_limit
from ..candidates.rewrites.split import split_if_huge
from ..errors import ArgumentError, CudnnError, UnsupportedError, WrongResultError
from ..lowlevel import DeviceProfile
from ..policy import Policy
from ..problem import Pass
from ..runtime.cuda import missing_gpu
from ..runtime.hardware import Hardware
from ..tuning.algo import policy_under
from ..tuning.choice import Choice, Trial
from ..workloads.layer import Layer
from .output import say

_LARGEST_PROFILE = 2**16


def _read(path: Path) -> DeviceProfile:
    with path.open("rb") as file:
        data = file.read(_LARGEST_PROFILE)
    try:
        profile = DeviceProfile(json.dumps(json.loads(data)))
        Hardware.from_profile(profile)
    except (ValueError, KeyError, TypeError, CudnnError) as error:
        raise ArgumentError(
            f"{path} is not a profile from `cudnn-select info --save-profile`: {error}"
        ) from None
    return profile


def profile_to_use(path: Path | None) -> DeviceProfile | None:
    """The given profile, the bundled one if there is no GPU, or None to use the GPU."""
    if path is None:
        if (reason := missing_gpu()) is None:
            return None
        say(f"No GPU to run on: {reason}")
    profile = DeviceProfile.bundled() if path is None else _read(path)
    say(
        f"Nothing is timed. These are cuDNN's heuristic choices for "
        f"{'the bundled' if path is None else 'the'} "
        f"{profile.name} profile, which covers precompiled engines only."
    )
    return profile


def ranking(profile: DeviceProfile, layer: Layer, pass_: Pass, policy: Policy) -> Iterator[Trial]:
    """cuDNN's ranking, with each candidate's workspace or the reason that it cannot run."""
    policy = policy_under("heuristic", layer.policy(policy))
    builder = Builder(profile, Hardware.from_profile(profile), policy)
    p = layer.problem(pass_)
    for candidate in in_cudnn_order(p, builder, split_if_huge(p) if p.written == "w" else ()):
        try:
            program = lower_within_limit(candidate, p.typical, builder)
            if program.suspect:
                raise WrongResultError(program.suspect.reason)
            yield Trial(candidate.name, program.workspace, notes=program.notes)
        except (UnsupportedError, CudnnError) as error:
            yield Trial.refused(candidate.name, error)


def first_choice(profile: DeviceProfile, layer: Layer, pass_: Pass, policy: Policy) -> Choice:
    dropped: list[Trial] = []
    for trial in ranking(profile, layer, pass_, policy):
        if not trial.dropped:
            return Choice(trial.name, trial.workspace or 0, None, "heuristic", (trial, *dropped))
        dropped.append(trial)
    raise UnsupportedError("no precompiled engine runs it within the policy")
