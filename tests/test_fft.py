"""The FFT, the stencil kernel and complex numbers, through the layers."""

import numpy as np
import pytest
from awkward import assert_same_nans
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from on_gpu import Case, first_precompiled, layer_for, offline_builder, pinned, plain
from reference import assert_close, convolve, random_array
from strategies import problems

from cudnn_select import Cache, Conv1d, Conv2d, ConvTranspose2d, CudnnSelectError
from cudnn_select.candidates.fft.tiling import fast_size
from cudnn_select.candidates.guess import likeliest
from cudnn_select.problem import PASSES, crossed
from cudnn_select.program.steps import Kernel
from cudnn_select.runtime.cuda import cupy
from cudnn_select.workloads import load

pytestmark = pytest.mark.anywhere


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128"])
@settings(max_examples=40)
@given(st.data())
def test_the_fft_runs_any_pass_whole_or_in_tiles(dtype, data):
    p = data.draw(problems(dtypes=(dtype,)))
    lengths = tuple(data.draw(st.sampled_from([0, span, span + 3, 2 * span])) for span in p.span)
    assume(any(span > 1 for span in p.span))
    assert Case(p).check(pinned(p, f"fft{crossed(lengths)}")).ranking[0].checked


def test_fast_sizes_are_the_least_that_are_even_and_smooth():
    def is_fast(size):
        return size % 2 == 0 and (2**12 * 3**8 * 5**5 * 7**4) % size == 0

    for least in (*range(2, 300), 2079, 2110):
        assert fast_size(least) == next(filter(is_fast, range(least, 2 * least + 1)))


@pytest.mark.parametrize(
    ("name", "p"),
    [
        ("stencil4x4k1w8", plain(c=1, k=1, size=(37, 41), kernel=5, pad=2, mirrored=True)),
        ("stencil2x4k4w4", plain(c=2, k=12, groups=2, size=(9, 20), bias=True, activation="relu")),
        ("stencil4x4k1w2", plain(c=1, k=1, size=(5, 6, 8), dtype="float64", accumulates=True)),
        ("stencil1x12k1w32", plain(c=1, k=1, size=(900,), kernel=49, pad=60, residual=True)),
        ("stencil4x4k1w64", plain(n=1, c=1, k=1, size=(40, 30), kernel=37, pad=9, scaled=True)),
        ("stencil2x4k2w2", plain(c=1, k=3, dtype="complex64", bias=True, scaled=True)),
        ("stencil2x4k1w2", plain("backward_data", c=1, k=1, size=(4, 8), dtype="complex128")),
        ("stencil1x4k1w4u", plain(c=1, k=2, size=(3, 5, 40), bias=True, mirrored=True)),
        ("stencil1x4k1w4", plain(n=1, c=1, k=1, size=(150, 44))),  # with a tile clear of the border
        ("stencil1x12k1w8", plain(n=1, c=1, k=1, size=(4300,), kernel=4113, pad=9, bias=True)),
        ("stencil1x4k2w4", plain(n=1, c=1, k=2, size=(4120,), kernel=4097, dtype="complex64")),
        (
            "stencil2x4k1w4",
            plain(n=1, c=1, k=1, size=(9, 1300), dtype="float64").replace(kernel=(3, 1280)),
        ),
        ("stencil1x4k1w4", plain("backward_data", c=3, k=3, groups=3, pad=3, dtype="float16")),
    ],
)
def test_stencils(name, p):
    assert Case(p).check(pinned(p, name)).ranking[0].checked


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("way", ["real", "split1/real", "real/transpose", "fft0x8"])
def test_complex_passes(pass_, channels_last, way):
    more = {"bias": True, "residual": True} if pass_ == "forward" else {"accumulates": True}
    p = plain(
        pass_,
        c=4,
        k=6,
        groups=2,
        stride=2,
        dtype="complex64",
        channels_last=channels_last,
        scaled=True,
        **more,
    )
    name = way if way.startswith("fft") else first_precompiled(p, way)
    assert Case(p).check(pinned(p, name)).ranking[0].checked


@pytest.mark.parametrize(
    "algo", ["timed", "instant", "heuristic", pytest.param("classic:find", marks=pytest.mark.gpu)]
)
def test_complex_numbers_in_each_mode(algo):
    p = plain(c=2, k=2, kernel=5, dtype="complex128")
    Case(p).check(layer_for(p, algo=algo, time_budget=0.02, allow_transforms=algo == "timed"))


