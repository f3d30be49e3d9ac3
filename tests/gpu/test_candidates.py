"""Each kind of candidate, pinned."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from on_gpu import Case, first_precompiled, layer_for, pinned, plain
from strategies import (
    REWRITE_KINDS,
    depthwise_problems,
    mma_tiles,
    problems,
    rewritten,
    sequences,
    sliding_tiles,
)

from cudnn_select.candidates import gemm
from cudnn_select.candidates.direct import tiled
from cudnn_select.errors import UnsupportedError
from cudnn_select.problem import PASSES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", REWRITE_KINDS)
@settings(max_examples=25)
@given(data=st.data())
def test_a_rewrite(kind, data):
    p, rewrites = data.draw(rewritten(kind))
    case = Case(p)
    name = first_precompiled(case.p, rewrites)
    choice = case.check(pinned(p, name))
    assert (re.sub("^repair0?/", "", choice.name), choice.source) == (name, "pinned")


@settings(max_examples=60)
@given(problems(kernels=(1,), strides=(1,), pads=(0,)).filter(gemm.applies))
def test_gemm(p):
    Case(p).check(pinned(p, "gemm"))


@pytest.mark.parametrize("pass_", PASSES)
@settings(max_examples=12)
@given(p=depthwise_problems(), index=st.integers(0, 2))
def test_depthwise(pass_, p, index):
    p = p.replace(pass_=pass_)
    tiles = list(tiled.Tiled.propose(p, (), None))
    Case(p).check(pinned(p, tiles[index % len(tiles)].name))


@pytest.mark.parametrize("pass_", PASSES)
@settings(max_examples=12)
@given(data=st.data())
def test_sliding(pass_, data):
    p, tile = data.draw(sliding_tiles(pass_))
    Case(p).check(pinned(p, tile.name))


@settings(max_examples=24)
@given(sequences())
def test_sequences(drawn):
    p, name = drawn
    assert Case(p).check(pinned(p, name)).name == name


@settings(max_examples=24)
@given(mma_tiles())
def test_the_tensor_core_filter_gradient(drawn):
    p, name = drawn
    Case(p).check(pinned(p, name))


@pytest.mark.parametrize("pass_", PASSES)
def test_sliding_over_many_bands_repeats_its_bits(cp, pass_):
    shape = {"c": 48, "k": 48, "groups": 48, "size": (37, 150), "kernel": 5, "pad": 2}
    case = Case(plain(pass_, **shape, dtype="float16", channels_last=True))
    conv = pinned(case.p, "sliding10x7v2c48", deterministic=True)
    case.check(conv)
    assert len({case.run(conv).get().tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize("pass_", ["forward", "backward_data"])
@pytest.mark.parametrize("name", ["fold2x2", "transpose"])
def test_a_rewrite_applies_alpha_before_a_float16_sum_can_overflow(cp, pass_, name):
    p = plain(pass_, dtype="float16", scaled=True)
    case = Case(p)
    case.a[...], case.b[...], case.alpha = 200, 200, 2**-12
    result = case.run(pinned(p, first_precompiled(p, name))).get()
    assert np.isfinite(result).all()
    assert result.max() == pytest.approx(p.terms * 200 * 200 * 2**-12, rel=2e-3)


def test_weights_are_packed_again_on_every_call(cp):
    case = Case(plain(c=3))
    conv = pinned(case.p, first_precompiled(case.p, "fold2x2"))
    case.check(conv)
    case.b *= 2
    case.expected *= 2
    case.check(conv)


def test_temporaries_count_as_workspace():
    case = Case(plain(c=3, size=(64, 64)))
    name = first_precompiled(case.p, "fold2x2")
    assert case.check(pinned(case.p, name)).workspace > case.p.nbytes("y")
    with pytest.raises(UnsupportedError, match="more than the limit"):
        case.run(pinned(case.p, name, workspace_limit=case.p.nbytes("y")))


@pytest.mark.parametrize("algo", ["timed", "heuristic"])
@pytest.mark.parametrize("shape", [{"c": 1, "k": 1}, {"c": 32, "k": 32, "groups": 8}])
def test_a_nan_stays_where_it_belongs(cp, algo, shape):
    case = Case(plain(size=(64, 64), dtype="float16", channels_last=True, **shape))
    case.a[1, 20, 31, 0] = np.nan
    spoiled = np.isnan(case.run(layer_for(case.p, algo=algo, time_budget=0.2)).get())
    expected = np.zeros_like(spoiled)
    expected[1, 19:22, 30:33, : case.p.k // case.p.groups] = True
    assert (spoiled == expected).all()
