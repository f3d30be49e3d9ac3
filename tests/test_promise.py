"""Each output is a sum over its own window, whatever runs it and whatever the data."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from awkward import KINDS, NOT_FINITE, Awkward, assert_same_nans
from hypothesis import given, settings
from hypothesis import strategies as st
from on_gpu import Case, first_precompiled, layer_for, pinned, plain
from reference import assert_close, convolve, having, random_array
from strategies import problems

from cudnn_select import Cache, Conv2d, ConvTranspose2d
from cudnn_select.candidates import registry
from cudnn_select.errors import UnsupportedError
from cudnn_select.interop import ndimage, signal
from cudnn_select.interop.filtering.filter import LAST
from cudnn_select.policy import BARRED_TRANSFORM, Policy
from cudnn_select.problem import PASSES
from cudnn_select.runtime.cuda import cupy
from cudnn_select.tuning.algo import MODES, by_pass, policy_under
from cudnn_select.tuning.store.format1 import Entry

pytestmark = pytest.mark.anywhere

HALF = {"dtype": "float16", "channels_last": True}
DEPTHWISE = plain("backward_filter", c=8, k=8, groups=8, size=(9, 11), pad=0, **HALF)
#: Each would spread a NaN if it were not repaired.
SPREADING = [
    ("fold4x4", plain(c=1, k=1, size=(18, 17), kernel=5, pad=2)),
    ("fold2x2", plain(c=3, k=4, bias=True, activation="relu", scaled=True, **HALF)),
    ("block1x2", plain(c=8, k=8, accumulates=True, residual=True, activation="tanh", **HALF)),
    ("fold1x1", plain("backward_data", c=3, k=8, stride=2, size=(10, 10), mirrored=True)),
    ("flip/fold2x2", plain("backward_data", c=2, k=2, groups=2, variable=True, scaled=True)),
    ("real/fold2x2", plain(c=1, k=2, dtype="complex64", bias=True)),
    ("depthwise1x8v2", DEPTHWISE),
    ("sliding3x4v2c8", having(DEPTHWISE, accumulates=True, scaled=True, wide=True)),
    ("outer1x8x16c16s1w4b1", plain("backward_filter", c=3, k=16, pad=0, **HALF)),
    ("fft0x8", plain(c=2, k=2, bias=True, activation="relu")),
    ("fft0x0", plain("backward_filter", c=2, k=2, stride=2, dtype="complex64")),
]


def named(way, p):
    return way if registry.known(way) else first_precompiled(p, way)


@pytest.mark.parametrize(("way", "p"), SPREADING, ids=[way for way, _ in SPREADING])
def test_a_candidate_that_spreads_nans_is_repaired(way, p):
    conv = pinned(p, name := named(way, p))
    for kind in NOT_FINITE if way.startswith("fft") else KINDS:
        choice = Awkward(p, kind).check(conv)
    assert (choice.name.endswith(name), "REPAIRED" in choice.ranking[0].notes) == (True, True)
    lax = pinned(p, name, strict_nan=False)
    assert "SPREADS_NAN" in Case(p).check(lax).ranking[0].notes
    with pytest.raises(AssertionError):  # noqa: PT012
        for seed in range(8):
            Awkward(p, "nan", seed).check(lax)


@pytest.mark.parametrize("pass_", ["forward", "backward_data"])
def test_a_causal_sequence_needs_no_repair(pass_):
    p = plain(pass_, k=8, groups=8, size=(24,), kernel=4, dtype="float16")
    p = p.replace(padding=((3, 0),))
    conv = pinned(p, "sequence2")
    for kind in KINDS:
        assert Awkward(p, kind).check(conv).name == "sequence2"
    odd = p.replace(size=(23,))
    with pytest.raises(UnsupportedError, match="multiples of 8 bytes"):
        Case(odd).check(pinned(odd, "sequence2"))


@settings(max_examples=12)
@given(problems(dtypes=("float32",), channels=(1, 2, 3, 9)), st.sampled_from(NOT_FINITE))
def test_the_repair_sums_any_pass(p, kind):
    p = having(p, bias=False, scaled=False, accumulates=False)
    if max(p.span) > 1:  # a whole transform leaves every output of a plane to the repair
        Awkward(p, kind).check(pinned(p, "fft" + "x".join("0" * p.rank)))


def test_a_filter_gradient_with_many_weights_is_repaired_by_single_threads():
    p = plain("backward_filter", n=1, c=64, k=64, size=(3, 4), pad=0)
    Awkward(p, "nan").check(pinned(p, "fft0x0"))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", [{"c": 3, "stride": 2}, {"c": 1}, {"c": 3, "kernel": 5}], ids=str)
def test_the_expanding_kernel_needs_no_repair(dtype, shape):
    p = plain(k=16, size=(9, 20), dtype=dtype, channels_last=True, **shape)
    conv = pinned(p, name := "expand1x8x16c16w4b1", allow_tf32=True)
    for kind in NOT_FINITE:
        choice = Awkward(p, kind).check(conv, "tf32" if dtype == "float32" else dtype)
    assert (choice.name, choice.ranking[0].notes) == (name, ("TENSOR_CORE",))


@pytest.mark.parametrize("algo", ["instant", "heuristic"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_transposed_layers_filter_gradient_has_no_terms_in_what_is_cropped(algo, value):
    x, dy = np.ones((2, 4, 5, 5), "float32"), np.ones((2, 3, 9, 9), "float32")
    x[1, 2, 0, 0] = value
    conv = ConvTranspose2d(stride=2, padding=1, algo=algo)
    dw = conv.backward_filter(*map(cupy().asarray, (x, dy)), (4, 3, 3, 3))
    expected = np.tile(2.0 * np.outer([4, 5, 4], [4, 5, 4]), (4, 3, 1, 1))
    expected[2, :, 1:, 1:] = value
    np.testing.assert_array_equal(dw.get(), expected)


@pytest.mark.parametrize("on_gpu", [False, True], ids=["number", "array"])
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    ("sizes", "alpha"), [((1e-3, 6e-6), 4096), ((200, 100), 2**-10)], ids=["tiny", "huge"]
)
def test_a_later_alpha_scales_float16_sums_before_they_are_rounded(sizes, alpha, pass_, on_gpu):
    case = Case(p := plain(pass_, c=16, k=16, size=(6, 6), **HALF))
    a, b = ((size * each).astype("float16") for size, each in zip(sizes, case.host, strict=False))
    conv = layer_for(p, algo="heuristic")
    third = None if pass_ == "forward" else case.expected.shape
    getattr(conv, pass_)(case.a, case.b, third, alpha=0.5)
    factor = cupy().full((), alpha, "float32") if on_gpu else alpha
    result = getattr(conv, pass_)(case.upload(a), case.upload(b), third, alpha=factor)
    assert_close(result, case.outward(alpha * convolve(p, a, b)), "float16")


def test_nvidias_override_switches_tf32_off_in_our_kernels_too(monkeypatch):
    case = Case(p := plain(c=3, k=32))
    assert case.check(layer_for(p, algo="instant", allow_tf32=True), "tf32").name[:6] == "expand"
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    case.check(layer_for(p, algo="instant", allow_tf32=True), "float32")


LONG = plain(n=1, c=1, k=1, size=(300,), kernel=101, pad=0)
with_quick_fft = pytest.mark.usefixtures("quick_fft")


@with_quick_fft
@pytest.mark.parametrize("algo", ["timed", "instant", "adaptive", "time_once"])
def test_our_own_modes_take_a_transform_only_if_it_is_allowed(algo):
    choice = Case(LONG).check(layer_for(LONG, algo=algo, cache=Cache(None), time_budget=0.1))
    reasons = {trial.dropped for trial in choice.ranking if trial.name.startswith("fft")}
    assert "fft" not in choice.name
    assert reasons == ({BARRED_TRANSFORM} if "time" in algo else set())


@with_quick_fft
@pytest.mark.parametrize("allowed", [{"allow_transforms": True}, {"strict_nan": False}], ids=str)
def test_either_argument_lets_a_transform_in(allowed):
    conv = layer_for(LONG, algo="instant", cache=Cache(None), **allowed)
    assert Case(LONG).check(conv).name.startswith("fft")


@pytest.mark.parametrize("algo", [*MODES, "engine3"])
def test_a_pin_and_cudnns_own_modes_name_what_they_want(algo):
    is_named = algo.startswith(("engine", "heuristic", "classic", "guess"))
    assert policy_under(by_pass(algo)["forward"], Policy()).takes_transforms == is_named


def as_release_0_2_stored(cache, folder):
    """The same searches, from before there was a repair."""
    data = json.loads(cache.export_text())
    for entry in data["entries"]:
        entry["known"].remove("repair")
    folder.mkdir()
    (folder / "old.json").write_text(json.dumps(data))
    old = Cache(folder)
    old.merge(folder / "old.json")
    return old


@with_quick_fft
def test_a_search_under_the_old_default_lends_what_is_still_allowed(cpu, tmp_path):
    case, options = Case(LONG), {"time_budget": 0.2}
    cpu.cupy.kernel_seconds.update(stencil=6e-5)
    cpu.seconds = lambda *_: 1e-3
    lax = case.check(layer_for(LONG, strict_nan=False, cache=(cache := Cache(None)), **options))
    assert lax.name.startswith("fft")
    cache = as_release_0_2_stored(cache, tmp_path / "old")
    cpu.timed.clear()
    again = case.check(layer_for(LONG, strict_nan=False, cache=cache, **options))
    assert (again.name, again.source) == (lax.name, "stored")
    lent = case.check(layer_for(LONG, algo="instant", cache=cache))
    assert (lent.name[:7], lent.source, cpu.timed) == ("stencil", "borrowed", [])


def test_an_old_strict_search_times_what_a_repair_now_lets_in(cpu, tmp_path):
    case, options = Case(DEPTHWISE), {"time_budget": 0.1}
    case.check(layer_for(DEPTHWISE, cache=(cache := Cache(None)), **options))
    ((key, ranking),) = ((each.key, each.ranking) for each in cache.entries())
    engines = tuple(trial for trial in ranking.trials if trial.name.startswith("engine"))
    old = Entry(key, replace(ranking, trials=engines, known=ranking.known - {"repair"}))
    (cache := Cache(tmp_path)).put(old.key, old.ranking)
    choice = case.check(layer_for(DEPTHWISE, cache=cache, **options))
    assert choice.name.startswith(("depthwise", "sliding"))


@with_quick_fft
def test_compare_says_when_a_barred_transform_would_win(cpu):
    from command import run

    cpu.cupy.kernel_seconds.update(stencil=1e-4)
    cpu.seconds = lambda *_: 1e-3
    flags = "--c 1 --k 1 --size 300 --kernel 101 --passes forward --cache off --time-budget 0.2"
    arguments = "compare", *flags.split()
    said = run(*arguments).out
    assert "--allow-transforms would be" in said
    assert "A transform would be faster" in said
    (row,) = json.loads(run(*arguments, "--format", "json").out)
    assert row["barred"]["name"].startswith("fft")
    assert "would be" not in run(*arguments, "--allow-transforms").out


@with_quick_fft
@pytest.mark.parametrize(
    ("name", "options", "transforms", "local"),
    [
        ("convolve", {}, True, True),
        ("correlate", {"method": "fft"}, True, True),
        ("convolve", {"method": "direct"}, False, True),
        ("convolve", {"strict_nan": True}, False, True),
        ("convolve2d", {}, False, True),
        ("correlate2d", {"allow_transforms": True}, True, True),
        ("fftconvolve", {}, True, False),
        ("oaconvolve", {"allow_transforms": False}, False, True),
    ],
)
def test_each_function_of_signal_takes_an_fft_where_scipy_may(name, options, transforms, local):
    x, w = random_array((1, 300), "float32"), random_array((1, 101), "float32")
    x[0, 10] = np.nan
    result = getattr(signal, name)(cupy().asarray(x), w, "valid", cache=Cache(None), **options)
    assert LAST.forward.name.startswith("fft") == transforms
    assert (np.isnan(result.get()).sum() == 11) == local


@pytest.mark.parametrize("mode", ["reflect", "constant", "wrap"])
def test_an_fft_with_a_border_is_repaired_and_a_zero_weight_keeps_a_nan_out(mode):
    x, w = random_array((9, 14), "float32"), random_array((3, 5), "float64")
    x[0, 1], w[1, 2] = np.nan, 0
    result = ndimage.correlate(cupy().asarray(x), w, mode=mode, cval=2, algo="fft0x8")
    assert LAST.forward.name == "fft0x8"
    assert_same_nans(result, scipy.ndimage.correlate(x, w, float, mode, 2), "float32")


def test_a_row_of_any_length_gives_scipys_integers():
    x, w = np.arange(4200, dtype="int16") % 3, np.arange(4150, dtype="int16") % 2
    for method in ("auto", "fft", "direct"):
        result = signal.convolve(cupy().asarray(x), cupy().asarray(w), "valid", method)
        np.testing.assert_array_equal(result.get(), scipy.signal.convolve(x, w, "valid", "direct"))
    assert LAST.forward.name.startswith("stencil")


def test_a_pickled_layer_keeps_both_arguments():
    conv = pickle.loads(pickle.dumps(Conv2d(allow_transforms=True)))
    assert (conv.strict_nan, conv.allow_transforms) == (True, True)
