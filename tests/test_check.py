"""The pieces of the check that need no GPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from on_gpu import Case
from reference import convolve
from strategies import problems

from cudnn_select.dtypes import tolerance
from cudnn_select.problem import OPERANDS, in_3d
from cudnn_select.runtime.cuda import cupy
from cudnn_select.tuning.checking import reference, scratch

pytestmark = pytest.mark.usefixtures("cpu")


@settings(max_examples=60)
@given(problems(dtypes=("float16", "float64")))
def test_the_float64_kernel_agrees_with_numpy(p):
    case, whole = Case(p), convolve(p, *Case(p).host[:2])
    indices = tuple(reference.sample_indices(p)[0].T)
    expected = whole.reshape(*whole.shape[:2], *in_3d(whole.shape[2:]))[indices]
    sample, readings = reference.Sample(p), reference.Readings()
    found = sample.expected(readings, case.a.data.ptr, case.b.data.ptr)
    readings.fetch()
    np.testing.assert_allclose(found, expected, atol=1e-10)


@given(problems())
def test_the_sample_holds_the_first_and_last_corners(p):
    shape, indices = p.shape(p.written), reference.sample_indices(p)[0].tolist()
    assert [0] * 5 in indices
    assert [size - 1 for size in (*shape[:2], *in_3d(shape[2:]))] in indices


@given(problems(dtypes=("float64",)))
def test_a_cleared_window_is_just_what_its_output_reads(p):
    a, b = (cupy().full(p.elements(role), 1.0) for role in OPERANDS[p.pass_][:2])
    reference.Sample(p).clear_windows(a.data.ptr, b.data.ptr, range(1))
    n, channel, *space = reference.sample_indices(p)[0][0]
    at = n, channel, *space[-p.rank :]
    first, second = (
        np.ndarray(p.shape(role), float, flat.get(), strides=[8 * s for s in p.strides(role)])
        for role, flat in zip(OPERANDS[p.pass_], (a, b), strict=False)
    )
    ones = np.ones_like(first), np.ones_like(second)
    assert convolve(p, first, ones[1])[at] == convolve(p, ones[0], second)[at] == 0
    assert (first == 0).sum() == convolve(p, *ones)[at]


@given(problems(dtypes=("float64",), strides=(1, 7), pads=(0, 20), ranks=(1, 2)))
def test_the_sample_is_led_by_outputs_that_read_something(p):
    terms = convolve(p, *(np.ones(p.shape(role)) for role in OPERANDS[p.pass_][:2]))
    indices, count = reference.sample_indices(p)
    reads = terms.reshape(*terms.shape[:2], *in_3d(terms.shape[2:]))[tuple(indices.T)] > 0
    assert reads.tolist() == [True] * count + [False] * (len(reads) - count)
    assert bool(count) == terms.any()


def test_random_inputs_are_uniform_and_outliers_are_counted():
    seen = cupy().empty(20_000, "float32")
    scratch.fill(seen.data.ptr, "float32", 20_000, 1, 2, 10)
    assert np.histogram(seen.get(), 4, (8, 12))[0].min() > 4800
    assert abs(np.corrcoef(seen.get()[1:], seen.get()[:-1])[0, 1]) < 0.03
    seen[[0, 7, -1]] = np.nan, 12.5, -np.inf
    readings = reference.Readings()
    outliers = readings.outliers(seen.data.ptr, "float32", 20_000, 10, 1 / 32)
    readings.fetch()
    assert outliers == 3


def test_one_wrong_sample_among_many_is_an_error():
    expected = np.random.default_rng(0).normal(size=1000)
    actual = expected.copy()
    actual[3] += 0.5
    assert reference.relative_error(actual, expected) > tolerance("bfloat16", False)
    actual[3] = np.nan
    assert reference.relative_error(actual, expected) == np.inf
