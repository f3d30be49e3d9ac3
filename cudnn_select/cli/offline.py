"""cuDNN's heuristic for a GPU that is not here, from its device profile."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from ..candidates import registry
from ..candidates.base import Builder, trial_scalars
from ..errors import ArgumentError, CudnnError, UnsupportedError
from ..lowlevel import DeviceProfile
from ..policy import Policy
from ..problem import Pass
from ..runtime.cuda import missing_gpu
from ..runtime.hardware import Hardware
from ..tuning.cache import Cache
from ..tuning.choice import Trial
from ..tuning.selection import Chooser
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
    builder = Builder(profile, Hardware.from_profile(profile), layer.policy(policy))
    problem = layer.problem(pass_).replace(bias=False)  # its kernel needs a GPU to load
    chooser = Chooser(problem, builder, Cache(None), *trial_scalars(problem), may_run=False)
    for candidate in registry.in_cudnn_order(problem, builder, registry.untimed_chain(problem)):
        try:
            launch = chooser.prepare(candidate)
            yield Trial(candidate.name, launch.workspace, notes=launch.notes)
        except (UnsupportedError, CudnnError) as error:
            yield Trial(candidate.name, dropped=str(error))


def first_choice(profile: DeviceProfile, layer: Layer, pass_: Pass, policy: Policy) -> Trial:
    for trial in ranking(profile, layer, pass_, policy):
        if not trial.dropped:
            return trial
    raise UnsupportedError("no precompiled engine runs it within the policy")
