"""`interop.signal` and `interop.ndimage` against SciPy itself.

The index arithmetic is first tested alone, with NumPy in the place of the kernels.
"""

import inspect
from functools import partial

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from on_gpu import offline_builder
from on_scipy import MODES, agree, values
from reference import convolve

from cudnn_select import CudnnSelectError
from cudnn_select.candidates import lowering
from cudnn_select.candidates.direct import stencil
from cudnn_select.candidates.guess import likeliest
from cudnn_select.fusion import Border, Whole
from cudnn_select.fusion.borders import BORDERS
from cudnn_select.interop import ndimage, signal
from cudnn_select.interop.filtering import calls, running, windows
from cudnn_select.interop.filtering.filter import LAST, Filter
from cudnn_select.interop.filtering.job import Job
from cudnn_select.runtime.cuda import cupy, missing_gpu
from cudnn_select.table import Table
from cudnn_select.tuning.cache import Cache
from cudnn_select.tuning.checking.scratch import Scratch

pytestmark = [pytest.mark.anywhere, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

DTYPES = ["float32", "float64", "complex64", "complex128", "uint8", "uint16", "int16"]
#: On the CPU each new form of a kernel costs a run of g++.
EXAMPLES = 6 if missing_gpu() else 20


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setattr(calls, "_known", Table(512))


@pytest.fixture
def only_indices(monkeypatch):
    def by_numpy(job, shape, x, w, out=None):
        p, image = job.problem, x.get().reshape(job.problem.shape("x"))
        if border := p.fusion.get(Border):
            fill = complex(border.fill, border.imaginary_fill)
            options = {
                "mode": {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect"}.get(
                    border.kind, border.kind
                )
            }
            if border.kind == "constant":
                options["constant_values"] = fill if fill.imag else fill.real
            image = np.pad(image.astype(p.dtype), [(0, 0), (0, 0), *p.padding], **options)
        result = convolve(p.loaded, image.astype(p.dtype), w.get().reshape(p.shape("w")))
        return cupy().asarray(result.reshape(shape).astype(job.dtypes[2]))

    monkeypatch.setattr(running, "_fused", lambda *_: None)
    for each in (signal, windows):
        monkeypatch.setattr(each, "filter_for", lambda job, shape, _: partial(by_numpy, job, shape))


def shapes(ndim, most):
    return st.tuples(*[st.integers(1, most)] * ndim)


def check_signal(data, dtypes):
    name, mode = (
        data.draw(st.sampled_from(signal.OURS)),
        data.draw(st.sampled_from(["full", "same", "valid"])),
    )
    options, ndim = {}, 2 if name.endswith("2d") else data.draw(st.integers(1, 3))
    first, second = data.draw(shapes(ndim, 7)), list(data.draw(shapes(ndim, 6)))
    axes = range(ndim)
    if name.endswith("2d"):
        options["boundary"] = data.draw(st.sampled_from(["fill", "wrap", "symm"]))
        options["fillvalue"] = data.draw(st.sampled_from([0, 3]))
    elif name in ("fftconvolve", "oaconvolve"):
        if data.draw(st.booleans()):
            first, second = (*first, data.draw(st.integers(1, 2))), [*second, 1]
            options["axes"] = axes = data.draw(
                st.lists(st.integers(0, ndim), min_size=1, max_size=3, unique=True)
            )
            for axis in set(range(ndim + 1)) - set(axes):
                second[axis] = data.draw(
                    st.sampled_from([1, first[axis] if first[axis] > 1 or len(axes) > 2 else 3])
                )
        axes = [axis for axis in axes if 1 not in (first[axis], second[axis])]
        options["may_fall_back"] = not axes and "uint8" in dtypes  # a mere product of integers
        assume(not (options["may_fall_back"] and missing_gpu()))
    if mode == "valid":
        assume(all(first[a] >= second[a] for a in axes) or all(first[a] <= second[a] for a in axes))
    a, b = (
        values(shape, data.draw(st.sampled_from(dtypes)), seed)
        for seed, shape in enumerate((first, second))
    )
    agree(signal, name, a, b, mode=mode, **options)


def check_ndimage(data, dtypes):
    name, ndim = data.draw(st.sampled_from(ndimage.OURS[:4])), data.draw(st.integers(1, 4))
    x = values(
        data.draw(st.tuples(*[st.integers(2, 6)] * ndim)), data.draw(st.sampled_from(dtypes))
    )
    options = {
        "mode": data.draw(st.sampled_from(MODES)),
        "cval": data.draw(st.sampled_from([0, 2.5])),
    }
    if x.dtype.kind != "c" and data.draw(st.booleans()):
        options["output"] = data.draw(st.sampled_from(["float32", "float64"]))
    most = 1 if name.endswith("1d") else 3
    axes = data.draw(st.lists(st.integers(-ndim, -1), min_size=1, max_size=most, unique=True))
    kinds = [
        "float64",
        "float32",
        *["complex64"] * ("complex64" in dtypes and "output" not in options),
    ]
    w = values(data.draw(shapes(len(axes), 7)), data.draw(st.sampled_from(kinds)), 1)
    taps = dict(zip(sorted(axes), w.shape, strict=True))
    order = axes if len(axes) < ndim else sorted(axes)
    origin = [data.draw(st.integers(-(taps[axis] // 2), (taps[axis] - 1) // 2)) for axis in order]
    where = (
        {"axis": axes[0], "origin": origin[0]} if most == 1 else {"axes": axes, "origin": origin}
    )
    agree(ndimage, name, x, w, **options, **where)


@pytest.mark.usefixtures("only_indices")
@pytest.mark.parametrize("check", [check_signal, check_ndimage])
@settings(max_examples=600)
@given(st.data())
def test_the_index_arithmetic(check, data):
    check(data, ["float64", "complex128"])


@pytest.mark.parametrize("check", [check_signal, check_ndimage])
@pytest.mark.parametrize(
    "dtypes", [DTYPES[:2], DTYPES[4:], DTYPES], ids=["floats", "integers", "all"]
)
@settings(max_examples=EXAMPLES)
@given(st.data())
def test_random_calls(check, dtypes, data):
    check(data, dtypes)


@pytest.mark.parametrize("module", [signal, ndimage])
def test_the_signatures_are_scipys(module):
    for name in module.OURS:
        functions = (
            getattr(module, name),
            getattr(getattr(scipy, module.__name__.split(".")[-1]), name),
        )
        ours, theirs = (
            [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
            for f in functions
        )
        assert ours[:-1] == [each for each in theirs if each[0] != "kwargs"]


@pytest.mark.parametrize("border", BORDERS[1:])
@pytest.mark.parametrize("algo", ["stencil2x4k1w4", "stencil1x4k1w1u", "fft8x0"])
def test_borders_and_integers_are_read_in_the_kernel_itself(border, algo, monkeypatch):
    monkeypatch.delattr(lowering, "with_kernel_before")
    x, w, policy = (
        values((3, 9, 2), "uint16"),
        values((4, 5), "float64"),
        {"algo": algo},
    )
    agree(
        ndimage, "convolve", x, w, output="float32", mode=border, cval=7, axes=(1, 2), policy=policy
    )
    assert LAST.forward.name == algo


def test_a_border_is_timed_and_checked_as_it_runs(monkeypatch):
    macros = Border.macros.fget
    monkeypatch.setattr(Border, "macros", property(lambda op: macros(Border("wrap"))))
    x, w = values((9, 20), "uint16"), values((3, 5), "float64")
    policy = {"algo": "stencil2x4k1w4", "cache": Cache(None)}
    agree(ndimage, "correlate", x, w, output="float32", mode="wrap", policy=policy)
    with pytest.raises(CudnnSelectError, match="from float64"):
        agree(ndimage, "correlate", x, w, output="float32", mode="mirror", policy=policy)


@pytest.mark.parametrize("algo", ["timed", "instant", "heuristic", "engine0"])
def test_every_mode_gives_scipys_integers(algo):
    flat, cache = np.repeat(values((6, 4), "uint8"), 8, 1).repeat(8, 0), Cache(None)
    agree(
        ndimage, "correlate", flat, np.full((5, 5), 1 / 25), policy={"algo": algo, "cache": cache}
    )
    assert (LAST.forward.name.startswith("stencil"), LAST.forward.ranking[0].checked) == (
        True,
        True,
    )
    stored = [entry.key.problem.fusion for entry in cache.entries()]
    assert [Whole in each and Border in each for each in stored] == (
        [True] if algo == "timed" else []
    )


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
def test_integer_results_drop_their_fraction_as_scipys_do(dtype):
    flat = np.repeat(values((6, 4), dtype), 8, 1).repeat(8, 0)  # where the last bit decides
    agree(ndimage, "correlate", flat, np.full((5, 5), 1 / 25))
    agree(ndimage, "correlate", flat, values((5, 5), "float64") * 9)  # out of range
    agree(ndimage, "gaussian_filter", flat, sigma=0.9)
    for taps in ([-0.1, 0.7, 0.1], [0.1, 0.2, 0.3, 0.4]):
        agree(ndimage, "convolve1d", flat, np.array(taps), axis=0)


def test_a_nan_reaches_only_what_a_weight_joins_it_to():
    x, cross = values((12, 12), "float32"), np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    x[5, 6] = np.nan
    agree(ndimage, "convolve", x, cross)
    agree(ndimage, "gaussian_filter", x, sigma=0.5)
    agree(signal, "convolve", x, values((5, 5), "float32"), method="direct")


def test_output_may_be_a_view_or_the_input_itself():
    x, w = values((6, 8), "float32"), values((3, 3), "float32")
    expected, image, room = (
        scipy.ndimage.convolve(x, w),
        cupy().asarray(x),
        cupy().zeros((6, 16), "float32"),
    )
    for out in (room[:, ::2], image):
        assert ndimage.convolve(image, w.tolist(), out) is out
        np.testing.assert_allclose(out.get(), expected, atol=1e-5)


def test_a_first_call_waits_for_no_search():
    agree(signal, "convolve", values((20, 30), "float32"), values((3, 3), "float32"))
    assert LAST.forward.source == "estimated"


@pytest.mark.gpu
def test_what_we_cannot_do_exactly_goes_to_cupyx(monkeypatch):
    monkeypatch.delattr(Filter, "__call__")
    wide = values((9,), "int64") * 2**40, values((3,), "int64")
    agree(signal, "convolve", *wide, method="direct", may_fall_back=True)
    four = values((3, 3, 3, 3), "float32"), values((2, 2, 2, 2), "float32")
    agree(ndimage, "correlate", *four, may_fall_back=True)
    agree(signal, "convolve", *four, may_fall_back=True)
    image, taps = values((6, 7), "uint8"), np.array([[1, 2, 1]])
    for pair in ((image, taps), (image.astype("int64"), taps), (image > 30, taps)):
        agree(signal, "convolve", *pair, mode="same", may_fall_back=True)


@pytest.mark.usefixtures("quick_fft")
@pytest.mark.parametrize("method", ["auto", "direct"])
@pytest.mark.parametrize("taps", [3, 32])
def test_masks_give_a_mask(method, taps):
    x, w = values((40, 40), "uint8") > 58, values((taps, taps), "uint8") > 40
    x[15:] = x[:, 15:] = False
    found = signal.convolve(cupy().asarray(x), w, "same", method).get()
    expected = scipy.signal.convolve(x.astype(int), w.astype(int), "same", "direct") > 0
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("dtypes", "summed"),
    [
        (("bool", "bool"), "float64"),
        (("bool", "int64"), "int64"),
        (("int32", "uint32"), "int64"),
        (("float16", "float16"), "float32"),
    ],
)
def test_cupyx_gets_both_arrays_in_the_dtype_of_the_sums(dtypes, summed, monkeypatch):
    def on_the_host(a, b, **options):
        assert a.dtype == b.dtype == summed
        return cupy().asarray(scipy.signal.convolve(a.get(), b.get(), **options))

    monkeypatch.setattr(signal, "cupyx", lambda *_: on_the_host)
    x, w = ((values((n,) * 4, "uint8") % 2).astype(t) for n, t in zip((3, 2), dtypes, strict=True))
    expected = scipy.signal.convolve(x.astype(int), w.astype(int)).astype(np.result_type(x, w))
    found = signal.convolve(cupy().asarray(x), cupy().asarray(w))
    np.testing.assert_array_equal(found.get(), expected, strict=True)


@pytest.mark.gpu
def test_every_other_name_is_cupyxs():
    from cupyx.scipy import ndimage as theirs

    from cudnn_select.interop.ndimage import label
    from cudnn_select.interop.signal import medfilt2d

    assert (label, medfilt2d.__module__[:5]) == (theirs.label, "cupyx")
    assert {"label", "sobel"} <= set(ndimage.__all__) == set(dir(ndimage))
    assert ndimage.sobel is not theirs.sobel
    assert not hasattr(ndimage, "nothing_of_the_kind")


def test_float16_is_summed_in_float32():
    x, w = (values(shape, "float16") for shape in ((6, 7), (3, 3)))
    for module, theirs in ((signal, scipy.signal), (ndimage, scipy.ndimage)):
        found = module.convolve(cupy().asarray(x), cupy().asarray(w))
        assert found.dtype == "float16"
        np.testing.assert_allclose(found.get(), theirs.convolve(x.astype("f"), w.astype("f")), 1e-3)


@pytest.mark.usefixtures("quick_fft")
@pytest.mark.parametrize("method", ["fft", "direct"])
def test_a_large_integer_kernel_may_take_an_fft_and_gives_the_same_integers(method):
    x, w = values((40, 40), "uint8") * 4, values((32, 32), "uint8") * 4
    found = signal.convolve(cupy().asarray(x), w, "same", method).get()
    np.testing.assert_array_equal(found, scipy.signal.convolve(x, w, "same", "direct"))
    assert LAST.forward.name.startswith("fft") == (method == "fft")


def test_few_outputs_of_a_long_kernel_go_to_an_fft():
    job = Job((10**6,), (999_800,), ((0, 0),), ("float32",) * 3, False)
    builder = offline_builder(allow_transforms=True)
    assert next(likeliest(job.problem, builder)).name.startswith("fft")


def test_a_large_picture_is_checked_on_a_part_with_the_same_machine_code(monkeypatch):
    def noted(scratch, p):
        checked.append(p)
        start(scratch, p)

    checked, start = [], Scratch.__init__
    monkeypatch.setattr(Scratch, "__init__", noted)
    monkeypatch.setattr(stencil, "_CHECKED", 64)
    policy = {"algo": "stencil2x4k1w4", "cache": Cache(None)}
    agree(
        ndimage,
        "correlate",
        values((5, 70, 9), "float32"),
        np.ones((3, 3)),
        axes=(1, 2),
        policy=policy,
    )
    assert [(p.n, p.size) for p in checked] == [(2, (16, 9))]
    assert LAST.forward.ranking[0].checked


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda x: signal.convolve(x, x[0]), "as many axes"),
        (lambda x: signal.convolve(x, x, "middle"), "mode"),
        (lambda x: signal.convolve(x, x.T, "valid"), "on every axis"),
        (lambda x: signal.fftconvolve(x, x.T, axes=0), "do not broadcast"),
        (lambda x: signal.convolve2d(x, x, boundary="edge"), "boundary"),
        (lambda x: signal.convolve(x.get(), x), "in1"),
        (lambda x: signal.convolve(x, x, algorithm="timed"), "unknown argument 'algorithm'"),
        (lambda x: signal.convolve(x, x, cache="choices"), "must be a Cache"),
        (lambda x: ndimage.convolve(x, x, origin=5), "outside the weights"),
        (lambda x: ndimage.convolve(x, x[0]), "must fill 2 axes"),
        (lambda x: ndimage.convolve(x, x, x.T), "output has shape"),
        (lambda x: ndimage.convolve1d(x, x[0], 2), "out of range"),
        (lambda x: ndimage.gaussian_filter(x, [1, 2, 3]), "sigma must be one value or 2"),
    ],
)
def test_bad_calls(call, said):
    with pytest.raises(CudnnSelectError, match=said):
        call(cupy().asarray(values((3, 4), "float32")))
