"""No mode lets a wrong engine serve. The faults are planted in the CPU machine's engines."""

import json
import shutil

import numpy as np
import pytest
from awkward import Awkward, assert_same_nans
from on_gpu import Case, first_precompiled, layer_for, pinned, plain
from reference import assert_close, convolve, having

from cudnn_select import Cache, CudnnSelectWarning
from cudnn_select.candidates import registry
from cudnn_select.errors import CudnnMemoryError, UnsupportedError
from cudnn_select.runtime import context
from cudnn_select.runtime.arrays import numpy_dtype
from cudnn_select.runtime.cuda import cupy
from cudnn_select.tuning import algo
from cudnn_select.tuning.checking import gate
from cudnn_select.tuning.plan import RETRY_AFTER

pytestmark = pytest.mark.filterwarnings("error")

SMALL = plain(n=1, c=8, k=8, size=(5, 5), dtype="float16", channels_last=True)
SUMS = SMALL.replace(pass_="backward_filter", n=4, size=(8, 8))
MODES = [{"algo": mode} for mode in algo.MODES if not mode.startswith(("classic", "exhaustive"))]
MODES += [{"deterministic": True}]


def off_by_an_edge(p, a, b):
    result = convolve(p, a, b)
    result[..., -1] = 0
    return result


def a_little_off(p, a, b):
    return 1.01 * convolve(p, a, b)


