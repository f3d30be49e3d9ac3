"""Modes, keys and the search's strategy, on the CPU machine with scripted timings."""

import functools
import re
import threading
from concurrent.futures import wait

import pytest
from on_gpu import Case, builder, layer_for, plain
from reference import assert_close, having

from cudnn_select import Cache, Conv2d, CudnnSelectWarning
from cudnn_select.candidates import registry
from cudnn_select.candidates.direct.thin import sides
from cudnn_select.policy import Policy
from cudnn_select.runtime import compiler
from cudnn_select.table import Table
from cudnn_select.tuning import adaptive
from cudnn_select.tuning.checking.scratch import GUARD
from cudnn_select.tuning.modes import Tuner
from cudnn_select.tuning.ranking import Effort
from cudnn_select.tuning.search.bench import GpuBench, in_haste
from cudnn_select.tuning.search.score import Search
from cudnn_select.tuning.search.strategy import Strategy
from cudnn_select.tuning.selector import Selector

SMALL = plain(n=2, c=8, k=8, size=(6, 6), dtype="float16", channels_last=True)


@pytest.fixture(autouse=True)
def engines_only(monkeypatch):
    """These problems are thin only to be quick; it is the engines whose times are scripted."""
    monkeypatch.setattr(sides, "MOST_THIN", 0)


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
    assert source(p, allow_tf32=True) == source(p, strict_nan=False) == "timed"
    assert source(having(p, bias=True)) == source(p.replace(n=1)) == "timed"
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


def by_work(fast):
    """Times that follow the work, with one engine ahead."""
    return lambda config, p: (1 if config.engine == fast else 2) * (1e-5 + p.flops * 1e-9)


@pytest.fixture
def tuned(cpu, tmp_path):
    """A folder in which engine 0, which cuDNN ranks last, has won SMALL."""
    cpu.seconds = by_work(0)
    assert choose(cpu, cache=Cache(tmp_path))[0].name == "engine0"
    return tmp_path


@pytest.mark.parametrize("algo", ["instant", "adaptive"])
def test_a_new_size_borrows_the_winner_and_times_nothing(cpu, tuned, algo):
    choice, timed = choose(cpu, SMALL.replace(n=3, size=(7, 5)), algo=algo, cache=Cache(tuned))
    assert (choice.name, choice.source, choice.time, timed) == ("engine0", "borrowed", None, False)
    assert choice.ranking[0].checked
    other, timed = choose(cpu, SMALL.replace(k=16), algo=algo, cache=Cache(tuned))
    assert (other.source, timed) == ("estimated", False)


def test_a_borrowed_winner_that_is_wrong_at_this_size_gives_way(cpu, tuned):
    cpu.fault = lambda config, _: (lambda p, a, b: 0) if config.engine == 0 else None
    choice, _ = choose(cpu, SMALL.replace(n=3), algo="instant", cache=Cache(tuned))
    assert (choice.source, choice.ranking[1].name) == ("borrowed", "engine0")


def test_a_capture_borrows(cpu, tuned):
    case = Case(SMALL.replace(n=3))
    conv = layer_for(case.p, cache=Cache(tuned))
    with cpu.cupy.Stream() as stream:
        stream.begin_capture()
        case.run(conv)
        stream.end_capture()
    assert (conv.choice().name, conv.choice().source) == ("engine0", "borrowed")


def test_timed_stops_early_only_if_a_neighbours_leaders_hold(cpu, tuned):
    p = SMALL.replace(size=(8, 8))
    choice, _ = choose(cpu, p, cache=Cache(tuned))
    assert (choice.name, choice.source) == ("engine0", "timed")
    assert sum(bool(trial.time) for trial in choice.ranking) <= 4 + 10
    assert any(each.ranking.brief for each in Cache(tuned).entries())
    assert choose(cpu, p, cache=Cache(tuned))[0].source == "stored"

    cudnns_first = choose(cpu, p, algo="heuristic")[0].name
    assert next(trial for trial in choice.ranking if trial.name == cudnns_first).time

    fast = int(re.match(r"engine(\d+)", choose(cpu, algo="heuristic")[0].name)[1])
    cpu.seconds = by_work(fast)
    choice, _ = choose(cpu, SMALL.replace(size=(9, 7)), cache=Cache(tuned))
    assert choice.name.startswith(f"engine{fast}")
    assert len(choice.ranking) > 10


def test_an_upgrade_times_only_the_new_kinds_and_loses_nothing(cpu, tmp_path, monkeypatch):
    p = SMALL.replace(c=4, k=4, groups=4)
    with monkeypatch.context() as earlier:
        earlier.setattr(registry, "SOLVERS", [k for k in registry.SOLVERS if k.kind != "depthwise"])
        old, _ = choose(cpu, p, cache=Cache(tmp_path))
    assert choose(cpu, p, algo="instant", cache=Cache(tmp_path))[0].name == old.name
    new, _ = choose(cpu, p, cache=Cache(tmp_path))
    assert new.name.startswith("depthwise")
    engines = {name for names in cpu.timed for name in names if name.startswith("engine")}
    assert engines == {old.name.rpartition("/")[2]}
    assert {trial.name for trial in old.ranking} < {trial.name for trial in new.ranking}
    again, timed = choose(cpu, p, cache=Cache(tmp_path))
    assert (again.name, timed) == (new.name, False)


