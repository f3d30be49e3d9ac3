"""Default settings on data as users have it, at the sizes where other candidates win."""

import numpy as np
import pytest
from awkward import Awkward
from on_gpu import Case, first_precompiled, layer_for, pinned, plain
from reference import assert_close, convolve

from cudnn_select import Cache, Conv1d, Conv2d
from cudnn_select.interop import ndimage, signal
from cudnn_select.interop.filtering.filter import LAST
from cudnn_select.runtime.context import current_context
from cudnn_select.tuning.adaptive import PACER

pytestmark = pytest.mark.gpu

HALF = {"dtype": "float16", "channels_last": True}


def bell(cp, side):
    line = cp.exp(-(cp.linspace(-3, 3, side, dtype="float32") ** 2))
    return cp.outer(line, line) / line.sum() ** 2


@pytest.mark.parametrize("name", ["convolve2d", "convolve"])
def test_one_nan_in_an_image_spoils_its_window(cp, name):
    x = cp.ones((2048, 2048), "float32")
    x[700, 900] = np.nan
    y = getattr(signal, name)(x, bell(cp, 31), "same")
    assert int(cp.isnan(y).sum()) == int(cp.isnan(y[685:716, 885:916]).sum()) == 961
    assert float(cp.nanmax(cp.abs(y[15:-15, 15:-15] - 1))) < 1e-5
    assert LAST.forward.name.startswith("fft") == (name == "convolve")


def test_a_sparse_image_has_no_negative_cells_and_deconvolution_keeps_its_flux(cp):
    stars, psf = cp.zeros((2048, 2048), "float32"), bell(cp, 31)
    stars[100::200, 100::200] = 1e7
    blurred = signal.convolve2d(stars, psf, "same")
    assert (int((blurred < 0).sum()), int((blurred > 0).sum())) == (0, 100 * 961)
    seen = blurred + 1e-2
    guess = cp.full_like(seen, seen.mean())
    for _ in range(20):
        guess *= signal.convolve2d(seen / signal.convolve2d(guess, psf, "same"), psf, "same")
    assert float(guess.sum() / seen.sum()) == pytest.approx(1, 1e-3)


def test_tuning_later_takes_no_transform(cp, monkeypatch):
    monkeypatch.setattr(PACER, "grant", lambda *_: 0.3)
    monkeypatch.setattr("cudnn_select.tuning.adaptive.kernels_are_ready", lambda _: True)
    x, w = cp.zeros((1, 1, 2048, 2048), "float32"), cp.ones((1, 1, 21, 21), "float32")
    x[0, 0, 700, 900] = 1
    conv = Conv2d(padding="same", algo="adaptive", cache=Cache(None))
    y = conv(x, w)
    assert (int((y == 1).sum()), int((y != 0).sum()), conv.choice().source) == (441, 441, "timed")


@pytest.mark.parametrize("algo", ["timed", "heuristic", "classic:find", "engine3"])
def test_one_nan_in_a_float32_layer(cp, algo):
    x, w = cp.ones((32, 128, 28, 28), "float32"), cp.ones((128, 128, 3, 3), "float32")
    x[3, 5, 9, 9] = np.nan
    y = (conv := Conv2d(padding=1, algo=algo, time_budget=0.3))(x, w)
    assert int(cp.isnan(y).sum()) == int(cp.isnan(y[3, :, 8:11, 8:11]).sum()) == 1152
    assert float(cp.nanmax(y)) == pytest.approx(1152, 1e-4)
    if algo in ("timed", "engine3"):
        assert ("REPAIRED" in conv.choice().ranking[0].notes) == (algo == "engine3")


def test_one_nan_in_a_folded_blur(cp):
    case = Case(p := plain(n=1, c=1, k=1, size=(256, 256), kernel=15, pad=7, **HALF))
    case.a[0, 99, 99, 0] = np.nan
    assert int(cp.isnan(case.run(pinned(p, first_precompiled(p, "fold8x16")))).sum()) == 225


@pytest.mark.parametrize("algo", ["instant", "timed", "fused0"])
def test_a_fused_relu_keeps_its_nans(algo):
    p = plain(n=8, c=5, k=8, size=(1, 17), pad=0, dtype="float16", bias=True, activation="relu")
    p = p.replace(kernel=(1, 5))
    Awkward(p, "nan").check(layer_for(p, algo=algo, time_budget=0.1))


@pytest.mark.parametrize("algo", ["instant", "timed", "fused10"])
def test_a_nan_stays_in_its_group(cp, algo):
    p = plain(c=48, k=32, size=(64, 1), stride=3, groups=2, bias=True, activation="relu", **HALF)
    case = Case(p := p.replace(kernel=(3, 5), dilation=(1, 2), padding=((0, 1), (9, 4))))
    conv = layer_for(p, algo=algo, time_budget=0.1)
    for channel in range(48):
        x = case.host[0].copy()
        x[:, channel, 30] = np.nan
        spoiled = np.isnan(case.outward(convolve(p, x, case.host[1])))
        y = conv(case.upload(x), case.b, case.bias, activation="relu")
        np.testing.assert_array_equal(np.isnan(y.get()), spoiled)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("way", "p"),
    [
        ("fold2x4", plain(n=8, c=5, k=3, size=(128, 128), pad=0, **HALF)),
        (
            "depthwise3x8v4",
            plain("backward_filter", n=8, c=32, k=32, groups=32, size=(45, 45), **HALF),
        ),
    ],
)
def test_a_tensor_with_nothing_finite_in_it(cp, way, p, value):
    case, conv = Case(p), pinned(p, way if way[0] == "d" else first_precompiled(p, way))
    case.a[...] = value
    assert not cp.isfinite(case.run(conv)).any()
    case.b[...] = 1
    np.testing.assert_array_equal(case.run(conv).get(), value)


def test_a_fir_of_16383_taps_is_summed_directly(cp):
    x, w = (np.random.default_rng(0).random(size, "float32") for size in (40_000, 16_383))
    conv = Conv1d(algo="instant")
    y = conv(cp.asarray(x[None, None]), cp.asarray(w[None, None]))
    # np.correlate wakes BLAS's threads for each output, which takes minutes on a busy machine.
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), len(w))
    assert_close(y[0, 0], np.einsum("ot,t->o", windows, w.astype(float)), "float32")
    assert conv.choice().name.startswith("stencil")


@pytest.mark.parametrize("kept", ["workspace", "weights"])
def test_a_small_block_that_is_kept_pins_no_large_one(cp, kept):
    pool, image = cp.cuda.MemoryPool(), cp.ones((8, 8), "float32")
    with cp.cuda.using_allocator(pool.malloc):
        cp.empty(392 * 2**20, "uint8")
        if kept == "workspace":
            (context := current_context()).drop_workspace()
            context.workspace(131, cp.cuda.get_current_stream())
        else:
            ndimage.gaussian_filter(image, 1.2345, strict_nan=False, algo="stencil1x4k1w4u")
    pool.free_all_blocks()
    assert pool.total_bytes() < 2**20


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_the_filters_take_an_array_that_has_only_dlpack(cp):
    x, out = cp.arange(5.0), cp.zeros(5)
    assert signal.convolve(OnlyDlpack(x), OnlyDlpack(x[1:3]), "valid").tolist() == [1, 4, 7, 10]
    ndimage.correlate1d(OnlyDlpack(x), [2], output=OnlyDlpack(out))
    assert out.tolist() == [0, 2, 4, 6, 8]
