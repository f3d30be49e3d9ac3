"""Each rewrite's algebra and each kernel's indexing, with the real kernel source, on the CPU."""

import numpy as np
import pytest
from host_kernels import Memory, launch, run_chain
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, blended, random_array, random_operands
from strategies import REWRITE_KINDS, depthwise_problems, problems, rewritten, sliding_tiles

from cudnn_select.candidates import casts, depthwise, gemm, registry, sums
from cudnn_select.candidates.base import trial_scalars
from cudnn_select.candidates.recipe import unwrap
from cudnn_select.problem import OPERANDS, PASSES, Problem


def check(problem, run):
    p = problem
    a, b, bias, old = random_operands(p)
    memories = [Memory.holding(array, p.channels_last) for array in (a, b, old)]
    run(*memories, Memory.holding(bias) if p.bias else None, *trial_scalars(p))
    expected = blended(p, a, b, bias, old, *trial_scalars(p))
    assert_close(memories[2].view(old.shape, p.dtype, p.channels_last), expected, p.dtype)
    memories[2].assert_guards_intact()


def check_rewrite(problem, name):
    chain, _ = unwrap(registry.parse(f"{name}/engine0"))

    def run(a, b, out, *rest):
        places = zip(OPERANDS[problem.pass_], (a, b, out), strict=True)
        run_chain(chain, problem, {role: (memory, 0) for role, memory in places}, *rest)

    check(problem, run)


@pytest.mark.parametrize("kind", REWRITE_KINDS)
@settings(max_examples=100)
@given(data=st.data())
def test_a_rewrite_gives_the_same_result(kind, data):
    check_rewrite(*data.draw(rewritten(kind)))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("name", "c", "k", "size", "kernel", "stride", "pad"),
    [
        ("fold1x1", 3, 16, (32, 48), 16, 16, 0),  # patches: the weights are used where they lie
        ("fold1x1", 3, 8, (35, 37), 16, 16, 0),  # pixels that no patch covers
        ("fold1x4", 3, 16, (6, 16), 3, 1, 1),  # y is used where it lies
        ("fold1x1", 70, 9, (4, 4), 4, 4, 0),  # one cell
        ("fold2x2", 40, 3, (9, 21), 3, 1, 1),  # several tiles across
        ("transpose", 150, 72, (9, 17), 1, 1, 0),
        ("split1/fold2x2", 3, 3, (5, 5), 3, 1, 1),  # misaligned parts
        ("subsample/transpose", 8, 8, (7, 8), 1, 2, 3),
    ],
)
def test_special_cases(pass_, channels_last, name, c, k, size, kernel, stride, pad):
    geometry = size, (kernel,) * 2, (stride,) * 2, ((pad, pad),) * 2, (1, 1)
    for bias in {False, pass_ != "backward_filter"}:
        p = Problem(pass_, 2, c, k, *geometry, 1, "float16", channels_last, bias=bias)
        check_rewrite(p, name)


def check_depthwise(problem, tile):
    kernel, parts = tile.kernel(problem)

    def run(a, b, out, bias, alpha, beta):
        if problem.written != "w":
            launch(
                kernel,
                a.address,
                b.address,
                out.address,
                bias.address if bias else 0,
                alpha,
                alpha,
                beta,
            )
            return
        count = problem.elements("w")
        partial = Memory(4 * count * parts)
        launch(kernel, a.address, b.address, partial.address, 0)
        finish = sums.sum_partials(problem.dtype, count, parts)
        launch(finish, partial.address, 0, out.address, 0, alpha, 0, beta)
        partial.assert_guards_intact()

    check(problem, run)


@settings(max_examples=40)
@given(depthwise_problems(), st.integers(0, 2))
def test_depthwise(problem, index):
    tiles = list(depthwise.propose(problem, None))
    check_depthwise(problem, tiles[index % len(tiles)])


@pytest.mark.parametrize("pass_", PASSES)
@settings(max_examples=20)
@given(data=st.data())
def test_sliding(pass_, data):
    check_depthwise(*data.draw(sliding_tiles(pass_)))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "shape", [(3, 5, 7, 3), (2, 264, 4, 4), (9, 1, 700), (40, 8, 1, 1), (4, 2, 4096)]
)
def test_bias_and_its_gradient(shape, channels_last):
    y, bias = random_array(shape, "float32"), random_array(shape[1], "float32", 1)
    memory, biases = Memory.holding(y, channels_last), Memory.holding(bias)
    kernel = sums.sum_channels("float32", shape, channels_last)
    partial, total = Memory(4 * shape[1] * kernel.grid[1]), Memory(4 * shape[1])
    launch(kernel, memory.address, 0, partial.address, 0)
    launch(
        sums.sum_partials("float32", shape[1], kernel.grid[1]), partial.address, 0, total.address, 0
    )
    others = (0, *range(2, len(shape)))
    assert_close(total.view(shape[1:2], "float32"), y.sum(others, np.float64), "float32")

    add = sums.add_bias("float32", shape, channels_last, 16)
    launch(add, 0, 0, memory.address, biases.address, bias_scale=2)
    expected = y + 2.0 * np.expand_dims(bias, others)
    assert_close(memory.view(shape, "float32", channels_last), expected, "float32")
    for buffer in (memory, partial, total):
        buffer.assert_guards_intact()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("first", "second"), [(1, 0), (1021, 7), (2048, 0)])
def test_casts(dtype, first, second):
    values, count = random_array(first + second, "float32"), first + second
    weights, bias = Memory.holding(values[:first]), Memory.holding(values[first:])
    narrow, wide = Memory(2 * count), Memory(4 * count)
    call = casts.narrow_both(dtype, first, second)
    launch(call, weights.address, bias.address, narrow.address, 0)
    launch(casts.widen(dtype, count), narrow.address, 0, wide.address, 0)
    rounded = values.astype(narrow.view((count,), dtype).dtype).astype("float32")
    assert (wide.view((count,), "float32") == rounded).all()
    narrow.assert_guards_intact()
    wide.assert_guards_intact()


@given(problems(kernels=(1,), strides=(1,), pads=(0,), dtypes=("float64",)).filter(gemm.applies))
def test_the_matrix_product_is_the_convolution(problem):
    p, product = (
        problem.replace(bias=False, scaled=False, accumulates=False),
        gemm.product_of(problem),
    )

    def run(a, b, out, *_):
        def view(memory, matrix, *shape):
            steps = [8 * step for step in (matrix.batch, matrix.row, matrix.column)]
            return np.ndarray((product.batches, *shape), "f8", memory.raw, memory.start, steps)

        left, right = (b, a) if p.written == "w" else (a, b)
        result = view(left, product.a, product.m, product.k) @ view(
            right, product.b, product.k, product.n
        )
        if result.size > p.elements(p.written):  # a filter gradient for each sample
            out.view(result.shape[1:], "float64")[...] = result.sum(0)
        else:
            view(out, product.out, product.m, product.n)[...] = result

    check(p, run)
