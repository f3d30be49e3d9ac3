import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from on_gpu import Case, builder, layer_for, plain
from reference import assert_close, convolve, exactly, random_array
from strategies import problems

from cudnn_select import Cache, Conv1d, Conv2d, CudnnSelectError
from cudnn_select.candidates.cudnn.engine import graph_of, vet
from cudnn_select.candidates.cudnn.ranking import in_cudnn_order
from cudnn_select.dtypes import DTYPES
from cudnn_select.lowlevel import NumericalNote
from cudnn_select.problem import PASSES
from cudnn_select.tuning.ranking import Effort
from cudnn_select.tuning.search.bench import GpuBench
from cudnn_select.tuning.selector import Selector

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", [*DTYPES, "tf32"])
@pytest.mark.parametrize("algo", ["heuristic", "timed", "classic:get"])
@settings(max_examples=12)
@given(data=st.data())
def test_every_pass_matches_float64(algo, precision, data):
    tf32 = precision == "tf32"
    # Grouped problems have a test of their own, since cuDNN compiles a kernel for many of them.
    p = data.draw(problems(dtypes=("float32" if tf32 else precision,), groups=(1,)))
    Case(p).check(layer_for(p, algo=algo, allow_tf32=tf32, time_budget=0.05), precision)


@pytest.mark.parametrize("algo", ["heuristic", "timed", "classic:get"])
@settings(max_examples=8)
@given(p=problems(groups=(2, 3)))
def test_groups(algo, p):
    Case(p).check(layer_for(p, algo=algo, time_budget=0.05))


@pytest.mark.parametrize("precision", [*DTYPES, "tf32"])
@pytest.mark.parametrize("pass_", PASSES)
def test_a_layer_large_enough_for_tensor_cores(pass_, precision):
    dtype = "float32" if precision == "tf32" else precision
    p = plain(pass_, n=4, c=64, k=64, size=(14, 14), dtype=dtype, channels_last=True)
    Case(p).check(layer_for(p, allow_tf32=precision == "tf32", time_budget=0.1), precision)


@pytest.mark.parametrize("algo", ["heuristic", "classic:get", "classic:find"])
@pytest.mark.parametrize(
    "p",
    [
        plain("backward_filter", k=32, size=(15,), kernel=5, stride=4).replace(padding=((0, 2),)),
        plain("backward_filter", size=(1, 8, 3), stride=2, dtype="float64").replace(
            padding=((4, 0), (2, 1), (0, 0))
        ),
        plain("backward_data", k=1, size=(6, 3, 4), dtype="float64"),
    ],
    ids=["uneven", "uneven 3-D", "no classic algorithm in this order"],
)
def test_problems_that_cudnn_gets_wrong_or_refuses(p, algo):
    p = p.replace(channels_last=True)
    Case(p).check(layer_for(p, algo=algo))


@settings(max_examples=60)
@given(problems(kernels=(3, 3, 5), strides=(1, 1, 2), dtypes=("float16", "float32", "float64")))
def test_every_engine_that_we_allow_passes_the_checks(p):
    """Where no check can run there are only the bars."""
    rules = builder(allow_tf32=True)
    with Selector(p, rules.policy, Cache(None)).gate() as gate:
        bench, ranked = GpuBench(gate, rules, Effort(1)), list(in_cudnn_order(p, rules))
        for candidate in {c.solver.config.engine: c for c in reversed(ranked)}.values():
            if candidate.compiles(p, rules):
                continue
            try:
                executable = bench.prepare(candidate)
            except CudnnSelectError:
                continue
            flaw = None if executable.program.suspect else bench.flaw(candidate, executable)
            assert not (flaw and flaw.wrong) or "strict_nan" in flaw.reason, (candidate.name, flaw)


@pytest.mark.parametrize("pass_", ["backward_data", "backward_filter"])
def test_fft_engines_are_barred_from_uneven_padding(pass_):
    even, rules = plain(pass_, n=32, size=(7, 15)), builder(allow_transforms=True)
    fft = [e for e in graph_of(even, rules).engines() if NumericalNote.FFT in e.numerical_notes]
    assert fft
    for engine in fft:
        assert vet(engine, even, rules) is None
        with pytest.raises(CudnnSelectError, match="wrong results"):
            vet(engine, even.replace(padding=((1, 0), (0, 2))), rules)


