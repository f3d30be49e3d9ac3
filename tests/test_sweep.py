"""The sweep of compiled engines: cuDNN's real lists, with a scripted compiler and timer."""

import pytest
from on_gpu import plain
from test_search import Scripted, ScriptedBench
from test_selection_offline import RESNET, chooser

from cudnn_select.candidates import registry, variations
from cudnn_select.candidates.rewrites.transpose import Transpose
from cudnn_select.tuning.compilers import OUT_OF_TIME
from cudnn_select.tuning.ranking import Effort
from cudnn_select.tuning.search import Search
from cudnn_select.tuning.sweep import Sweep

HALF = plain(**RESNET, dtype="float16", channels_last=True)


def sweep(problem, chains, accepts, microseconds, refusal="not supported"):
    """The search, after one precompiled engine took 100 us, and the names that were compiled."""
    bench, built = ScriptedBench(), []
    search, prepare = Search(bench, Effort(10, exhaustive=True)), bench.prepare
    search.attempt(Scripted("precompiled", 100))
    bench.prepare = lambda candidate: prepare(Scripted(candidate.name, microseconds))

    def compiler(candidates, *_):
        built.extend(each.name for each in candidates if accepts(each.name))
        return [(each, None if accepts(each.name) else refusal) for each in candidates]

    Sweep(search, problem, chooser(problem, allow_tf32=True).builder, compiler).run(chains, [])
    return search, built


def names(problem, chain=()):
    found = variations.configurations(chain, problem, chooser(problem, allow_tf32=True).builder)
    return [[candidate.name for candidate in engine] for engine in found]


def test_only_the_latest_engine_that_accepts_is_swept():
    later, native, _ = names(HALF)
    search, built = sweep(HALF, [()], lambda name: name not in later, 105)
    assert built == native
    assert not search.cut_short


def test_an_engine_that_starts_far_behind_is_left():
    later, native, _ = names(HALF)
    search, built = sweep(HALF, [()], lambda name: name not in later, 150)
    assert built == native[:16]
    assert "too far behind" in search.trials[native[-1]].dropped


def test_a_rewrite_on_the_latest_engine_goes_before_an_older_engine():
    p, chain = plain(**RESNET), (Transpose(),)
    native, older = names(p, chain)[1], names(p)[-1]
    assert sweep(p, [(), chain], lambda name: name in native + older, 90)[1] == native


def test_running_out_of_time_is_not_a_finished_search():
    assert sweep(HALF, [()], lambda _: False, 90, OUT_OF_TIME[0])[0].cut_short


@pytest.mark.parametrize(("dtype", "parts"), [("float32", {13, 26, 52}), ("float16", {None})])
def test_a_filter_gradient_is_cut_into_parts_unless_they_would_be_16_bit(dtype, parts):
    p = HALF.replace(pass_="backward_filter", dtype=dtype)
    later = names(p)[0]
    built = sweep(p, [()], lambda name: name not in later, 90)[1]
    knobs = ({k.name: v for k, v in registry.parse(name).config.knobs} for name in built)
    assert {each.get("SPLIT_K_SLC") for each in knobs} == parts


def test_a_compiled_plan_is_found_whether_alpha_is_an_int_or_a_float():
    leaf, builder = registry.parse(names(HALF)[0][0]), chooser(HALF).builder
    assert leaf.plan_key(HALF, builder, 1, 0) == leaf.plan_key(HALF, builder, 1.0, 0.0)
