"""The separable filters of `interop.ndimage`, fused and as one pass a stage, against SciPy."""

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st
from on_scipy import MODES, agree, values

from cudnn_select import Cache, CudnnSelectError
from cudnn_select.interop import ndimage
from cudnn_select.interop.filtering import calls, tiles
from cudnn_select.interop.filtering.filter import LAST
from cudnn_select.runtime import compiler
from cudnn_select.runtime.cuda import cupy, missing_gpu
from cudnn_select.table import Table

pytestmark = [pytest.mark.anywhere, pytest.mark.filterwarnings("ignore:invalid value")]

NAMES = [name for name in ndimage.OURS if name not in ("convolve", "correlate")]
#: Of the image and the result.
DTYPES = [("float32", None), ("float64", None), ("uint8", None), ("int16", None)]
DTYPES += [("uint16", "float32"), ("int64", None), ("uint8", "int32")]


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setattr(calls, "_known", Table(512))


def arguments_for(name, ndim, draw):
    def each(strategy, count):
        return draw(strategy | st.lists(strategy, min_size=count, max_size=count))

    modes, sigmas = st.sampled_from(MODES), st.sampled_from([0, 0.4, 1.1, np.float32(1.7), 2.5])
    axis = draw(st.integers(-ndim, ndim - 1))
    axes = draw(st.none() | st.lists(st.integers(-ndim, -1), unique=True))
    count, taps = ndim if axes is None else len(axes), draw(st.integers(1, 19))
    origin = st.integers(-(taps // 2), (taps - 1) // 2)
    reach = draw(st.sampled_from([{}, {"truncate": 2.0}, {"radius": 3}]))
    if name.endswith("1d"):
        found = {"axis": axis, "mode": draw(modes)}
        if name == "gaussian_filter1d":
            return found | reach | {"sigma": draw(sigmas) or 1, "order": draw(st.integers(0, 3))}
        w = values(taps, draw(st.sampled_from(["float32", "float64"])), 1)
        w = draw(st.sampled_from([w, w + w[::-1], w - w[::-1]]))
        own = {"size": taps} if name == "uniform_filter1d" else {"weights": w}
        return found | own | {"origin": draw(origin)}
    if name in ("sobel", "prewitt"):
        return {"axis": axis, "mode": each(modes, ndim)}
    found = {"axes": axes, "mode": each(modes, count)}
    if name == "uniform_filter":
        return found | {
            "size": each(st.integers(taps, taps + 3), count),
            "origin": each(origin, count),
        }
    if name == "gaussian_filter":
        found["order"] = each(st.integers(0, 2), count)
    if name != "laplace":
        found |= reach | {"sigma": each(sigmas, ndim if "magnitude" in name else count)}
    return found


def check(name, data, dtypes, policy=None):
    dtype, output = data.draw(st.sampled_from(dtypes))
    ndim = data.draw(st.integers(1, 4))
    x = values(data.draw(st.tuples(*[st.integers(1, (200, 40, 12, 5)[ndim - 1])] * ndim)), dtype)
    if data.draw(st.booleans()):  # where the last bit decides
        x[: len(x) // 2] = x.flat[0]
    options = arguments_for(name, ndim, data.draw) | {"cval": data.draw(st.sampled_from([0, 2.5]))}
    agree(ndimage, name, x, output=output, policy=policy, **options)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=60)
@given(st.data())
def test_fused(name, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_TILE_BYTES", data.draw(st.sampled_from([2**11, 14 * 1024])))
        check(name, data, DTYPES)
    assert LAST.forward.name == "separable"


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=3 if missing_gpu() else 5)
@given(st.data())
def test_one_pass_a_stage(name, data):
    dtypes = [("float64", None), ("complex64", None), *[("uint8", None)] * ("uniform" not in name)]
    check(name, data, dtypes, {"algo": "heuristic"})


@pytest.mark.parametrize("shape", [(70, 300), (37, 90, 3), (20, 21, 31), (9, 20, 33, 2)])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("name", ["gaussian_gradient_magnitude", "gaussian_laplace"])
def test_across_tiles(name, shape, dtype):
    agree(ndimage, name, values(shape, dtype) * 4, sigma=1.3)


def launches(call):
    ran, launch = [], compiler.launcher()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "launcher", lambda: lambda *given: ran.append(launch(*given)))
        call()
    return len(ran)


def test_a_pictures_derivatives_are_one_launch():
    x = cupy().asarray(values((64, 300), "float32"))
    assert launches(lambda: ndimage.gaussian_gradient_magnitude(x, 1.5)) == 1


def test_a_new_size_sigma_border_or_function_compiles_nothing():
    agree(ndimage, "gaussian_filter", values((20, 30), "float32"), sigma=1)
    before = len(compiler._ready)
    agree(ndimage, "gaussian_filter", values((7, 9, 11), "float32"), sigma=2.2, mode="wrap")
    agree(ndimage, "uniform_filter", values((99,), "float32"), size=6)
    assert len(compiler._ready) == before


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("name", ["gaussian_filter", "gaussian_laplace", "uniform_filter"])
def test_a_nan_or_a_bright_pixel_reaches_only_its_window(name, value):
    x, size = values((30, 40), "float32"), 5 if name == "uniform_filter" else 0.5
    expected = getattr(scipy.ndimage, name)(x, size)
    x[9, 20] = value
    found = getattr(ndimage, name)(cupy().asarray(x), size).get()
    assert not (np.abs(found[7:12, 18:23]) < 1e15).any()
    found[7:12, 18:23] = expected[7:12, 18:23]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_large_offset_and_a_mask():
    x = (values((30, 40), "float32") * 100).round() + 10**6
    x[:, 20:] = 0
    for name in ("sobel", "laplace"):
        found = getattr(ndimage, name)(cupy().asarray(x)).get()
        np.testing.assert_array_equal(found, getattr(scipy.ndimage, name)(x))
    assert not ndimage.gaussian_filter(cupy().asarray(x), 1).get()[:, 24:].any()


def test_float16_and_bool():
    x = values((9, 30), "float16")
    found = ndimage.gaussian_filter(cupy().asarray(x), 1)
    assert found.dtype == "float16"
    np.testing.assert_allclose(
        found.get(), scipy.ndimage.gaussian_filter(x.astype("f"), 1), 1e-3, 1e-6
    )
    agree(ndimage, "uniform_filter", x > 0, output="float32")


def test_arrays_of_no_axes_are_numbers():
    x = values((9, 30), "float32")
    agree(ndimage, "gaussian_filter", x, sigma=np.array(1.5))
    expected = scipy.ndimage.correlate(x, np.ones((3, 3)), origin=1)
    for origin in (np.array(1), cupy().asarray(1)):
        found = ndimage.correlate(cupy().asarray(x), np.ones((3, 3)), origin=origin)
        np.testing.assert_allclose(found.get(), expected, atol=1e-5)


def test_a_float32_sigma_is_not_taken_for_the_float_that_equals_it():
    flat = np.repeat(np.arange(256, dtype="uint8"), 20)
    for sigma in (float(np.float32(1.7)), np.float32(1.7)):
        agree(ndimage, "gaussian_filter", flat, sigma=sigma)


def test_output_may_be_the_input_or_a_view():
    x = values((6, 8, 9), "float32")
    image, room = cupy().asarray(x), cupy().zeros((6, 8, 18), "float32")
    for out in (room[..., ::2], image):
        assert ndimage.gaussian_laplace(image, 1, out) is out
        np.testing.assert_allclose(out.get(), scipy.ndimage.gaussian_laplace(x, 1), atol=1e-5)


def test_a_complex_result_promotes_a_real_dtype_and_refuses_a_real_array():
    x = cupy().asarray(values((5, 6), "complex64"))
    for call in (ndimage.sobel, lambda x, output: ndimage.convolve(x, np.ones((2, 2)), output)):
        with pytest.warns(UserWarning, match="promoting"):
            assert call(x, output=np.float64).dtype == "complex128"
        with pytest.raises(RuntimeError, match="complex"):
            call(x, output=cupy().zeros((5, 6), "float32"))


@pytest.mark.gpu
def test_a_timed_call_races_the_two_ways(monkeypatch):
    from cudnn_select.tuning.search import timer

    raced, compare = [], timer.compare
    monkeypatch.setattr(timer, "compare", lambda calls, n: raced.append(calls) or compare(calls, n))
    policy = {"algo": "timed", "time_budget": 0.05, "cache": Cache(None)}
    agree(ndimage, "sobel", values((64, 64), "float32"), policy=policy)
    assert list(map(len, raced)) == [2]


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.gaussian_filter(x, [1, 2, 3]),
        lambda m, x: m.gaussian_filter(x, 1, order=-1),
        lambda m, x: m.gaussian_filter(x, 1, radius=1.5),
        lambda m, x: m.gaussian_filter(x, 1, axes=(0, 0)),
        lambda m, x: m.gaussian_filter(x, 1, axes=(2,)),
        lambda m, x: m.sobel(x, 2),
        lambda m, x: m.laplace(x, mode="edge"),
        lambda m, x: m.laplace(x, x.T),
        lambda m, x: m.uniform_filter1d(x, 0),
        lambda m, x: m.uniform_filter(x, 3, origin=2),
        lambda m, x: m.correlate1d(x, []),
        lambda m, x: m.correlate1d(x, [1, 2], origin=1),
        lambda m, x: m.convolve(x, x[0]),
        lambda m, x: m.convolve(x, x, mode=["wrap", "wrap"]),
    ],
)
def test_an_error_is_ours_and_of_scipys_type(call):
    x = values((3, 4), "float32")
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        call(scipy.ndimage, x)
    with pytest.raises(theirs.type) as ours:
        call(ndimage, cupy().asarray(x))
    assert isinstance(ours.value, CudnnSelectError)
