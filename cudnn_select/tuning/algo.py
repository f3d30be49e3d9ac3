"""The `algo` argument: a mode or a pinned candidate for each pass."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import replace

from ..candidates import registry
from ..candidates.kind import Candidate
from ..errors import ArgumentError, ArgumentTypeError
from ..policy import Policy
from ..problem import PASSES, Pass, as_pass

AlgoArgument = str | Mapping[str, str]

#: Theano's modes, as the mode that makes each choice.
THEANO = {
    "guess_once": "heuristic",
    "guess_on_shape_change": "heuristic",
    "time_once": "timed",
    "time_on_shape_change": "timed",
}
_CUDNNS = "heuristic", "classic:get", "classic:find"
MODES = ("timed", "instant", "adaptive", "exhaustive", *_CUDNNS, *THEANO)
SEARCHING = "timed", "exhaustive", "adaptive", "time_on_shape_change"
DEFAULT = "timed"


def _mode_or_pin(name: object) -> str | Candidate:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"algo takes a name, or a dict of names by pass, not {name!r}")
    if name in MODES:
        return name
    try:
        return registry.parse(name)
    except ArgumentError as error:
        guess = "".join(f" Did you mean {m!r}?" for m in difflib.get_close_matches(name, MODES, 1))
        raise ArgumentError(
            f"algo={name!r} is neither a mode ({', '.join(MODES)}) nor a candidate: {error}.{guess}"
        ) from None


def by_pass(algo: AlgoArgument) -> dict[Pass, str | Candidate]:
    """A mode holds for every pass. A bare pin is for the forward pass, and the rest are timed."""
    defaults: dict[Pass, str | Candidate] = dict.fromkeys(PASSES, DEFAULT)
    if isinstance(algo, Mapping):
        return defaults | {as_pass(pass_): _mode_or_pin(name) for pass_, name in algo.items()}
    found = _mode_or_pin(algo)
    return dict.fromkeys(PASSES, found) if isinstance(found, str) else defaults | {"forward": found}


def policy_under(algo: str | Candidate, policy: Policy) -> Policy:
    """The policy as it holds for one pass. Whoever names cuDNN's own choice, or a pin, gets it."""
    is_named = not isinstance(algo, str) or THEANO.get(algo, algo) in _CUDNNS
    if is_named and not policy.allow_transforms:
        policy = replace(policy, allow_transforms=True)
    if policy.allow_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0":
        policy = replace(policy, allow_tf32=False)
    return policy
