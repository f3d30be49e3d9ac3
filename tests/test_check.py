"""The pieces of the check that need no GPU."""

import numpy as np
from host_kernels import Memory, launch
from hypothesis import given, settings
from reference import convolve, random_operands
from strategies import problems

from cudnn_select.candidates.rewrites.cells import in_3d
from cudnn_select.problem import OPERANDS
from cudnn_select.tuning import check, scratch


@settings(max_examples=60)
@given(problems(dtypes=("float16", "float64")))
def test_the_float64_kernel_agrees_with_numpy(p):
    a, b, _, _ = random_operands(p)
    indices = check.sample_indices(p)[::7]
    inputs = [Memory.holding(array, p.channels_last) for array in (a, b)]
    results, where = Memory.holding(np.zeros(len(indices))), Memory.holding(indices)
    addresses = (memory.address for memory in (*inputs, results, where))
    launch(check.reference_kernel(p, len(indices)), *addresses)
    whole = convolve(p, a, b)
    expected = whole.reshape(*whole.shape[:2], *in_3d(whole.shape[2:]))[tuple(indices.T)]
    np.testing.assert_allclose(results.view((len(indices),), "float64"), expected, atol=1e-10)


@given(problems())
def test_the_sample_holds_the_first_and_last_corners(p):
    shape, indices = p.shape(p.written), check.sample_indices(p).tolist()
    assert [0] * 5 in indices
    assert [size - 1 for size in (*shape[:2], *in_3d(shape[2:]))] in indices


@given(problems(dtypes=("float64",)))
def test_dependents_counts_the_outputs_that_one_input_reaches(p):
    offset, count = check.dependents(p)
    first, second = (p.shape(role) for role in OPERANDS[p.pass_][:2])
    memory = Memory.holding(np.zeros(np.prod(first)))
    memory.view((np.prod(first),), "float64")[offset] = 1
    reached = convolve(p, memory.view(first, "float64", p.channels_last), np.ones(second))
    assert np.count_nonzero(reached) == count


def test_random_inputs_are_uniform_and_outliers_are_counted():
    values, count = Memory(4 * 20_000), Memory.holding(np.zeros(1))
    launch(scratch.over_range("fill", "float32", 20_000, 1), 0, 0, values.address, 0, 2, 0, 10)
    seen = values.view((20_000,), "float32")
    assert np.histogram(seen, 4, (8, 12))[0].min() > 4800
    assert abs(np.corrcoef(seen[1:], seen[:-1])[0, 1]) < 0.03
    seen[[0, 7, -1]] = np.nan, 12.5, -np.inf
    counter = scratch.over_range("count_outside", "float32", 20_000)
    launch(counter, values.address, 0, count.address, 0, 2, 0, 10)
    assert count.view((1,), "float64") == 3


def test_one_wrong_sample_among_many_is_an_error():
    expected = np.random.default_rng(0).normal(size=1000)
    actual = expected.copy()
    actual[3] += 0.5
    assert check.relative_error(actual, expected) > check.TOLERANCE["bfloat16"]
    actual[3] = np.nan
    assert check.relative_error(actual, expected) == np.inf
