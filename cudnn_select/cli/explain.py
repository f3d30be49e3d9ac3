"""The explain command."""

from __future__ import annotations

from dataclasses import replace

import typer

from ..dtypes import tolerance
from ..errors import ArgumentError, CudnnSelectError, InstallationError, UnsupportedError
from ..lowlevel import DeviceProfile
from ..problem import Pass
from ..workloads.layer import Layer
from . import offline
from .exercise import Exercise, make_layer
from .options import ProfileFlag, Rules, WorkloadFlags, with_shared_flags
from .output import Status, say


def _predicted(layer: Layer, pass_: Pass, rules: Rules, profile: DeviceProfile) -> str:
    trials = tuple(offline.ranking(profile, layer, pass_, rules.policy))
    return replace(
        offline.first_choice(profile, layer, pass_, rules.policy), ranking=trials
    ).table()


def _run(layer: Layer, pass_: Pass, rules: Rules) -> str:
    conv = make_layer(layer, rules.policy, algo={pass_: rules.algo}, cache=rules.choices)
    exercise = Exercise(layer, pass_)
    error = exercise.error(exercise.call(conv)())
    text = f"{conv.choice(pass_).table()}\nerror against float64: {error:.1e}"
    if not error < tolerance(exercise.problem.dtype, layer.policy(rules.policy).allow_tf32):
        raise UnsupportedError(f"the result is wrong\n{text}")
    return text


@with_shared_flags
def explain(flags: WorkloadFlags, rules: Rules, device_profile: ProfileFlag = None) -> None:
    """Show every candidate for one layer: its time, workspace and notes, or why it was dropped."""
    jobs, status = flags.jobs(rules), Status.DONE
    if len(names := list(dict.fromkeys(layer.name for layer, _ in jobs))) > 1:
        raise ArgumentError(
            f"the workload has {len(names)} layers; pick one, as in --layer {names[0]}"
        )
    problems = [layer.problem(pass_) for layer, pass_ in jobs]
    profile = offline.profile_to_use(device_profile)
    for (layer, pass_), problem in zip(jobs, problems, strict=True):
        try:
            text = (
                _predicted(layer, pass_, rules, profile) if profile else _run(layer, pass_, rules)
            )
        except InstallationError:
            raise
        except CudnnSelectError as error:
            say(f"error: {error}")
            status = Status.FAILED
        else:
            heading = f"{pass_}, which is the {problem}" if layer.transposed else problem
            print(f"{heading}\n{text}\n")
    raise typer.Exit(status)
