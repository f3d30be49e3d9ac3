"""The shipped lowering of each kind of candidate, with our kernels' own source, on the CPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from on_gpu import builder, first_precompiled, plain
from reference import assert_close, blended, having, random_array, random_operands, scalars_of
from strategies import (
    REWRITE_KINDS,
    depthwise_problems,
    mma_tiles,
    problems,
    rewritten,
    sequences,
    sliding_tiles,
)

from cudnn_select.candidates import gemm, registry
from cudnn_select.candidates.direct import tiled
from cudnn_select.candidates.lowering import lower
from cudnn_select.fusion import Bias, ConvertInput, Fusion
from cudnn_select.problem import PASSES, Problem
from cudnn_select.program.bias import bias_gradient
from cudnn_select.program.executable import Executable
from cudnn_select.program.finish import finish, pointwise
from cudnn_select.program.steps import OUT, Kernel, Program
from cudnn_select.runtime.arrays import numpy_dtype
from cudnn_select.runtime.context import current_context
from cudnn_select.runtime.cuda import cupy

pytestmark = pytest.mark.usefixtures("cpu")


def laid_out(array, channels_last):
    if array.ndim == 1 or not channels_last:
        return cupy().asarray(array)
    return np.moveaxis(cupy().asarray(np.moveaxis(array, 1, -1).copy()), -1, 1)


def execute(program, a, b, out, bias=None):
    workspace = cupy().cuda.alloc(program.workspace)
    at = (0 if each is None else each.data.ptr for each in (a, b, out, bias))
    Executable(program, current_context()).launch(0, (*at, workspace.ptr))


def check(p, name):
    host = random_operands(p)
    a, b, bias, out = (None if x is None else laid_out(x, p.channels_last) for x in host)
    execute(lower(registry.parse(name), p, builder()), a, b, out, bias)
    assert_close(out, blended(p, *host, *scalars_of(p)), p.dtype)


def check_rewrite(p, rewrites):
    check(p, first_precompiled(p, rewrites))


@pytest.mark.parametrize("kind", REWRITE_KINDS)
@settings(max_examples=60)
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
        p = Problem(pass_, 2, c, k, *geometry, 1, "float16", channels_last)
        check_rewrite(having(p, bias=bias), name)


@settings(max_examples=40)
@given(depthwise_problems(), st.integers(0, 2))
def test_depthwise(problem, index):
    tiles = list(tiled.Tiled.propose(problem, (), None))
    check(problem, tiles[index % len(tiles)].name)


@pytest.mark.parametrize("pass_", PASSES)
@settings(max_examples=20)
@given(data=st.data())
def test_sliding(pass_, data):
    p, tile = data.draw(sliding_tiles(pass_))
    check(p, tile.name)


@settings(max_examples=30)
@given(sequences())
def test_sequences(case):
    check(*case)


@settings(max_examples=30)
@given(mma_tiles())
def test_the_tensor_core_filter_gradient(case):
    check(*case)


@pytest.mark.parametrize("solver", ["gemm", "depthwise1x8v1", "transpose/gemm", "flip/gemm"])
def test_our_solvers_write_the_parts_of_a_split_unrounded(solver):
    p = plain("backward_filter", n=3, c=1, k=1, size=(1000,), kernel=1, pad=0, dtype="float16")
    x, out = cupy().ones(p.shape("x"), p.dtype), cupy().zeros(1, p.dtype)
    dy = cupy().asarray(np.repeat(np.float16([70, 70, -139]), 1000))
    execute(lower(registry.parse(f"split1/{solver}"), p, builder()), x, dy, out)
    assert out.get() == 1000


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "shape", [(3, 5, 7, 3), (2, 264, 4, 4), (9, 1, 700), (40, 8, 1, 1), (4, 2, 4096)]
)
@pytest.mark.parametrize("huge", [False, True])
def test_bias_and_its_gradient(shape, channels_last, huge, monkeypatch):
    if huge:  # as if it needed 64-bit indices
        monkeypatch.setattr("cudnn_select.program.finish.INDEX_LIMIT", 0)
    y, bias = random_array(shape, "float32"), random_array(shape[1], "float32", 1)
    values, total = laid_out(y, channels_last), cupy().empty(shape[1], "float32")
    execute(bias_gradient("float32", "float32", shape, channels_last), values, None, total)
    others = (0, *range(2, len(shape)))
    assert_close(total, y.sum(others, np.float64), "float32")

    p = plain(n=shape[0], k=shape[1], size=shape[2:], channels_last=channels_last)
    execute(
        Program((Kernel(finish(p), a=OUT, fusion=Fusion((Bias(scale=2),))),)),
        None,
        None,
        values,
        cupy().asarray(bias),
    )
    assert_close(values, y + 2.0 * np.expand_dims(bias, others), "float32")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("count", [1, 1021, 2048])
def test_casts(dtype, count):
    values = random_array(count, "float32")
    narrow, wide = cupy().empty(count, numpy_dtype(dtype)), cupy().empty(count, "float32")
    for source, target in ((cupy().asarray(values), narrow), (narrow, wide)):
        call = pointwise(target.dtype.name, (1, 1, count))
        step = Kernel(call, fusion=Fusion(load=(ConvertInput(source.dtype.name),)))
        execute(Program((step,)), source, None, target)
    assert (wide.get() == values.astype(narrow.dtype).astype("float32")).all()


@given(problems(kernels=(1,), strides=(1,), pads=(0,)).filter(gemm.applies))
def test_the_matrix_product_is_the_convolution(problem):
    check(problem, "gemm")
