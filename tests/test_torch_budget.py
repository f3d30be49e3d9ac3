"""What a model's first call measures, when a new size is set up, and what a later process finds."""

import copy
from types import SimpleNamespace

import pytest
from on_gpu import in_new_process
from on_torch import DEVICE, assert_all_near, forget, nn, ours, random, step, torch, who_runs

from cudnn_select import Cache
from cudnn_select.errors import ArgumentError, ArgumentTypeError
from cudnn_select.interop.torch import budget, comparison
from cudnn_select.interop.torch.runner import Runner
from cudnn_select.tuning.search.timer import Timing

pytestmark = pytest.mark.anywhere


@pytest.fixture
def searches(rig, monkeypatch):
    """Each takes a second. PyTorch takes as many milliseconds as a layer has filters, less 1."""
    rig.as_shipped()
    made, now = [], [0.0]

    def tune(runner, seconds=None):
        made.append((runner.task.spec.w_shape[0], runner.task.pass_))
        now[0] += 1
        return runner.plan()

    def glance(runner, baseline):
        return Timing(1e-3 * (runner.task.spec.w_shape[0] - 1) + 1e-12, 0)

    monkeypatch.setattr(Runner, "tune", tune)
    monkeypatch.setattr(comparison, "glance", glance)
    monkeypatch.setattr(budget, "kernels_to_come", lambda *_: set())
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return made


def floats(*shape):
    return random(*shape, dtype=torch.float32, grad=False)


def chain(*filters):
    layers = (nn.Conv1d(c, k, 1) for c, k in zip((3, *filters), filters, strict=False))
    return nn.Sequential(*layers).to(DEVICE).requires_grad_(False)


def in_a_later_process(plain, **options):
    forget()
    model = ours.accelerate(copy.deepcopy(plain), **options)
    for _ in range(2):
        assert_all_near(step(model, x := floats(2, 3, 6)), step(plain, x))
    return model


def taken(model):
    return sorted(layer for layer, who in who_runs(model) if who == "ours")


def test_it_goes_to_the_greatest_gains_and_a_later_process_goes_on(rig, searches, tmp_path):
    plain, options = chain(2, 1, 8, 5, 5, 5, 5), {"model_budget": 2, "cache": Cache(tmp_path)}
    model = in_a_later_process(plain, **options)
    assert [k for k, _ in searches] == [5, 8]  # three equal layers outweigh the widest
    assert taken(model) == ["2", "4", "5", "6"]
    assert len(rig.ran) == 4  # PyTorch ran the first call
    assert "model_budget ran out" in ours.report(model)

    for _ in range(2):
        model = in_a_later_process(plain, **options)
    assert [k for k, _ in searches] == [5, 8, 5, 2]
    assert taken(model) == ["0", "2", "3", "4", "5", "6"]
    assert "near the hardware's limit" in ours.report(model)


def test_lesser_passes_get_a_brief_search_which_only_an_endless_budget_repeats(searches, tmp_path):
    plain, cache = chain(3, 400, 2), Cache(tmp_path)
    for _ in range(2):
        in_a_later_process(plain, model_budget=3, cache=cache)
    assert [k for k, _ in searches] == [400, 3, 2]
    in_a_later_process(plain, model_budget=None, cache=cache)
    assert [k for k, _ in searches[3:]] == [3, 2]


def test_what_is_left_is_not_tuned_as_it_recurs(rig, searches):
    model = in_a_later_process(chain(4), model_budget=0)
    for size in [6] * 300 + [7] * 1100:
        model(floats(2, 3, size))
    assert searches == rig.races == rig.ran == []


def test_a_layers_passes_go_together_and_progress_has_a_total(searches, capsys, monkeypatch):
    from cudnn_select.tuning import progress

    monkeypatch.setattr(progress, "_QUIET_FOR", 0)
    monkeypatch.setattr(progress, "display", progress.Display())
    in_a_later_process(chain(2, 4).requires_grad_(), model_budget=None)
    assert [k for k, _ in searches] == [2, 2, 4, 4, 4]
    assert "pass 1 of at most 5" in capsys.readouterr().err


def test_a_call_that_fails_measures_nothing_and_the_next_one_does(searches):
    model = ours.accelerate(chain(4).append(nn.Linear(6, 1).to(DEVICE)))
    with pytest.raises(RuntimeError):
        model(floats(2, 3, 5))
    assert not searches
    model(floats(2, 3, 6))
    assert len(searches) == 1


