"""What the cost model picks for the bundled profile, and how much it works for that."""

import pytest
from on_gpu import offline_builder, plain

from cudnn_select.candidates import guess
from cudnn_select.candidates.lowering import lower
from cudnn_select.candidates.rewrites.fold import Fold
from cudnn_select.problem import PASSES

HALF = {"dtype": "float16", "channels_last": True}
ALEXNET = plain(n=128, c=3, k=96, size=(227, 227), kernel=11, stride=4, pad=0, **HALF)


@pytest.fixture(autouse=True)
def nothing_shared():
    guess._shortlists.clear()


@pytest.fixture
def estimated(monkeypatch):
    folds, apply = [], Fold.apply
    monkeypatch.setattr(Fold, "apply", lambda fold, p: folds.append(fold) or apply(fold, p))
    return folds


def rewrites(p, **policy):
    return next(guess.likeliest(p, offline_builder(**policy))).rewrites


def test_a_similar_size_estimates_no_rewrite_that_was_far_off(estimated):
    p = plain(n=4, c=32, k=32, size=(101, 67), **HALF)
    assert not rewrites(p)
    assert len(estimated) > 10
    estimated.clear()
    assert not rewrites(p.replace(size=(70, 125)))
    assert not estimated


def test_a_similar_size_gets_the_same_fold_from_a_few(estimated):
    other = ALEXNET.replace(size=(199, 251))
    alone, all_of_them = rewrites(other), len(set(estimated))
    guess._shortlists.clear()
    rewrites(ALEXNET)
    estimated.clear()
    assert rewrites(other) == alone != ()
    assert len(set(estimated)) <= 4 < all_of_them


@pytest.mark.parametrize("change", [{"n": 2}, {"size": (227, 240)}, {"k": 64}])
def test_another_octave_row_length_or_layer_estimates_them_all(estimated, change):
    rewrites(ALEXNET)
    estimated.clear()
    rewrites(ALEXNET.replace(**change))
    assert len(set(estimated)) > 4


def test_a_layer_for_the_depthwise_kernels_estimates_none(estimated):
    assert not rewrites(plain(n=8, c=32, k=32, groups=32, size=(56, 56), **HALF))
    assert not estimated


def grouped(pass_, width, groups=32, **rest):
    c = width * groups
    return plain(pass_, n=64, c=c, k=c, groups=groups, size=(28, 28), **rest)


@pytest.mark.parametrize("pass_", PASSES)
def test_groups_that_cudnn_packs_are_not_folded(pass_):
    assert not rewrites(grouped(pass_, 8, **HALF))
    assert bool(rewrites(grouped(pass_, 4, **HALF))) == (pass_ == "backward_filter")
    assert rewrites(grouped(pass_, 2, **HALF))
    assert rewrites(grouped(pass_, 8, kernel=5, pad=2, **HALF))


@pytest.mark.parametrize("pass_", ["forward", "backward_filter"])
def test_groups_are_not_folded_without_tensor_cores(pass_):
    assert not rewrites(grouped(pass_, 16, dtype="float32").replace(size=(14, 14)))


def test_a_long_grouped_kernel_gets_tensor_cores():
    """For wav2vec2's positional convolution, the first choice of cuDNN 9.19 has none."""
    p = plain(n=8, c=768, k=768, groups=16, size=(499,), kernel=128, pad=64, dtype="float16")
    rules = offline_builder()
    assert "TENSOR_CORE" in lower(next(guess.likeliest(p, rules)), p, rules).notes
