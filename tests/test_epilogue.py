"""Residuals, activations, scalars that change, and mixed precision, through the public calls."""

import numpy as np
import pytest
from on_gpu import Case, first_precompiled, layer_for, pinned, plain
from reference import activated, assert_close, blended, convolve, having, random_array

from cudnn_select import Cache, Conv1d, Conv2d, ConvTranspose2d, CudnnSelectError
from cudnn_select.activations import FUNCTIONS, argument
from cudnn_select.calls import dispatch
from cudnn_select.candidates.cudnn import engine
from cudnn_select.runtime.context import this_thread
from cudnn_select.runtime.cuda import cupy
from cudnn_select.tuning.search import timer

pytestmark = pytest.mark.anywhere

LAST = {"dtype": "float16", "channels_last": True}
SMALL = plain(bias=True, **LAST)
WAYS = {
    "/": {},
    "gemm": {"kernel": 1, "pad": 0},
    "depthwise1x8v1": {"k": 8, "groups": 8, "channels_last": False},
    "sliding4x4v2c8": {"k": 8, "groups": 8},
    "sequence2": {"k": 8, "groups": 8, "size": (24,), "channels_last": False},
    "fold2x2/": {},
    "fold1x2/": {"c": 3, "k": 8},  # y is written where it lies
    "block2x2/": {"channels_last": False},
    "transpose/": {},
    "split1/": {},
    "split1/flip/": {"size": (3, 3), "k": 3},
}


def named(p, way, **options):
    return pinned(p, first_precompiled(p, way[:-1]) if way.endswith("/") else way, **options)


@pytest.fixture
def plans(monkeypatch):
    built, plan = [], engine.Plan
    monkeypatch.setattr(engine, "Plan", lambda *a: built.append(a) or plan(*a))
    return built


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "more",
    [
        {"activation": "relu"},
        {"activation": "silu", "residual": True, "scaled": True, "accumulates": True},
        {"activation": "silu", "residual": True, "wide_bias": True, "variable": True},
        {"variable": True, "scaled": True, "accumulates": True, "bias": False},
    ],
    ids=["relu", "all", "mixed", "variable"],
)
def test_every_kind_of_candidate_takes_every_epilogue(way, more):
    p = plain(**LAST | {"bias": True} | WAYS[way] | more)
    assert Case(p).check(named(p, way)).source == "pinned"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", list(filter(None, FUNCTIONS)))
def test_an_activation_is_right_and_keeps_a_nan(activation, dtype):
    values = np.array([-800, -30, -2, -1e-3, 0, 0.5, 5.9, 7, 90, 800, np.nan], dtype)
    x, w, how = (
        cupy().asarray(values[None, None]),
        cupy().ones((1, 1, 1), dtype),
        argument(activation, 0.1),
    )
    y = Conv1d(algo="gemm")(x, w, activation=how).get().ravel()
    close = {"rtol": 1e-5, "atol": 1e-7} if dtype == "float32" else {"rtol": 1e-12, "atol": 1e-15}
    np.testing.assert_allclose(y, activated(values.astype(float), how), **close)


@pytest.mark.parametrize("way", ["", "fold1x2", "split1"])
@pytest.mark.parametrize("residual", [False, True])
def test_a_fused_graph_writes_the_result_itself(way, residual):
    case = Case(p := having(SMALL, activation="relu", residual=residual))
    conv = pinned(p, first_precompiled(p, way, fused=True), strict_nan=way != "fold1x2")
    assert "fused" in case.check(conv).name
    run = conv.prepare(
        "forward",
        case.a.shape,
        case.b.shape,
        p.dtype,
        bias=True,
        residual=residual,
        activation="relu",
    )
    last = run._plan.executable().program.steps[-1]
    assert (type(last).__name__, last.fusion.activation.name) == ("Cudnn", "relu")


@pytest.mark.parametrize("way", [*WAYS, "fused", "no workspace"])
def test_the_residual_may_be_out_itself(way):
    p = plain(**LAST | {"bias": True, "residual": True, "activation": "relu"} | WAYS.get(way, {}))
    if way == "fused":
        conv = pinned(p, first_precompiled(p, "", fused=True))
    else:
        conv = named(p, way) if way in WAYS else layer_for(p, algo="heuristic", workspace_limit=0)
    for _ in range(2):
        case = Case(p)
        out = case.more["residual"]
        assert case.run(conv, out) is out
        assert_close(out, case.expected, p.dtype)