@pytest.mark.inductor
def test_the_back_end_takes_a_budget_too(rig, searches):
    model = torch.compile(plain := chain(2, 8, 4), backend=ours.backend(model_budget=1))
    assert_all_near(step(model, x := floats(2, 3, 6)), step(plain, x))
    assert (searches, taken(model), len(rig.ran)) == ([(8, "forward")], ["1"], 1)


@pytest.mark.parametrize(
    ("value", "error"),
    [(-1, ArgumentError), (float("nan"), ArgumentError), ("9", ArgumentTypeError)],
)
def test_a_bad_budget_is_refused(value, error):
    with pytest.raises(error, match="model_budget"):
        ours.accelerate(nn.ReLU(), model_budget=value)
    with pytest.raises(error, match="model_budget"):
        ours.backend(model_budget=value)


@pytest.mark.parametrize(
    "way", ["accelerate", pytest.param("back end", marks=pytest.mark.inductor)]
)
def test_a_new_size_is_pytorchs_until_it_would_have_repaid_its_set_up(rig, searches, way):
    model = copy.deepcopy(plain := chain(4))
    if way == "accelerate":
        ours.accelerate(model)
    else:
        model = torch.compile(model, backend=ours.backend(), dynamic=True)
    model(floats(2, 3, 6))
    rig.ran.clear()
    for size in range(7, 12):
        assert_all_near(step(model, x := floats(2, 3, size)), step(plain, x))
    assert not rig.ran
    for _ in range(12):
        assert_all_near(step(model, x), step(plain, x))
    assert 2 <= len(rig.ran) <= 10
    assert len(searches) == 1


def test_a_disturbed_comparison_serves_this_process_alone(rig, searches, tmp_path):
    plain, rig.disturbed = chain(4), True
    model = in_a_later_process(plain, cache=Cache(tmp_path))
    assert (taken(model), len(rig.races)) == (["0"], 1)
    assert "(disturbed)" in ours.report(model)
    rig.disturbed, rig.wins = False, lambda p: False
    assert not taken(in_a_later_process(plain, cache=Cache(tmp_path)))


def test_an_export_carries_who_runs_what(rig, searches, tmp_path):
    plain, rig.wins = chain(40, 50, 60, 30), lambda p: p.k != 50
    here = in_a_later_process(plain, model_budget=3, cache=Cache(tmp_path / "here"))
    (file := tmp_path / "export.json").write_text(Cache(tmp_path / "here").export_text())
    for _ in range(2):
        (there := Cache(tmp_path / "there")).merge(file)
    assert there.export_text() == file.read_text()
    assert not (there.path / "checks").exists()
    rig.races.clear()
    model = in_a_later_process(plain, algo="instant", cache=there)
    assert (taken(model), taken(here), rig.races) == (["0", "2"], ["0", "2"], [])


@pytest.mark.gpu
def test_one_step_is_enough_before_a_capture(rig, monkeypatch):
    rig.as_shipped()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    plain, x = chain(8, 8).requires_grad_(), floats(2, 3, 64)
    model = ours.accelerate(copy.deepcopy(plain), time_budget=0.02, model_budget=None)
    expected, graph, stream = step(plain, x), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(model, x)
    with torch.cuda.graph(graph, stream=stream):
        found = step(model, x)
    graph.replay()
    assert len(rig.ran) == 5
    assert_all_near(found, expected)


SHIPPED = """
    import hashlib, os, torch
    from torch import nn
    from cudnn_select.interop.torch import accelerate, decisions
    from cudnn_select.tuning.search import timer

    cache, algo, file = Cache({folder!r}), {algo!r}, {file!r}
    if algo == "instant":
        cache.merge(file)
        timer.burst = timer.first_call = None
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 1, 15), nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 1)).cuda()
    accelerate(model, algo=algo, cache=cache, time_budget=0.1, model_budget=None)
    with torch.no_grad():
        x = torch.randn(4, 1, 512, 512, device="cuda")
        y = [model(x) for _ in range(2)][1]
    open(file, "w").write(cache.export_text())
    print([(row.layers, row.runs, row.remark) for row in decisions(model)])
    print(hashlib.sha256(y.cpu().numpy().tobytes()).hexdigest())
"""


@pytest.mark.gpu
def test_a_fresh_folder_and_process_time_nothing_and_repeat_the_bits(tmp_path):
    tuned, shipped = (
        in_new_process(
            SHIPPED.format(folder=str(tmp_path / algo), algo=algo, file=str(tmp_path / "all.json"))
        )
        for algo in ("timed", "instant")
    )
    assert shipped == tuned
    assert "'ours'" in tuned