def test_gradients_match_finite_differences(cp):
    conv = Conv2d(stride=(2, 1), padding=((1, 2), 0), dilation=(1, 2), groups=2, time_budget=0.05)
    shapes = (2, 4, 5, 6), (6, 2, 3, 2), (6,)
    values = [cp.asarray(random_array(s, "float64", seed)) for seed, s in enumerate(shapes)]
    x, w, _ = values

    def loss():
        return float(np.sin(conv(*values).get()).sum())

    dy = cp.asarray(np.cos(conv(*values).get()))
    gradients = conv.backward_data(dy, w, x.shape), conv.backward_filter(x, dy, w.shape)
    for value, gradient in zip(values, (*gradients, conv.backward_bias(dy)), strict=True):
        start, numeric = value.get(), np.zeros(value.shape)
        for index in np.ndindex(value.shape):
            for sign in (1, -1):
                moved = start.copy()
                moved[index] += sign * 1e-6
                value.set(moved)
                numeric[index] += sign * loss() / 2e-6
        value.set(start)
        np.testing.assert_allclose(gradient.get(), numeric, rtol=1e-5, atol=1e-6)


VIEWS = {
    "sliced": lambda cp, a: cp.asarray(np.repeat(a, 2, -1))[..., ::2],
    "reversed": lambda cp, a: cp.asarray(a[..., ::-1].copy())[..., ::-1],
    "misaligned": lambda cp, a: cp.asarray(np.append(a[..., :1].flat[0], a))[1:].reshape(a.shape),
    "other order": lambda cp, a: cp.moveaxis(
        cp.asarray(np.moveaxis(a, 1 % a.ndim, -1).copy()), -1, 1 % a.ndim
    ),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("pass_", PASSES)
def test_views_of_each_operand(cp, pass_, view):
    p = plain(pass_, dtype="float16", bias=True, accumulates=True)
    layer = layer_for(p, algo="heuristic")
    for index, name in enumerate(("a", "b", "bias", "out")):
        case = Case(p)
        if case.host[index] is None:
            continue
        for _ in range(2):
            setattr(case, name, VIEWS[view](cp, case.host[index]))
            out = getattr(case, "out", None)
            result = case.run(layer, out)
            assert out is None or result is out
            assert_close(result, case.expected, p.dtype)


def test_broadcast_inputs(cp):
    p = plain()
    x, w = random_array((1, 8, 1, 10), p.dtype), random_array((16, 1, 3, 3), p.dtype)
    wide = [cp.broadcast_to(cp.asarray(a), p.shape(role)) for a, role in ((x, "x"), (w, "w"))]
    assert_close(
        layer_for(p, algo="heuristic")(*wide), convolve(p, *(a.get() for a in wide)), p.dtype
    )


def test_a_result_follows_the_first_arguments_memory_order(cp):
    x = cp.ones((2, 6, 7, 8), "float32").transpose(0, 3, 1, 2)
    conv, w = Conv2d(algo="heuristic"), cp.ones((4, 8, 3, 3), "float32")
    y = conv(x, w)
    results = y, conv.backward_data(y, w, x.shape), conv.backward_filter(x, y, w.shape)
    assert all(result.transpose(0, 2, 3, 1).flags.c_contiguous for result in results)
    assert conv(cp.ones((2, 1, 6, 7), "float32"), w[:, :1]).flags.c_contiguous


def test_an_empty_batch(cp):
    conv, x, w = Conv1d(), cp.ones((0, 3, 8)), cp.ones((4, 3, 2))
    y = conv(x, w)
    assert y.shape == (0, 4, 7)
    assert conv.backward_data(y, w, x.shape).shape == x.shape
    assert (conv.backward_filter(x, y, w.shape).get() == 0).all()
    assert (conv.backward_filter(x, y, w.shape, out=cp.ones_like(w), beta=3).get() == 3).all()
    assert conv.backward_bias(y).get().tolist() == [0] * 4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_bias_gradient(cp, layout, dtype):
    dy, conv = random_array((8, 24, 40, 24), dtype), Conv2d(layout=layout)
    expected = exactly(dy).sum((0, 2, 3) if layout == "NCHW" else (0, 1, 2))
    assert_close(conv.backward_bias(cp.asarray(dy)), expected, dtype)
    old = random_array(24, dtype, 1)
    result = conv.backward_bias(cp.asarray(dy), out=cp.asarray(old), alpha=0.5, beta=2)
    assert_close(result, 0.5 * expected + 2 * exactly(old), dtype)


@pytest.mark.parametrize("algo", ["heuristic", "timed", "classic:get"])
def test_alpha_1_2_1_on_one_layer(algo):
    case = Case(plain())
    conv = layer_for(case.p, algo=algo, time_budget=0.05)
    for alpha in (1, 2, 1, 3, 2):
        assert_close(conv(case.a, case.b, alpha=alpha), alpha * case.expected, "float32")


def test_sizes_a_b_a_on_a_depthwise_layer():
    cases = [
        Case(plain(c=16, k=16, groups=16, size=size, dtype="float16", channels_last=True))
        for size in ((8, 8), (12, 9))
    ]
    conv = layer_for(cases[0].p, algo="heuristic")
    for case in (*cases, cases[0]):
        case.check(conv)


def test_a_warm_call_uses_the_current_stream_and_does_not_wait(cp):
    from cudnn_select.tuning.search.timer import _spin

    case = Case(plain(bias=True))
    conv = layer_for(case.p, time_budget=0.05)
    with cp.cuda.Stream(non_blocking=True) as stream:
        case.check(conv)
        late, case.a = case.a, cp.zeros_like(case.a)
        _spin(0.5)
        case.a.data.copy_from_device_async(late.data, late.nbytes)
        result = case.run(conv)
        assert not stream.done
        assert_close(result, case.expected, "float32")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda cp, x, w: {"w": w.get()}, TypeError, r"w is a numpy.*cupy.asarray\(w\)"),
        (lambda cp, x, w: {"w": w.astype("float16")}, TypeError, "w is float16 but x is float32"),
        (lambda cp, x, w: {"x": x.astype("int32")}, TypeError, "x: dtype int32"),
        (lambda cp, x, w: {"w": w[:, :3]}, ValueError, "has 4 channels, but w"),
        (lambda cp, x, w: {"x": x[:, :, :0]}, ValueError, "only the batch may be empty"),
        (lambda cp, x, w: {"x": x[0]}, ValueError, "takes 4 axes"),
        (lambda cp, x, w: {"bias": x[0, 0, 0]}, ValueError, r"bias has shape \(6,\)"),
        (lambda cp, x, w: {"out": x[:1].copy()}, ValueError, "out has shape"),
        (lambda cp, x, w: {"out": x}, ValueError, "out overlaps x"),
        (lambda cp, x, w: {"out": x[::-1]}, ValueError, "out overlaps x"),
        (lambda cp, x, w: {"out": cp.broadcast_to(x[:1].copy(), x.shape)}, ValueError, "broadcast"),
        (lambda cp, x, w: {"beta": 1}, ValueError, "pass out"),
        (lambda cp, x, w: {"alpha": x}, TypeError, "alpha must be a real number"),
    ],
)
def test_bad_arguments_are_named(cp, change, kind, message):
    x, w = cp.ones((2, 4, 6, 6), "float32"), cp.ones((4, 4, 3, 3), "float32")
    conv = Conv2d(padding=1, algo="heuristic")
    conv(x, w, out=conv(x, w))  # the short path must refuse them too
    with pytest.raises(kind, match=message) as caught:
        conv(**{"x": x, "w": w} | change(cp, x, w))
    assert isinstance(caught.value, CudnnSelectError)


def test_out_may_interleave_with_an_input(cp):
    case = Case(plain(k=8))
    both = cp.concatenate([case.a, case.a], axis=1)
    layer_for(case.p, algo="heuristic")(both[:, :8], case.b, out=both[:, 8:])
    assert_close(both[:, 8:], case.expected, "float32")
