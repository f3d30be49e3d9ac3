"""Modes, keys and the search's strategy, on the CPU machine with scripted timings."""

import re

import pytest
from on_gpu import Case, layer_for, plain
from reference import assert_close

from cudnn_select import Cache
from cudnn_select.tuning.choice import Trial
from cudnn_select.tuning.ranking import Effort, Ranking

SMALL = plain(n=2, c=8, k=8, size=(6, 6), dtype="float16", channels_last=True)


def choose(cpu, p=SMALL, **options):
    """The choice, and whether anything was timed for it."""
    cpu.timed.clear()
    case, conv = Case(p), layer_for(p, **options)
    assert_close(case.run(conv), case.expected, p.dtype)
    return conv.choice(p.pass_), bool(cpu.timed)


def test_the_search_finds_an_engine_that_cudnn_ranks_low(cpu):
    first, timed = choose(cpu, algo="heuristic", cache=Cache(None))
    assert (first.source, timed) == ("heuristic", False)
    engines = [
        t.name for t in choose(cpu, cache=Cache(None))[0].ranking if t.time and "/" not in t.name
    ]
    last = max(int(re.match(r"engine(\d+)", name)[1]) for name in engines if name != first.name)
    cpu.seconds = lambda config, _: 5e-6 if config.engine == last else 2e-5
    choice, timed = choose(cpu, cache=Cache(None))
    assert (choice.source, timed, choice.time) == ("timed", True, 5e-6)
    assert choice.name.startswith(f"engine{last}")


def test_the_search_finds_a_fold_where_channels_are_few(cpu):
    cpu.seconds = lambda _, p: 1e-5 if p.c >= 16 else 1e-3
    choice, _ = choose(cpu, SMALL.replace(c=3, k=3, size=(16, 16)), cache=Cache(None))
    assert re.match("(flip/)?(fold|block|rowfold)", choice.name)


def test_a_stored_search_serves_its_own_key_alone(cpu, tmp_path, monkeypatch):
    p = SMALL.replace(dtype="float32")

    def source(p, **options):
        return choose(cpu, p, cache=Cache(tmp_path), time_budget=0.01, **options)[0].source

    assert [source(p), source(p), source(p, workspace_limit="1GiB")] == [
        "timed",
        "stored",
        "stored",
    ]
    assert source(p, allow_tf32=True) == source(p, strict_nan=True) == "timed"
    assert source(p.replace(bias=True)) == source(p.replace(n=1)) == "timed"
    assert [source(SMALL), source(SMALL, allow_tf32=True)] == ["timed", "stored"]
    assert source(p, algo="heuristic") == source(p, deterministic=True) == "heuristic"
    assert source(p, algo="adaptive") == "stored"
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert source(p) == "timed"


@pytest.mark.parametrize("mode", ["guess_once", "time_once"])
def test_a_once_mode_keeps_its_first_choice(cpu, mode):
    conv = layer_for(SMALL, algo=mode, cache=Cache(None), time_budget=0.02)
    first = Case(SMALL).check(conv)
    assert bool(cpu.timed) == (mode == "time_once")
    cpu.timed.clear()
    assert Case(SMALL.replace(size=(9, 7))).check(conv).name == first.name
    assert not cpu.timed


def test_host_times_from_before_replays_do_not_decide():
    chatty, quiet = Trial("flip/engine1", 0, 10e-6, 36e-6), Trial("engine2", 0, 20e-6, 12e-6)
    near = Trial("engine3", 0, 19e-6, 12e-6)
    assert Ranking((quiet, near, chatty), Effort(1)).for_today() == (chatty, quiet, near)
