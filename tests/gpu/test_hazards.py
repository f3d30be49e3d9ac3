"""Shapes on which other libraries were reported wrong, crashing or very slow."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from on_gpu import first_precompiled

from cudnn_select import Conv1d
from cudnn_select.cli.exercise import Exercise, make_layer
from cudnn_select.dtypes import tolerance
from cudnn_select.problem import OPERANDS
from cudnn_select.workloads import load

LAYERS = load.settled(load.read(str(Path(__file__).with_name("hazards.csv"))))


def marks(layer):
    return [pytest.mark.gpu, *[pytest.mark.huge] * (layer.problem("forward").traffic > 2**29)]


CASES = [
    pytest.param(layer, pass_, id=f"{layer.name}-{pass_}", marks=marks(layer))
    for layer in LAYERS
    for pass_ in layer.passes
]


@pytest.mark.parametrize("algo", ["heuristic", "timed"])
@pytest.mark.parametrize(("layer", "pass_"), CASES)
def test_a_hazard(cp, layer, pass_, algo):
    trial = Exercise(layer, pass_)
    conv = make_layer(layer, algo=algo, time_budget=0.5)
    assert trial.error(trial.call(conv)()) < tolerance(layer.dtype, False)
    if layer is LAYERS[0]:  # without tensor cores a pass takes seconds
        assert "TENSOR_CORE" in conv.choice(pass_).ranking[0].notes


@pytest.mark.huge
@pytest.mark.gpu
@pytest.mark.parametrize("pass_", OPERANDS)
def test_our_kernels_past_2_to_the_31(cp, pass_):
    layer = replace(LAYERS[0], bias=True)
    trial = Exercise(layer, pass_)
    name = first_precompiled(layer.problem(pass_), "split24/transpose")
    for algo in ({pass_: name}, "heuristic"):
        result = trial.call(make_layer(layer, algo=algo))()
        assert trial.error(result) < tolerance(layer.dtype, False)


@pytest.mark.huge
@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_bias_kernels_past_2_to_the_31(cp, layout):
    conv, channels = Conv1d(layout=layout, algo="heuristic"), 1 if layout == "NCHW" else 2
    x = cp.ones((33, 1, 2**20) if layout == "NCHW" else (33, 2**20, 1), "float16")
    y = conv(x, cp.ones((64, 1, 1), "float16"), cp.arange(64, dtype="float16"))
    assert y.size > 2**31
    assert (cp.moveaxis(y, channels, -1)[-1, -1].get() == np.arange(1, 65)).all()
    means = conv.backward_bias(y, alpha=1 / x.size).get()
    np.testing.assert_allclose(means, np.arange(1, 65), rtol=2e-3)
