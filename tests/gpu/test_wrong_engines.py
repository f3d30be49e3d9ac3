"""Inputs on which cuDNN 9.19's own first choice, or a kernel of ours, has given wrong results."""

import numpy as np
import pytest
from on_gpu import Case, first_precompiled, layer_for, pinned, plain
from reference import assert_close

from cudnn_select import Cache, Conv2d, CudnnSelectWarning
from cudnn_select.candidates.cudnn import barred
from cudnn_select.problem import Problem
from cudnn_select.runtime.context import current_context

pytestmark = pytest.mark.gpu

UNTIMED = [
    {"algo": mode} for mode in ("heuristic", "instant", "adaptive", "classic:get", "classic:find")
]
MODES = [*UNTIMED, {"deterministic": True}, {"time_budget": 0.2}]


@pytest.fixture(params=["barred", "left to the check"])
def either_guard(request, monkeypatch):
    """On another GPU there may be no bar, so the check must do alone."""
    if request.param != "barred":
        monkeypatch.setattr(barred, "_BARS", ())
        monkeypatch.setattr(barred, "of_algorithm", lambda *_: None)
        monkeypatch.setattr(barred, "is_winograd", lambda *_: False)
    current_context().executables.clear()
    yield {"cache": Cache(None)}
    current_context().executables.clear()


def test_a_5x5_float32_filter_gradient(cp, either_guard):
    random = cp.random.default_rng(0)
    x, dy = (random.standard_normal((128, c, 27, 27), "float32") for c in (64, 192))
    padded = cp.pad(x.astype(float), [(0, 0), (0, 0), (2, 2), (2, 2)])
    taps = [padded[..., r : r + 27, s : s + 27] for r, s in np.ndindex(5, 5)]
    products = [cp.tensordot(dy.astype(float), tap, [(0, 2, 3)] * 2) for tap in taps]
    expected = cp.stack(products, -1).reshape(192, 64, 5, 5).get()
    for mode in MODES:
        conv = Conv2d(padding=2, **mode, **either_guard)
        assert_close(conv.backward_filter(x, dy, expected.shape), expected, "float32")


@pytest.mark.parametrize(
    "p",
    [
        Problem("backward_data", 1, 1, 1, (3, 3), (2, 3), (1, 1), ((0, 0), (4, 17)), (1, 1)),
        Problem(
            "backward_data",
            1,
            32,
            16,
            (7, 7),
            (1, 2),
            (1, 4),
            ((1, 0), (3, 3)),
            (1, 1),
            mirrored=True,
        ),
        Problem("backward_data", 2, 8, 2, (1, 7), (2, 3), (1, 1), ((7, 0), (20, 4)), (1, 2)),
        Problem("backward_data", 5, 16, 2, (2, 1), (5, 3), (1, 1), ((20, 20),) * 2, (3, 3)),
    ],
    ids=["much padding after", "mirrored into gaps", "much padding before", "much on both sides"],
)
def test_a_data_gradient_with_wild_padding(p, either_guard):
    for case in (Case(p), Case(p.replace(channels_last=True))):
        for mode in MODES:
            case.check(layer_for(case.p, allow_tf32=True, **mode, **either_guard), "tf32")


def test_a_long_depthwise_sum_in_float16(cp, either_guard):
    x = cp.ones((32, 128, 128, 64), "float16")
    for mode in MODES:
        conv = Conv2d(layout="NHWC", groups=64, padding="same", dilation=2, **mode, **either_guard)
        dw = conv.backward_filter(x, x * 2**-10, (64, 3, 3, 1)).get()
        assert (dw[:, 1, 1] == 512).all()
        assert (dw[:, 0, 1] == 504).all()


def test_a_nan_in_a_corner_spoils_only_its_own_taps(cp, either_guard):
    x, dy = cp.ones((32, 64, 56, 56), "float32"), cp.ones((32, 64, 56, 56), "float32")
    x[0, 0, 0, 0] = np.nan
    for mode in MODES:
        conv = Conv2d(padding=1, **mode, **either_guard)
        assert np.isnan(conv.backward_filter(x, dy, (64, 64, 3, 3)).get()).sum() == 256


def test_an_imprecise_pin_warns_and_runs():
    case = Case(plain("backward_filter", n=32, c=32, k=32, size=(27, 27), kernel=5, pad=2))
    with pytest.warns(CudnnSelectWarning, match="the pin classic:WINOGRAD_NONFUSED runs"):
        case.check(pinned(case.p, "classic:WINOGRAD_NONFUSED"), "bfloat16")


@pytest.mark.parametrize("name", ["depthwise1x8v1", "transpose/", "fold2x2/", "engine0"])
def test_float32_subnormals_survive(cp, name):
    p = plain(c=2, k=2, groups=2, bias=True)
    conv = pinned(p, first_precompiled(p, name[:-1]) if name.endswith("/") else name)
    tiny = np.float32(2**-140)
    x, bias = (cp.asarray(np.full(shape, tiny)) for shape in (p.shape("x"), 2))
    assert conv(x, cp.ones(p.shape("w"), "float32"), bias).get()[0, 0, 4, 4] == 10 * tiny
    assert conv.backward_bias(x).get()[0] == 180 * tiny