def in_rounded_parts(p, x, dy):
    """Only sums that cancel show this."""
    halves = (slice(0, p.n // 2), slice(p.n // 2, None))
    parts = (convolve(p.replace(n=p.n // 2), x[half], dy[half]) for half in halves)
    return sum(part.astype("float16").astype(float) for part in parts)


def drifting(p, a, b):
    """Only long sums of one sign show this."""
    result = convolve(p, a, b)
    return np.where(result > 100, 1.01 * result, result)


def spreading_from_a_corner(p, a, b):
    return convolve(p, a, b) + 0 * float(a[0, 0, 0, 0])


def losing_nans(p, a, b):
    return np.nan_to_num(convolve(p, a, b), posinf=np.inf, neginf=-np.inf)


def losing_negative_infs(p, a, b):
    result = convolve(p, a, b)
    return np.where(result == -np.inf, 0, result)


def saturating(p, a, b):
    return np.clip(convolve(p, a, b), -65504, 65504)


def from_the_next_group(p, a, b):
    """As an engine that reads whole vectors of channels, and has zeros among its weights."""
    result, (c, k) = convolve(p, a, b), (p.c // p.groups, p.k // p.groups)
    result[:, :k] += 0 * a[:, c : c + 1].astype(float)
    return result


def as_a_transform(p, a, b):
    return convolve(p, a, b) + 1e-7 * np.nanmax(np.abs(a), initial=0) * np.isfinite(a).all()


def spoil_the_first(cpu, p, fault, **policy):
    """Makes the engine that cuDNN ranks first the fastest, and faulty. Returns its name."""
    first = layer_for(p, algo="heuristic", cache=Cache(None), **policy)
    config = registry.parse(Case(p).check(first).name).solver.config
    cpu.fault = lambda other, _: fault if other.engine == config.engine else None
    cpu.seconds = lambda other, _: 1e-6 if other.engine == config.engine else 2e-5
    return str(config)


def checks(cpu):
    return cpu.launched.count("count_changed")


@pytest.mark.parametrize("options", MODES, ids=str)
def test_every_mode_passes_over_a_wrong_engine(cpu, options):
    name = spoil_the_first(cpu, SMALL, off_by_an_edge)
    choice = Case(SMALL).check(layer_for(SMALL, cache=Cache(None), time_budget=0.02, **options))
    trials = {trial.name: trial for trial in choice.ranking}
    assert "from float64" in trials[name].dropped
    assert trials[choice.name].checked


@pytest.mark.parametrize(
    ("fault", "policy", "reason"),
    [
        (a_little_off, {}, "its results are 1.0e-02"),
        (drifting, {}, "its same-sign sums are"),
        (in_rounded_parts, {}, "its cancelling sums are"),
        (spreading_from_a_corner, {}, "it spreads a NaN"),
        (losing_nans, {}, "it loses a NaN"),
        (losing_negative_infs, {}, "it loses a NaN or an Inf"),
        (saturating, {}, "it loses a NaN or an Inf"),
    ],
)
def test_what_the_check_sees(cpu, fault, policy, reason):
    name = spoil_the_first(cpu, SUMS, fault, **policy)
    choice = Case(SUMS).check(layer_for(SUMS, algo="heuristic", cache=Cache(None), **policy))
    assert (choice.ranking[1].name, choice.ranking[1].notes) == (name, ("WRONG",))
    assert reason in choice.ranking[1].dropped


def test_a_wrong_pin_raises_and_an_imprecise_one_warns_and_runs(cpu):
    case, name = Case(SMALL), spoil_the_first(cpu, SMALL, off_by_an_edge)
    with pytest.raises(UnsupportedError, match=r"(?s)from float64.*These can run it"):
        case.run(pinned(SMALL, name, cache=Cache(None)))
    cpu.fault = lambda *_: a_little_off
    with pytest.warns(CudnnSelectWarning, match=f"the pin {name} runs, though its results"):
        result = case.run(pinned(SMALL, name, cache=Cache(None)))
    assert_close(result, 1.01 * case.expected, "float16")


def test_if_nothing_is_precise_enough_the_nearest_runs_with_a_warning(cpu):
    case = Case(SMALL)
    cpu.fault = lambda config, _: a_little_off if config.engine == 0 else off_by_an_edge
    with pytest.warns(CudnnSelectWarning, match="nothing is as precise as promised, so engine0"):
        result = case.run(layer_for(SMALL, algo="heuristic", cache=Cache(None)))
    assert_close(result, 1.01 * case.expected, "float16")


def test_a_later_process_checks_again_only_what_has_failed(cpu, tmp_path, monkeypatch):
    name, case = spoil_the_first(cpu, SMALL, off_by_an_edge), Case(SMALL)
    first = case.check(layer_for(SMALL, algo="heuristic", cache=Cache(tmp_path)))
    cpu.launched.clear()
    monkeypatch.setattr(gate, "_THIS_PROCESS", "second")
    second = case.check(layer_for(SMALL, algo="heuristic", cache=Cache(tmp_path)))
    failed = sum("WRONG" in trial.notes for trial in first.ranking)
    assert (second, checks(cpu), cpu.launched.count(first.name)) == (first, failed, 2)
    assert second.name != name
    for path in (tmp_path / "checks").iterdir():
        path.write_bytes(path.read_bytes().replace(b"null", b"nu"))
    monkeypatch.setattr(gate, "_THIS_PROCESS", "third")
    assert case.check(layer_for(SMALL, algo="heuristic", cache=Cache(tmp_path))) == first
    assert checks(cpu) == 2 * failed + 1


def test_a_later_process_gives_a_failed_candidate_another_check(cpu, tmp_path, monkeypatch):
    name, case = spoil_the_first(cpu, SMALL, off_by_an_edge), Case(SMALL)
    assert case.check(layer_for(SMALL, algo="heuristic", cache=Cache(tmp_path))).name != name
    cpu.fault = lambda *_: None
    monkeypatch.setattr(gate, "_THIS_PROCESS", "second")
    assert case.check(layer_for(SMALL, algo="heuristic", cache=Cache(tmp_path))).name == name


def test_a_verdict_covers_only_the_program_that_was_checked(cpu, tmp_path, monkeypatch):
    case = Case(p := having(SMALL, residual=True))
    name = first_precompiled(p, "")

    def checks_for(**options):
        cpu.launched.clear()
        choice = case.check(pinned(p, name, cache=Cache(tmp_path), **options))
        return checks(cpu), choice.workspace

    count, roomy = checks_for()
    assert (count, checks_for(workspace_limit=roomy)[0]) == (1, 0)
    assert checks_for(workspace_limit=roomy - 1)[0] == 1  # it now adds to the residual
    monkeypatch.setattr("cudnn_select.program.steps.digest_of", lambda _: "another kernel")
    assert checks_for(workspace_limit=roomy + 1)[0] == 1


def test_a_stored_winner_that_only_an_earlier_check_has_seen_is_checked_again(cpu, tmp_path):
    case, options = Case(SMALL), {"time_budget": 0.02}
    winner = case.check(layer_for(SMALL, cache=Cache(tmp_path), **options)).name
    shutil.rmtree(tmp_path / "checks")
    cpu.fault = lambda config, _: off_by_an_edge if str(config) == winner else None
    choice = case.check(layer_for(SMALL, cache=Cache(tmp_path), **options))
    assert choice.source == "stored"
    assert (choice.ranking[0].name, choice.ranking[0].checked) == (winner, False)
    assert choice.name != winner


@pytest.mark.parametrize("options", [{}, {"deterministic": True}])
def test_a_first_call_is_checked_during_a_capture_too(cpu, options):
    name, case = spoil_the_first(cpu, SMALL, off_by_an_edge), Case(SMALL)
    with cpu.cupy.Stream() as stream:
        stream.begin_capture()
        # The second check takes over the first one's handle.
        convs = [layer_for(SMALL, cache=Cache(None), **options) for _ in range(2)]
        results = list(map(case.run, convs))
        graph = stream.end_capture()
        assert len(graph.work) == 2
        graph.launch()
    for conv, result in zip(convs, results, strict=True):
        assert_close(result, case.expected, "float16")
        assert conv.choice().name != name


@pytest.mark.parametrize(
    ("padding", "deterministic", "padded"), [(1, False, False), (4, False, True), (4, True, False)]
)
def test_without_room_for_a_check_unusual_padding_is_kept_from_cudnn(
    cpu, padding, deterministic, padded
):
    case = Case(p := SMALL.replace(padding=((padding, padding),) * 2))
    conv = layer_for(p, algo="heuristic", deterministic=deterministic, cache=Cache(None))
    cpu.leave_free(100_000)
    with pytest.warns(CudnnSelectWarning, match="not checked yet"):
        choice = case.check(conv)
    assert (choice.name.startswith("pad/"), choice.ranking[0].checked) == (padded, False)
    cpu.cupy.state.limit = 2**34
    for _ in range(RETRY_AFTER):
        case.run(conv, case.old)
    assert conv.choice().ranking[0].checked
    assert (conv.choice().name == choice.name) != padded


@pytest.mark.parametrize("mode", ["timed", "instant"])
def test_without_room_for_a_check_a_candidate_that_cannot_load_gives_way(cpu, monkeypatch, mode):
    def no_room():
        raise CudnnMemoryError("cublasCreate_v2", "CUBLAS_STATUS_ALLOC_FAILED")

    case = Case(p := plain(n=1, c=8, k=8, size=(16, 32), kernel=1, pad=0))
    conv = layer_for(p, algo=mode, time_budget=0.02, cache=Cache(None))
    with monkeypatch.context() as patch:
        patch.setattr(context, "BlasHandle", no_room)
        cpu.leave_free(200_000)
        with pytest.warns(CudnnSelectWarning, match="short of memory"):
            choice = case.check(conv)
    assert (choice.name.startswith("engine"), choice.ranking[0].checked) == (True, False)
    cpu.cupy.state.limit = 2**34
    assert case.check(layer_for(p, algo="instant", cache=Cache(None))).name == "gemm"


def test_compare_marks_a_first_choice_that_is_wrong(cpu):
    from command import run

    name = spoil_the_first(cpu, SMALL, off_by_an_edge)
    flags = "--c 8 --k 8 --size 5x5 --kernel 3 --padding 1 --dtype float16 --layout NHWC"
    arguments = ["compare", *flags.split(), "--passes", "forward", "--time-budget", 0.02]
    status, out, _ = run(*arguments, "--cache", "off")
    assert status == 0
    assert f"WRONG: cuDNN's first choice, {name}: its results are" in out
    (row,) = json.loads(run(*arguments, "--cache", "off", "--format", "json").out)
    assert row["heuristic"]["wrong_first"]["name"] == name


@pytest.mark.anywhere
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("rewrite", "shape"), [("split1", (2, 1, 1000)), ("fold2", (1, 1, 2000))])
def test_partial_filter_gradients_are_not_rounded(rewrite, shape, dtype):
    from on_gpu import first_precompiled

    p = plain("backward_filter", n=shape[0], c=1, k=1, size=shape[2:], kernel=1, pad=0, dtype=dtype)
    values = (np.repeat if rewrite == "split1" else np.tile)([70, -69], 1000).reshape(shape)
    x, dy = (cupy().asarray(each.astype(numpy_dtype(dtype))) for each in (np.ones(shape), values))
    conv = pinned(p, name := first_precompiled(p, rewrite))
    assert float(conv.backward_filter(x, dy, (1, 1, 1)).get()[0, 0, 0]) == 1000
    assert conv.choice("backward_filter").name == name


def wrong_where_hidden(p, a, b):
    """A ReLU hides this on the usual data."""
    result = convolve(p, a, b)
    result[:, 0] = np.minimum(result[:, 0], 0) * 3 + np.maximum(result[:, 0], 0)
    return result


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", [off_by_an_edge, wrong_where_hidden, lambda *_: np.nan])
def test_a_relu_hides_nothing_from_the_check(cpu, fault, fused):
    p = having(SMALL, bias=True, activation="relu")
    name = first_precompiled(p, "", fused)
    cpu.fault, cpu.swallows_nan = lambda *_: fault, True
    with pytest.raises((UnsupportedError, CudnnSelectWarning), match=r"from float64|unwritten"):
        Case(p).run(pinned(p, name, cache=Cache(None)))


def test_a_repair_hides_no_unwritten_output_from_the_check(cpu):
    name = first_precompiled(SMALL, "fold2x2")
    cpu.fault = lambda *_: lambda *_: np.nan
    with pytest.raises(UnsupportedError, match="unwritten"):
        Case(SMALL).run(pinned(SMALL, name, cache=Cache(None)))


@pytest.mark.parametrize("algo", ["instant", "timed", "pin"])
def test_a_fused_relu_that_swallows_a_nan_never_has_the_last_word(cpu, algo):
    p = having(SMALL, bias=True, activation="relu")
    name, cpu.swallows_nan = first_precompiled(p, "", fused=True), True
    assert Case(p).check(pinned(p, name, cache=Cache(None), strict_nan=False)).name == name
    cpu.seconds = lambda config, _: 1e-6 if str(config) == name.replace("fused", "engine") else 2e-5
    conv = layer_for(p, algo=name if algo == "pin" else algo, cache=Cache(None), time_budget=0.05)
    choice = Awkward(p, "nan").check(conv)
    assert choice.name == f"repair/{name}" if algo == "pin" else "fused" not in choice.name


@pytest.mark.parametrize("algo", ["heuristic", "timed", "pin"])
def test_an_engine_that_spreads_a_nan_without_a_note_gets_a_repair(cpu, algo):
    p = SMALL.replace(n=2, c=48, k=32, groups=2)
    name, case = spoil_the_first(cpu, p, from_the_next_group), Case(p)
    conv = layer_for(p, algo=name if algo == "pin" else algo, cache=Cache(None), time_budget=0.1)
    case.host[0][0, 24, 2, 2] = case.a[0, 2, 2, 24] = np.nan
    assert_same_nans(case.run(conv), case.outward(convolve(p, *case.host[:2])), "float16")
    assert conv.choice().name.startswith("repair/" + name.partition(":")[0])


@pytest.mark.parametrize("way", ["", "block1x2"])
def test_a_pin_that_writes_zero_for_negative_inf_has_its_zeros_summed_again(cpu, way):
    p = having(SMALL, size=(9, 10), activation="tanh")
    name, cpu.fault = first_precompiled(p, way), lambda *_: losing_negative_infs
    assert Awkward(p, "inf").check(pinned(p, name, cache=Cache(None))).name == f"repair0/{name}"


def test_a_transform_without_a_note_is_barred_as_one(cpu):
    p = SMALL.replace(dtype="float32")
    name = spoil_the_first(cpu, p, as_a_transform)
    for allowed in (False, True):
        conv = layer_for(p, cache=Cache(None), time_budget=0.05, allow_transforms=allowed)
        trial = next(each for each in Case(p).check(conv).ranking if each.name == name)
        assert ("zeros do not give zero" in (trial.dropped or "")) != allowed


def test_an_engine_that_rounds_before_it_scales_gets_a_repair(cpu):
    p = having(SUMS, scaled=True)
    name = spoil_the_first(cpu, p, lambda *given: convolve(*given).astype("float16").astype(float))
    x, conv = cupy().full((4, 8, 8, 8), 32, "float16"), pinned(p, name, cache=Cache(None))
    assert (conv.backward_filter(x, x, (8, 3, 3, 8), alpha=2**-10).get()[:, 1, 1] == 256).all()
    assert conv.choice("backward_filter").name == f"repair/{name}"
