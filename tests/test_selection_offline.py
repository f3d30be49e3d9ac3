"""Policy, bars and families, with cuDNN's real engines for the bundled profile."""

import sys

import pytest
from on_gpu import plain

from cudnn_select import Cache
from cudnn_select.candidates import registry, variations
from cudnn_select.candidates.barred import is_barred
from cudnn_select.candidates.base import Builder
from cudnn_select.errors import UnsupportedError
from cudnn_select.lowlevel import DeviceProfile
from cudnn_select.policy import Policy
from cudnn_select.problem import PASSES
from cudnn_select.runtime.hardware import Hardware
from cudnn_select.tuning.bench import slice_of
from cudnn_select.tuning.compilers import OUT_OF_TIME, Pool
from cudnn_select.tuning.selection import Chooser

RESNET = {"n": 64, "c": 64, "k": 64, "size": (56, 56)}


def chooser(problem, **policy):
    profile = DeviceProfile.bundled()
    builder = Builder(profile, Hardware.from_profile(profile), Policy(**policy))
    return Chooser(problem, builder, Cache(None), may_run=False)


@pytest.mark.parametrize("pass_", PASSES)
def test_the_heuristic_keeps_to_the_policy(pass_):
    def first(**policy):
        return chooser(plain(pass_, **RESNET), **policy).heuristic().choice.ranking[0]

    assert "TENSOR_CORE" in first(allow_tf32=True).notes
    assert "TENSOR_CORE" not in first().notes
    assert "NONDETERMINISTIC" not in first(deterministic=True).notes
    assert not {"FFT", "WINOGRAD"} & set(first(strict_nan=True).notes)
    assert first(allow_tf32=True, workspace_limit=0).workspace == 0


def test_a_pin_that_breaks_the_policy_raises_and_lists_others():
    p = plain(**RESNET)
    pin = registry.parse(chooser(p, allow_tf32=True).heuristic().choice.name)
    with pytest.raises(
        UnsupportedError, match=r"(?s)allow_tf32 is False.*These can run it:\n  engine"
    ):
        chooser(p).pinned(pin)


def test_a_barred_engine_cannot_even_be_pinned():
    p = plain("backward_filter", size=(15,), kernel=5, stride=4, channels_last=True)
    with pytest.raises(UnsupportedError, match="known to give wrong results"):
        chooser(p.replace(padding=((0, 2),))).pinned(registry.parse("engine1"))


def test_bars_are_scoped_by_rank_version_and_gpu():
    volume = plain(size=(4, 4, 4))
    assert [is_barred(volume, 23, version, 90) for version in (90700, 91402, 91500)] == [0, 1, 0]
    assert [is_barred(plain(), 5, version, 90) for version in (92300, 92301, 92400)] == [0, 1, 0]
    assert [is_barred(plain(), 58, 92300, capability) for capability in (90, 120)] == [0, 1]
    assert not is_barred(plain("backward_data"), 23, 91900, 90)
    assert is_barred(volume.replace(pass_="backward_data"), 23, 99999, 90)


def families(p):
    return {f.name: f.estimate for f in registry.families(p, chooser(p).builder, 4)}


def test_estimates_favour_folds_only_where_channels_are_few():
    shared = {"dtype": "float16", "channels_last": True}
    ordinary, thin = (
        families(plain(**RESNET, **shared)),
        families(plain(**RESNET | {"c": 3, "k": 2, "kernel": 7}, **shared)),
    )
    assert min(ordinary, key=ordinary.get) == ""
    assert len(ordinary) <= 3
    assert "fold" in min(thin, key=thin.get)
    assert all(registry.parse(f"{name}/gemm").name == f"{name}/gemm" for name in thin if name)


def test_knobs_turn_one_at_a_time_and_a_split_fits_a_limit():
    found = chooser(p := plain(**RESNET, dtype="float16"))
    leader = registry.parse(found.heuristic().choice.name)
    for knob in variations.knobs_of(leader, p, found.builder):
        for other in variations.turned(leader, knob, p, found.builder):
            assert [k for k, _ in set(other.config.knobs) - set(leader.config.knobs)] == [knob]
    smaller = variations.split_to_fit(leader, 2**23, p, found.builder)
    assert smaller.name == f"split8/{leader.name}"
    assert found.prepare(smaller).workspace <= 2**23 < found.prepare(leader).workspace


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_huge_batch_is_split_to_reach_the_fast_engines(dtype, channels_last):
    shape = {"n": 64, "c": 128, "k": 128, "size": (513, 513), "stride": 2, "pad": 0}
    p = plain("backward_filter", **shape, dtype=dtype, channels_last=channels_last)
    for policy in ({}, {"deterministic": True}):
        first = chooser(p, **policy).heuristic().choice.ranking[0]
        assert first.name.startswith("split32/engine")
        assert "TENSOR_CORE" in first.notes
    for pass_ in PASSES:
        whole, *others = families(p.replace(pass_=pass_))
        assert (whole, others[0]) == ("", "split32")
        assert channels_last or "split32/transpose" in others
    assert not any("split" in name for name in families(p.replace(n=32)))


def test_only_large_problems_are_tried_on_a_slice():
    assert slice_of(plain()) is None
    blur = plain(n=1, c=1, k=1, size=(2048, 2048), kernel=15, pad=7)
    assert slice_of(blur).size == (128, 2048)


def test_a_worker_that_crashes_or_overruns_costs_only_its_request():
    worker = """
import json, os, sys, time
for line in sys.stdin:
    request = json.loads(line)
    os.abort() if request == "crash" else time.sleep({"hang": 60, "slow": 1}.get(request, 0))
    print(json.dumps({"plan": request * 100_000}), flush=True)
"""
    pool = Pool([sys.executable, "-c", worker])
    first, crashed, hung, last = pool.map(["a", "crash", "hang", "b"], 2, seconds=60, patience=3)
    # Work under way when the time is up is finished, and its worker is kept.
    slow, never = pool.map(["slow", "c"], 1, seconds=0.5, patience=60)
    assert (slow.failure, never.failure, len(pool)) == (None, OUT_OF_TIME[0], 1)
    pool.close()
    assert (first.answer["plan"], last.answer["plan"]) == ("a" * 100_000, "b" * 100_000)
    assert "status -6" in crashed.failure
    assert hung.failure == OUT_OF_TIME[1]