@pytest.mark.parametrize("algo", ["heuristic", "instant", "timed"])
def test_a_transposed_layer_and_a_residual_in_the_other_order(algo):
    p = plain("backward_data", stride=2, size=(9, 9), dtype="float16")
    x, w, z = (random_array(p.shape(role), p.dtype, i) for i, role in enumerate("ywx"))
    bias = random_array(p.c, "float32")
    expected = activated(blended(p, x, w, bias, z, 1, 1), ("leaky_relu", 0.5))
    conv = ConvTranspose2d(stride=2, padding=1, algo=algo, time_budget=0.02, cache=Cache(None))
    other = cupy().moveaxis(cupy().asarray(np.moveaxis(z, 1, -1).copy()), -1, 1)
    for residual in (other, cupy().asarray(z)) * 2:
        y = conv(
            *map(cupy().asarray, (x, w, bias)), residual=residual, activation=("leaky_relu", 0.5)
        )
        assert_close(y, expected, p.dtype)


@pytest.mark.parametrize("algo", ["heuristic", "instant", "timed"])
def test_a_nan_survives_relu(algo):
    case = Case(p := having(SMALL, activation="relu"))
    case.a[0, 4, 4, 0] = np.nan
    conv = layer_for(p, algo=algo, time_budget=0.05, cache=Cache(None))
    assert np.isnan(case.run(conv).get()).sum() == 9 * p.k


def test_prepared_calls_and_launches():
    case = Case(p := having(SMALL, activation="gelu", residual=True, wide_bias=True, scaled=True))
    alpha, z = cupy().zeros((), "float64"), case.more["residual"]
    run = layer_for(p, algo="heuristic").prepare(
        "forward",
        case.a.shape,
        case.b.shape,
        p.dtype,
        bias=True,
        alpha=alpha,
        residual=True,
        activation="gelu",
        mixed=True,
    )
    alpha[...] = case.alpha
    assert_close(run(case.a, case.b, case.bias, residual=z), case.expected, p.dtype)
    rest = {"bias": case.bias, "workspace": cupy().empty(run.workspace, "uint8")}
    with pytest.raises(CudnnSelectError, match="needs a residual"):
        run.launch(case.a, case.b, z, **rest)
    with pytest.raises(CudnnSelectError, match="be out or not overlap"):
        run.launch(case.a, case.b, z, residual=z.data.ptr + 16, **rest)
    with pytest.raises(CudnnSelectError, match="prepared for bias in float32"):
        run(case.a, case.b, case.bias.astype("float16"), residual=z)
    run.launch(case.a, case.b, z, residual=z, **rest)
    assert_close(z, case.expected, p.dtype)


def test_bad_arguments_name_their_cause():
    case, conv, cp = Case(SMALL), layer_for(SMALL, algo="heuristic"), cupy()
    room = cp.zeros(case.old.size + 8, "float16")
    out, shifted = (room[start:][: case.old.size].reshape(case.old.shape) for start in (0, 8))
    conv(case.a, case.b, out=out, residual=case.old)  # so that the short path meets the overlap
    for arguments, cause in [
        ({"out": out, "residual": shifted}, "out overlaps residual"),
        ({"residual": case.a}, "residual has shape"),
        ({"residual": case.old.astype("float32")}, "residual is float32"),
        ({"residual": case.old.get()}, "residual is a numpy.ndarray"),
        ({"activation": "Relu"}, "activation must be None, 'relu'"),
        ({"activation": "leaky_relu"}, "slope"),
        ({"activation": ["leaky_relu", 0.1]}, "activation must be"),
        ({"alpha": float("nan")}, "alpha must be finite"),
        ({"alpha": np.ones(())}, "a 0-d array on the GPU, not ndarray"),
        ({"alpha": cp.ones(2, "float32")}, "alpha must be a real number or a 0-d float32"),
        ({"beta": cp.ones((), "float32")}, "pass out"),
        ({"out": out.astype("float32")}, "out is float32"),
    ]:
        with pytest.raises(CudnnSelectError, match=cause):
            conv(case.a, case.b, **arguments)
    with pytest.raises(CudnnSelectError, match="only the forward pass"):
        conv.prepare("backward_data", case.a.shape, case.b.shape, "float16", activation="relu")


@pytest.mark.parametrize("options", [{"time_budget": 0.02}, {"deterministic": True}])
def test_a_decaying_rate_costs_no_new_plan_or_search(plans, options, monkeypatch):
    case = Case(p := plain("backward_filter", accumulates=True))
    conv = Conv2d(padding=1, cache=(cache := Cache(None)), **options)
    w, gradient, rates = case.old, convolve(p, *case.host[:2]), 0.1 * 0.9 ** np.arange(30)
    for step, rate in enumerate(rates):
        if step == 2:
            plans.clear()
            monkeypatch.delattr(dispatch, "_variable")  # it takes the short path
        conv.backward_filter(case.a, case.b, w.shape, out=w, alpha=-rate, beta=1)
    assert_close(w, case.host[3] - rates.sum() * gradient, "float32")
    assert not plans
    assert len(cache.entries()) <= 1