def test_a_serial_engine_is_never_launched_on_the_whole_problem(cpu):
    p = plain(n=1, c=1, k=1, size=(48_000,), kernel=1023, pad=511, dtype="float64")
    cpu.seconds = lambda config, p: 1e-5 + p.flops * (1e-7 if p.pass_ != "forward" else 1e-11)
    with Selector(p, Policy(), Cache(None)).gate() as gate:
        search = Search(GpuBench(gate, builder(), Effort(1)), Effort(1))
        Strategy(search, p, builder()).run()
    assert cpu.now < 1
    assert search.best < 0.01
    assert any("it could take up to" in (t.dropped or "") for t in search.trials.values())


def test_a_search_that_its_budget_ends_far_from_the_estimate_warns_once(cpu):
    cpu.seconds, cpu.cupy.kernel_seconds["expand"] = lambda *_: 0.02, 0.02
    with pytest.warns(CudnnSelectWarning, match="raise time_budget") as warned:
        [choose(cpu, SMALL.replace(k=k), cache=Cache(None), time_budget=0.03) for k in (8, 16)]
    assert len(warned) == 1


@pytest.mark.parametrize("budget", [1e6, 1e99])
def test_a_vast_budget_stores_what_can_be_read(cpu, tmp_path, budget):
    choose(cpu, cache=Cache(tmp_path), time_budget=budget)
    assert Cache(tmp_path).entries()[0].ranking.effort.seconds < 2**31 / 1000
    assert choose(cpu, cache=Cache(tmp_path), time_budget=budget)[0].source == "stored"


def test_what_fitted_in_scarce_memory_is_kept_until_there_is_more(cpu, tmp_path):
    p = plain(n=8, c=16, k=16, size=(24, 24), dtype="float16")  # cuDNN transposes it
    prepare = functools.partial(
        Conv2d.prepare, pass_="forward", x_shape=p.shape("x"), w_shape=p.shape("w"), dtype=p.dtype
    )
    cpu.leave_free(p.traffic + 10 * GUARD + 100_000)
    with pytest.warns(CudnnSelectWarning, match="it is tuned within"):
        first = prepare(Conv2d(padding=1, cache=Cache(tmp_path)))
    cpu.timed.clear()
    second = prepare(Conv2d(padding=1, cache=Cache(tmp_path)))
    assert (second.choice.name, second.settled, cpu.timed) == (first.choice.name, False, [])
    cpu.cupy.state.limit = 2**34
    third = prepare(Conv2d(padding=1, cache=Cache(tmp_path)))
    assert (third.choice.source, third.settled) == ("timed", True)


def test_a_frugal_search_serves_only_a_frugal_policy(cpu, tmp_path):
    def source(frugal, folder):
        tuner = Tuner("timed", Policy(frugal=frugal), Cache(tmp_path / folder))
        return tuner.choose("forward", SMALL).choice.source

    assert [source(each, "a") for each in (True, True, False)] == ["timed", "stored", "timed"]
    assert [source(each, "b") for each in (False, True)] == ["timed", "stored"]


def test_a_search_in_haste_compiles_nothing_and_is_not_the_last_word(cpu):
    p, cache = SMALL.replace(groups=8), Cache(None)
    with in_haste():
        hasty, _ = choose(cpu, p, cache=cache)
    assert "there was no time to compile it" in {trial.dropped for trial in hasty.ranking}
    assert hasty.name.startswith(("engine", "flip", "repair"))
    assert choose(cpu, p, cache=cache, time_budget=2)[0].name.startswith(("depthwise", "sliding"))


def test_adaptive_compiles_in_the_background_and_searches_once_that_is_done(cpu, monkeypatch):
    def held_back(text, capability):
        assert threading.current_thread() is caller or may_go_on.wait(60)
        return compiled(text, capability)

    may_go_on, caller, compiled = threading.Event(), threading.current_thread(), compiler._code
    monkeypatch.setattr(compiler, "_code", held_back)
    monkeypatch.setattr(adaptive, "_compiling", Table(4))
    monkeypatch.setattr(adaptive.PACER, "grant", lambda *_: 0.2)
    p, options = SMALL.replace(groups=8), {"algo": "adaptive", "cache": Cache(None)}
    assert choose(cpu, p, **options)[0].source == "estimated"
    may_go_on.set()
    wait(*adaptive._compiling.held())
    assert choose(cpu, p, **options)[0].source == "timed"
