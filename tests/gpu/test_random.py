"""Every mode against float64, with wild geometry and awkward data. See --problems."""

import random
import re

import pytest
from awkward import KINDS, NOT_FINITE, Awkward
from on_gpu import Case, layer_for
from reference import assert_close, flags, having

from cudnn_select import Cache, CudnnSelectError
from cudnn_select.activations import FUNCTIONS
from cudnn_select.problem import PASSES, Problem
from cudnn_select.runtime import replay

pytestmark = pytest.mark.gpu

SHARES = 32
ALWAYS = [{"algo": mode} for mode in ("heuristic", "classic:get", "instant")] + [
    {"deterministic": True}
]
IN_TURN = [
    {"algo": mode} for mode in ("timed", "adaptive", "classic:find", "time_once", "guess_once")
]
IN_TURN += [
    {"allow_transforms": True, "algo": "timed"},
    {"workspace_limit": 0, "algo": "heuristic"},
]
IN_TURN += [{"algo": "exhaustive", "time_budget": 0.001}]


def wild_problem(seed):
    pick = random.Random(seed).choice
    rank, even, groups = pick((1, 2, 2, 2, 3)), pick((True, False, False)), pick((1,) * 7 + (2, 3))
    pads = (0, 0, 1, 2, 3, 4, 7, 17, 20) if rank < 3 else (0, 0, 1, 2, 4)

    def axis():
        kernel, dilation, before = pick((1, 1, 2, 3, 3, 5)), pick((1, 1, 1, 2, 3)), pick(pads)
        padding = before, before if even else pick(pads)
        size = max(1, dilation * (kernel - 1) + 1 - sum(padding)) + pick((0, 1, 2, 6, 13 // rank))
        return size, kernel, pick((1, 1, 1, 2, 3, 4, 7)), padding, dilation

    c, k = (groups * pick((1, 2, 3, 8, 8, 16, 32)) for _ in range(2))
    geometry = zip(*(axis() for _ in range(rank)), strict=True)
    precision = pick(("float16", "bfloat16", "float32", "tf32", "tf32", "float64", "complex64"))
    dtype = "float32" if precision == "tf32" else precision
    more = {name: pick((True, False)) for name in ("channels_last", "mirrored")}
    more |= {name: pick((True, False, False)) for name in ("bias", "scaled", "accumulates")}
    p = having(Problem(pick(PASSES), pick((1, 2, 5)), c, k, *geometry, groups, dtype), **more)
    mixed = p.number.narrow and pick((True, False, False))
    p = having(p, variable=pick((True,) + (False,) * 4), wide=mixed and p.written == "w")
    if p.pass_ == "forward":
        activation = pick(("", "", "relu", "relu", *FUNCTIONS))
        residual = pick((True, False, False))
        p = having(
            p,
            activation="" if p.number.complex else activation,
            residual=residual,
            wide_bias=mixed and flags(p).bias,
        )
    return p, precision


def takes_transforms(mode):
    algo = mode.get("algo", "")
    return mode.get("allow_transforms") or algo.startswith(("heuristic", "classic", "guess"))


@pytest.mark.parametrize("share", range(SHARES))
def test_every_mode_is_right(share, request, monkeypatch):
    monkeypatch.setattr(replay, "may_capture", lambda: True)
    monkeypatch.setattr(replay, "_SIGHTINGS", 1)
    wrong = []
    for seed in range(share, request.config.getoption("--problems"), SHARES):
        p, precision = wild_problem(seed)
        case, odd = Case(p), [Awkward(p, kind, seed) for kind in KINDS]
        usual = {"cache": Cache(None), "allow_tf32": precision == "tf32", "time_budget": 0.01}
        for mode in (*ALWAYS, IN_TURN[seed % len(IN_TURN)]):
            try:
                choice = case.check(conv := layer_for(p, **usual | mode), precision)
                for each in odd:
                    if each.kind in NOT_FINITE or not takes_transforms(mode):
                        each.check(conv, precision)
                for _ in range(2):  # the second is a replay
                    case.old[...] = case.upload(case.host[3])
                    assert_close(case.run(conv, case.old), case.expected, precision)
            except (AssertionError, CudnnSelectError) as error:
                if "workspace_limit" not in mode or "more than the limit" not in str(error):
                    wrong.append(f"seed {seed}, {mode}, {p!r}: {str(error)[:300]}")
                continue
            for trial in choice.ranking:  # for -rP
                if re.search("from float64|outputs|strict_nan|alpha|zeros", trial.dropped or ""):
                    print(
                        f"passed over: seed {seed}, {trial.name}, {precision} {p}: {trial.dropped}"
                    )
    assert not wrong, "\n".join(wrong)
    assert replay._recorded