@pytest.mark.parametrize("way", ["", "split1", "fold2x2"])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_replay_keeps_no_earlier_scalars(alone, monkeypatch, way, on_gpu):
    case, cp = Case(p := plain(bias=True, accumulates=True)), cupy()
    conv, rate = pinned(p, first_precompiled(p, way)), cp.zeros((), "float64")
    expected, result = case.host[3], blended(p, *case.host, 1, 0)
    for step in range(30):
        if step == 14:
            *_, route = this_thread.state.shortcuts.held()
            monkeypatch.setattr(route.plan.executable(), "_launchers", None)  # so it must replay
            monkeypatch.delattr(dispatch, "_variable")
            if cp.__name__ == "cupy":  # the later runs are all queued before one starts
                timer._spin(0.02)
        alpha, beta = 2.0 + step, 1 - step / 100
        rate.fill(alpha)
        conv(case.a, case.b, case.bias, out=case.old, alpha=rate if on_gpu else alpha, beta=beta)
        expected = alpha * result + beta * expected
    assert_close(case.old, expected, "float32")


def test_changing_scalars_still_run_with_no_workspace():
    case, conv = (
        Case(p := plain(accumulates=True)),
        layer_for(plain(), algo="heuristic", workspace_limit=0),
    )
    for alpha, beta in ((2, 1), (3, 0.5), (4, 2)):
        y = conv(case.a, case.b, out=case.upload(case.host[3]), alpha=alpha, beta=beta)
        assert_close(y, blended(p, *case.host, alpha, beta), "float32")


def test_a_changing_alpha_rescues_a_float16_sum_as_a_fixed_one_does():
    x, conv = cupy().full((1, 64, 8), 64, "float16"), Conv1d(algo="gemm")
    for alpha in (2**-12, 2**-10, 0.1, 0):
        y = conv(x, x[..., :1].copy(), alpha=alpha).get()
        np.testing.assert_allclose(y, 2**18 * alpha, rtol=2e-3)


def test_a_captured_step_follows_its_schedule():
    case, cp = Case(p := plain("backward_filter")), cupy()
    conv, rate, w = (
        layer_for(p, algo="heuristic"),
        cp.zeros((), "float32"),
        cp.zeros(p.shape("w"), "float32"),
    )
    with cp.cuda.Stream() as stream:
        stream.begin_capture()
        conv.backward_filter(case.a, case.b, w.shape, out=w, alpha=rate, beta=0.5)
        graph = stream.end_capture()
        for value in (4, 3):
            rate[...] = value
            graph.launch()
        assert_close(w, 5 * case.expected, "float32")


def test_a_beta_of_zero_on_the_device_reads_nothing():
    case = Case(p := plain())
    y = layer_for(p, algo="heuristic")(
        case.a, case.b, out=case.old, beta=cupy().zeros((), "float32")
    )
    assert_close(y, case.expected, "float32")


@pytest.mark.parametrize("algo", ["heuristic", "instant", "timed", "classic:get"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_float32_gradients_of_parameters_are_not_rounded(algo, channels_last):
    if algo == "classic:get" and cupy().__name__ != "cupy":
        pytest.skip("the classic interface needs a GPU")
    case = Case(
        p := plain("backward_filter", c=3, dtype="float16", channels_last=channels_last, wide=True)
    )
    conv = layer_for(p, algo=algo, time_budget=0.02, cache=Cache(None))
    case.check(conv, "float32")
    db = conv.backward_bias(case.b, out=cupy().empty(p.k, "float32"))
    assert_close(db, case.host[1].astype(float).sum((0, 2, 3)), "float32")


@pytest.mark.parametrize("way", ["", "split1"])
def test_a_fused_graph_takes_a_bias_at_any_offset(way):
    case, conv = Case(SMALL), pinned(SMALL, first_precompiled(SMALL, way, fused=True))
    x, w = case.a, case.b
    flat = cupy().arange(2 * SMALL.k, dtype="float16")
    for start in (0, 1, 3, 0):  # only the first call is looked at closely
        bias = flat[start : start + SMALL.k]
        assert (conv(x, w, bias).get() == conv(x, w, cupy().asarray(bias.get())).get()).all()
