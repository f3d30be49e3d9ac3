"""A call that differs in any one thing from an earlier one must not take that one's way."""

import dataclasses

import numpy as np
import pytest
from entries import key
from on_gpu import plain
from reference import assert_close, random_array

from cudnn_select import Conv2d, CudnnSelectError
from cudnn_select.calls import dispatch
from cudnn_select.fusion import (
    PLAIN,
    Accumulate,
    Activation,
    Bias,
    Border,
    ConvertInput,
    ConvertOutput,
    ConvertWeights,
    Factor,
    Fusion,
    Residual,
    Scale,
    Sparse,
    Unrounded,
    Whole,
)
from cudnn_select.policy import Policy
from cudnn_select.runtime.context import current_context
from cudnn_select.runtime.cuda import cupy
from cudnn_select.tuning.store.format1 import Key

pytestmark = pytest.mark.anywhere

PROBLEM = plain(dtype="float32")
OTHER_PROBLEMS = {
    "pass_": "backward_data",
    "padding": ((1, 1), (1, 2)),
    "dtype": "float64",
    "fusion": Fusion.of(bias=True),
    "alignment": 4,
}


def flipped(value):
    if isinstance(value, bool):
        return not value
    return (*value[:-1], 2 * value[-1]) if isinstance(value, tuple) else 2 * value


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(PROBLEM)])
def test_each_field_of_a_problem_is_in_the_stored_key(field):
    value = OTHER_PROBLEMS.get(field) or flipped(getattr(PROBLEM, field))
    hardware = current_context().hardware
    keys = [Key.of(p, Policy(), hardware) for p in (PROBLEM, PROBLEM.replace(**{field: value}))]
    assert (keys[0].digest == keys[1].digest) == (field == "cropped")


def test_each_op_is_in_the_stored_key_and_no_number_is():
    def digest(fusion):
        return Key.of(PROBLEM.replace(fusion=fusion), Policy(), current_context().hardware).digest

    stores = [
        Bias(),
        Bias("float64"),
        Scale(),
        Accumulate(),
        Residual(),
        Activation("relu"),
        Activation("tanh"),
    ]
    stores += [Unrounded(), ConvertOutput("int8"), Whole("int8"), Whole("int8", paired=True)]
    loads = [
        ConvertInput("int8"),
        ConvertInput("int16"),
        ConvertWeights("int8"),
        Sparse(),
        Border("wrap"),
        Border("mirror"),
    ]
    fusions = [PLAIN, *(Fusion((op,)) for op in stores), *(Fusion(load=(op,)) for op in loads)]
    assert len(set(map(digest, fusions))) == len(fusions)
    assert digest(Fusion.of(2, 3)) == digest(Fusion.of(4, 5, factor=Factor()))


@pytest.mark.parametrize("field", ["allow_tf32", "strict_nan", "allow_transforms"])
def test_each_rule_that_sways_a_search_is_in_the_stored_key(field):
    other = dataclasses.replace(Policy(), **{field: not getattr(Policy(), field)})
    keys = [Key.of(key().problem, each, current_context().hardware) for each in (Policy(), other)]
    assert keys[0].digest != keys[1].digest


def array(*shape, dtype="float32"):
    return cupy().asarray(random_array(shape, dtype))


def channels_last(*shape):
    return cupy().moveaxis(array(shape[0], *shape[2:], shape[1]), -1, 1)


OTHER_CALLS = {
    "the shape of x": lambda: {"x": array(2, 4, 4, 4), "out": None, "residual": None},
    "the strides of x": lambda: {"x": channels_last(1, 4, 4, 4)},
    "the shape of w": lambda: {"w": array(4, 4, 1, 1)},
    "the strides of w": lambda: {"w": channels_last(4, 4, 3, 3)},
    "no bias": lambda: {"bias": None},
    "the strides of the bias": lambda: {"bias": array(8)[::2]},
    "no out": lambda: {"out": None},
    "the strides of out": lambda: {"out": channels_last(1, 4, 4, 4)},
    "no residual": lambda: {"residual": None},
    "the strides of the residual": lambda: {"residual": channels_last(1, 4, 4, 4)},
    "alpha": lambda: {"alpha": 2},
    "beta": lambda: {"beta": 1},
    "the activation": lambda: {"activation": "tanh"},
    "the slope": lambda: {"activation": ("leaky_relu", 0.5)},
}


def usual_call():
    x, out, residual = (array(1, 4, 4, 4) for _ in range(3))
    arrays = {"x": x, "w": array(4, 4, 3, 3), "bias": array(4), "out": out, "residual": residual}
    return arrays | {"activation": ("leaky_relu", 0.1)}


@pytest.mark.parametrize("change", OTHER_CALLS)
def test_each_argument_of_a_layers_call(change):
    used, fresh = (Conv2d(padding="same", algo="heuristic") for _ in range(2))
    used(**usual_call())
    results = [each(**usual_call() | OTHER_CALLS[change]()).get() for each in (used, fresh)]
    assert_close(results[0], results[1].astype(float), "float32")


@pytest.mark.parametrize("name", ["x", "w", "bias", "out", "residual"])
def test_each_dtype_of_a_layers_call(name):
    (conv := Conv2d(padding="same", algo="heuristic"))(**(call := usual_call()))
    with pytest.raises(CudnnSelectError, match="int32"):
        conv(**call | {name: call[name].view(np.int32)})


@pytest.mark.parametrize("name", ["x", "w", "bias", "residual"])
def test_the_short_path_refuses_an_out_that_overlaps(name, monkeypatch):
    conv, call, shared = Conv2d(padding="same", algo="heuristic"), usual_call(), array(400)
    conv(**call)
    with monkeypatch.context() as patch:
        patch.delattr(dispatch, "_long")
        conv(**call)
    size = call[name].size
    call[name] = shared[:size].reshape(call[name].shape)
    call["out"] = shared[size - 4 : size + 60].reshape(call["out"].shape)
    with pytest.raises(CudnnSelectError, match=f"out overlaps {name}"):
        conv(**call)
