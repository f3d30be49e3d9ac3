"""The sweep of compiled engines: cuDNN's real lists, with a scripted compiler and timer."""

import pytest
from on_gpu import offline_builder, plain
from test_search import Scripted, ScriptedBench
from test_selection_offline import RESNET

from cudnn_select import CudnnSelectWarning, errors
from cudnn_select.candidates import registry
from cudnn_select.candidates.cudnn import variations
from cudnn_select.candidates.cudnn.engine import graph_of, ranked_engines
from cudnn_select.candidates.kind import innermost
from cudnn_select.candidates.lowering import lower
from cudnn_select.candidates.rewrites.transpose import Transpose
from cudnn_select.lowlevel import Plan
from cudnn_select.tuning.ranking import Effort
from cudnn_select.tuning.search.compilers import BROKEN, OUT_OF_TIME
from cudnn_select.tuning.search.score import Search
from cudnn_select.tuning.search.sweep import Sweep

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

    Sweep(search, problem, offline_builder(allow_tf32=True), compiler).run(chains, [])
    return search, built


def names(problem, chain=()):
    found = variations.configurations(chain, problem, offline_builder(allow_tf32=True))
    return [[candidate.name for candidate in engine] for engine in found]


@pytest.mark.parametrize("refusing", [0, 1])
def test_only_the_latest_engine_that_accepts_is_swept(refusing):
    engines = names(HALF)  # how many there are depends on cuDNN's version
    refused = {name for engine in engines[:refusing] for name in engine}
    search, built = sweep(HALF, [()], lambda name: name not in refused, 105)
    assert built == engines[refusing]
    assert not search.cut_short


def test_an_engine_that_starts_far_behind_is_left():
    *later, native, _ = names(HALF)
    search, built = sweep(HALF, [()], lambda name: all(name not in e for e in later), 150)
    assert built == native[:16]
    assert "too far behind" in search.trials[native[-1]].dropped


def test_a_rewrite_on_the_latest_engine_goes_before_an_older_engine():
    p, chain = plain(**RESNET), (Transpose(),)
    native, older = names(p, chain)[-2], names(p)[-1]
    assert sweep(p, [(), chain], lambda name: name in native + older, 90)[1] == native


def test_running_out_of_time_is_not_a_finished_search():
    assert sweep(HALF, [()], lambda _: False, 90, OUT_OF_TIME[0])[0].cut_short


@pytest.mark.parametrize(("dtype", "parts"), [("float32", {13, 26, 52}), ("float16", {None})])
def test_a_filter_gradient_is_cut_into_parts_unless_they_would_be_16_bit(dtype, parts):
    p = HALF.replace(pass_="backward_filter", dtype=dtype)
    later = names(p)[0]
    built = sweep(p, [()], lambda name: name not in later, 90)[1]
    knobs = ({k.name: v for k, v in registry.parse(name).solver.config.knobs} for name in built)
    assert {each.get("SPLIT_K_SLC") for each in knobs} == parts


@pytest.mark.parametrize("rewrite", ["", "transpose/"])
def test_a_plan_that_a_worker_made_is_not_compiled_again(rewrite):
    """Without a driver nothing can be compiled, so a precompiled plan stands in."""
    p = HALF.replace(channels_last=not rewrite)
    builder, candidate = offline_builder(), registry.parse(rewrite + names(HALF)[1][0])
    chain, leaf = candidate
    inner = innermost(chain, p)
    plan = Plan(graph_of(inner, builder), next(ranked_engines(inner, builder)).config)
    builder.compiled[leaf.plan_key(inner, builder)] = plan.to_json()
    assert "COMPILED" in lower(candidate, p, builder).notes


def test_a_search_whose_workers_all_fail_warns_and_is_not_exhaustive(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with pytest.warns(CudnnSelectWarning, match="not exhaustive"):
        search, _ = sweep(HALF, [()], lambda _: False, 90, f"{BROKEN} with status 1")
    effort = search.finish().effort
    assert (effort.exhaustive, effort.finished) == (False, False)