@pytest.mark.parametrize(
    "algo", ["heuristic", dict.fromkeys(PASSES, "fft0x4")], ids=["real", "fft"]
)
def test_a_transposed_complex_layer_and_its_gradients_are_pytorchs(algo):
    torch = pytest.importorskip("torch")
    shapes = (2, 3, 4, 5), (3, 2, 3, 2), (2,), (2, 2, 9, 10)
    *tensors, dy = (torch.tensor(random_array(s, "complex128"), requires_grad=True) for s in shapes)
    y = torch.nn.functional.conv_transpose2d(*tensors, stride=2)
    x, w, bias, g = (cupy().asarray(each.detach().numpy()) for each in (*tensors, dy))
    conv = ConvTranspose2d(stride=2, algo=algo)
    found = conv(x, w, bias), conv.backward_data(g, w, x.shape), conv.backward_filter(x, g, w.shape)
    expected = y, *torch.autograd.grad(y, tensors, dy)
    for actual, right in zip((*found, conv.backward_bias(g)), expected, strict=True):
        assert_close(actual, right.detach().numpy(), "complex128")


def test_a_fixed_kernel_is_transformed_once():
    p = plain(c=2, k=3, size=(70,), kernel=9, pad=4)
    x, w = (random_array(p.shape(role), "float32") for role in "xw")
    on_gpu, conv = [cupy().asarray(each) for each in (x, w)], Conv1d(padding=4, algo="fft16")
    fixed, free = (
        conv.prepare("forward", x.shape, w.shape, "float32", fixed_w=each)
        for each in (on_gpu[1], None)
    )
    for _ in range(12):  # so that it is replayed too
        assert_close(fixed(*on_gpu), convolve(p, x, w), "float32")
    names = [
        [s.call.name for s in each._plan.executable().program.steps if isinstance(s, Kernel)]
        for each in (fixed, free)
    ]
    assert names[0] == names[1][1:] == ["cut", "multiply", "paste", "repair"]
    x[0, 0, 30] = on_gpu[0][0, 0, 30] = np.nan
    assert_same_nans(fixed(*on_gpu), convolve(p, x, w), "float32")
    with pytest.raises(CudnnSelectError, match="fixed_w has shape"):
        conv.prepare("forward", x.shape, w.shape, "float32", fixed_w=on_gpu[0])


@pytest.mark.parametrize("first_call_outside", [False, True])
def test_an_fft_is_captured(first_call_outside):
    p, cp = plain(kernel=5, size=(30, 22 + first_call_outside)), cupy()
    case, conv, stream = Case(p), pinned(p, "fft0x16"), cp.cuda.Stream(non_blocking=True)
    out = cp.zeros(case.expected.shape, "float32")
    cp.cuda.get_current_stream().synchronize()
    with stream:
        if first_call_outside:
            case.run(conv)
        stream.begin_capture()
        case.run(conv, out)
        stream.end_capture().launch()
        stream.synchronize()
    assert_close(out, case.expected, "float32")


def test_a_first_fft_leaves_the_capture_of_a_blocking_stream_alone(quick_fft):
    p, cp = plain(n=1, c=1, k=1, size=(411,), kernel=101, pad=0), cupy()
    case, out = Case(p), cp.zeros(p.shape("y"), "float32")
    conv = layer_for(p, algo="instant", allow_transforms=True, cache=Cache(None))
    cp.cuda.get_current_stream().synchronize()
    with cp.cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(CudnnSelectError, match="make one call before it"):
            case.run(pinned(p, "fft384"), out)
        case.run(conv, out)
        stream.end_capture().launch()
        stream.synchronize()
    assert_close(out, case.expected, "float32")
    assert conv.choice().name.startswith("stencil")
    assert case.check(conv).name.startswith("fft")


def test_the_workspace_limit_can_bar_the_fft():
    with pytest.raises(CudnnSelectError, match="limit"):
        Case(p := plain()).run(pinned(p, "fft0x0", workspace_limit=64))


def test_estimates_take_an_fft_for_large_kernels_and_never_for_a_networks_layers():
    def first(layer):
        return next(
            likeliest(layer.problem("forward"), offline_builder(allow_transforms=True))
        ).name

    names = {layer.name: first(layer) for layer in load.settled(load.read("filters"))}
    assert all(
        names[each].startswith("fft") for each in ("image_63", "stack_31", "fir_16383", "radar_512")
    )
    assert all(names[each].startswith("stencil") for each in ("bank_11", "stack_5", "double_5"))
    assert not any("fft" in first(each) for each in load.settled(load.read("resnet50")))


def test_a_layer_points_a_plain_array_to_the_functions():
    image = cupy().asarray(np.ones((5, 5), "float32"))
    with pytest.raises(CudnnSelectError, match=r"interop\.signal"):
        Conv2d()(image, image)
    with pytest.raises(CudnnSelectError, match="padding='same'"):
        Conv2d(mode="same")
    with pytest.raises(CudnnSelectError, match="needs real numbers"):
        Conv2d().prepare("forward", (1, 1, 3, 3), (1, 1, 1, 1), "complex64", activation="relu")
