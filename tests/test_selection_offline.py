"""Policy, bars and families, with cuDNN's real engines for the bundled profile."""

import contextlib
import itertools
import re
import sys

import pytest
from hypothesis import given
from on_gpu import Case, offline_builder, pinned, plain
from strategies import problems

from cudnn_select import Conv2d, CudnnSelectError
from cudnn_select.candidates import registry
from cudnn_select.candidates.cudnn import barred, variations
from cudnn_select.candidates.cudnn.ranking import as_cudnn_ranks
from cudnn_select.candidates.families import families, split_to_fit
from cudnn_select.candidates.lowering import lower, lower_within_limit
from cudnn_select.errors import UnsupportedError
from cudnn_select.problem import PASSES
from cudnn_select.tuning.search.bounds import slices
from cudnn_select.tuning.search.compilers import OUT_OF_TIME, Pool

RESNET = {"n": 64, "c": 64, "k": 64, "size": (56, 56)}


def first(p, **policy):
    """The name and the program of cuDNN's first engine within the policy."""
    rules = offline_builder(**policy)
    for candidate in as_cudnn_ranks(p, rules):
        with contextlib.suppress(CudnnSelectError):
            program = lower_within_limit(candidate, p, rules)
            if not program.suspect:
                return candidate, program
    raise AssertionError("nothing runs")


@pytest.mark.parametrize("pass_", PASSES)
def test_lowering_keeps_to_the_policy(pass_):
    def notes(**policy):
        return first(plain(pass_, **RESNET), **policy)[1].notes

    assert "TENSOR_CORE" in notes(allow_tf32=True)
    assert "TENSOR_CORE" not in notes()
    assert "NONDETERMINISTIC" not in notes(deterministic=True)
    assert first(plain(pass_, **RESNET), allow_tf32=True, workspace_limit=0)[1].workspace == 0


def test_a_pin_that_breaks_the_policy_raises_and_lists_others(cpu):
    pin = first(p := plain(**RESNET), allow_tf32=True)[0].name
    with pytest.raises(
        UnsupportedError, match=r"(?s)allow_tf32 is False.*These can run it:\n  engine"
    ):
        Conv2d(padding=1, algo=pin).prepare("forward", p.shape("x"), p.shape("w"), p.dtype)


def test_a_barred_engine_cannot_even_be_pinned(cpu):
    p = plain("backward_filter", size=(15,), kernel=5, stride=4, channels_last=True)
    case = Case(p.replace(padding=((0, 2),)))
    with pytest.raises(UnsupportedError, match="known to give wrong results"):
        case.run(pinned(case.p, "engine1"))


def is_barred(*where):
    try:
        return bool(barred.suspicion(*where))
    except UnsupportedError:
        return True


def test_bars_are_scoped_by_rank_version_and_gpu():
    volume = plain(size=(4, 4, 4))
    assert [is_barred(volume, 23, version, 90) for version in (90700, 91402, 91500)] == [0, 1, 0]
    assert [is_barred(plain(), 5, version, 90) for version in (92300, 92301, 92400)] == [0, 1, 0]
    assert [is_barred(plain(), 58, 92300, capability) for capability in (90, 120)] == [0, 1]
    assert not is_barred(plain("backward_data"), 23, 91900, 90)
    assert is_barred(volume.replace(pass_="backward_data"), 23, 99999, 90)


@pytest.mark.parametrize(
    ("engine", "p", "harmless"),
    [
        (73, plain("backward_data", pad=17), {"padding": ((16, 16),) * 2}),
        (59, plain("backward_data", kernel=2, stride=4, pad=3, mirrored=True), {"stride": (3, 3)}),
        (17, plain("backward_filter", kernel=5), {"kernel": (3, 3)}),
        (61, plain("backward_filter", dtype="float16"), {"dtype": "float32"}),
    ],
)
def test_bars_are_scoped_by_geometry_and_dtype(engine, p, harmless):
    assert is_barred(p, engine, 91900, 90)
    assert not is_barred(p.replace(**harmless), engine, 91900, 90)


def estimates(p):
    return {family.name: family.estimate for family in families(p, offline_builder(), 4)}


def test_estimates_favour_folds_only_where_channels_are_few():
    shared = {"dtype": "float16", "channels_last": True}
    ordinary, thin = (
        estimates(plain(**RESNET, **shared)),
        estimates(plain(**RESNET | {"c": 3, "k": 2, "kernel": 7}, **shared)),
    )
    assert min(ordinary, key=ordinary.get) == ""
    assert len(ordinary) <= 3
    assert "fold" in min(thin, key=thin.get)
    assert all(registry.parse(f"{name}/gemm").name == f"{name}/gemm" for name in thin if name)


def test_knobs_turn_one_at_a_time_and_a_split_fits_a_limit():
    p, rules = plain(**RESNET, dtype="float16"), offline_builder()
    leader, program = first(p)
    for knob in variations.knobs_of(leader, p, rules):
        for other in variations.turned(leader, knob, p, rules):
            changed = set(other.solver.config.knobs) - set(leader.solver.config.knobs)
            assert [each for each, _ in changed] == [knob]
    smaller = split_to_fit(leader, 2**23, p, rules)
    assert smaller.name == f"split8/{leader.name}"
    assert lower(smaller, p, rules).workspace <= 2**23 < program.workspace


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_huge_batch_is_split_to_reach_the_fast_engines(dtype, channels_last):
    shape = {"n": 64, "c": 128, "k": 128, "size": (513, 513), "stride": 2, "pad": 0}
    p = plain("backward_filter", **shape, dtype=dtype, channels_last=channels_last)
    for policy in ({}, {"deterministic": True}):
        candidate, program = first(p, **policy)
        assert re.match("split32/(block1x1/)?mma", candidate.name)
        assert "TENSOR_CORE" in program.notes
    for pass_ in PASSES:
        whole, *others = estimates(p.replace(pass_=pass_))
        assert (whole, others[0]) == ("", "split32")
        assert channels_last or "split32/transpose" in others
    assert not any("split" in name for name in estimates(p.replace(n=32)))


@given(problems(channels=(1, 3, 20, 64), kernels=(1, 3, 8, 31), batches=(1, 40)))
def test_slices_shrink_along_every_axis(p):
    ladder = [p, *slices(p)]
    assert all(a.flops / 20 < b.flops < a.flops for a, b in itertools.pairwise(ladder))
    least = ladder[-1]
    assert (least.n, max(least.out_size)) == (1, 1)
    assert max(least.kernel) <= 3
    assert max(least.c, least.k) < 16 * least.groups
    assert min(min(each.size) for each in ladder) > 0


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
