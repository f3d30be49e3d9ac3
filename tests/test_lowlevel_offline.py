"""The binding against the real libcudnn, with a device profile in place of a GPU."""

import copy
import gc
import weakref

import numpy as np
import pytest

from cudnn_select import lowlevel as ll
from cudnn_select.lowlevel import cufft
from cudnn_select.lowlevel.backend import Descriptor
from cudnn_select.lowlevel.backend_enums import Attr
from cudnn_select.lowlevel.native import Native, address
from cudnn_select.problem import PASSES, dense_strides


def graph(pass_="forward", **options):
    shapes = (8, 64, 28, 28), (32, 64, 3, 3), (8, 32, 28, 28)
    specs = [ll.TensorSpec(shape, "float16", dense_strides(shape, True)) for shape in shapes]
    return ll.Graph(ll.DeviceProfile.bundled(), pass_, *specs, **{"padding": (1, 1)} | options)


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (2, 3, 4, 5, 7)])
@pytest.mark.parametrize("order", ll.TensorFormat)
def test_descriptors_read_back(shape, order):
    x, w = (
        ll.TensorDescriptor(shape, np.float16, order),
        ll.FilterDescriptor(shape, "bfloat16", order),
    )
    assert (x.shape, x.dtype, x.nbytes) == (shape, ll.DataType.HALF, 2 * np.prod(shape))
    assert x.strides == dense_strides(shape, order == ll.TensorFormat.NHWC)
    assert (w.shape, w.dtype, w.format) == (shape, ll.DataType.BFLOAT16, order)


@pytest.mark.parametrize("rank", [2, 3])
def test_output_shape_with_groups(rank):
    geometry = (1,) * rank, (2,) * rank, (3,) * rank
    conv = ll.ConvolutionDescriptor(*geometry, groups=2, math_type=ll.MathType.FMA_MATH)
    conv.set(*geometry, mode=ll.ConvolutionMode.CONVOLUTION)
    assert (conv.padding, conv.stride, conv.dilation) == geometry
    assert "mode=CONVOLUTION, groups=2, math_type=FMA_MATH" in repr(conv)
    x, w = ll.TensorDescriptor((2, 6, *[20] * rank)), ll.FilterDescriptor((4, 3, *[3] * rank))
    assert conv.output_shape(x, w) == (2, 4, *[8] * rank)


def test_a_failed_call_names_the_function_the_status_and_the_cause():
    with pytest.raises(ll.CudnnError) as caught:
        ll.TensorDescriptor((1, -2, 3, 4))
    error = copy.copy(caught.value)
    assert error.function == "cudnnSetTensor4dDescriptor"
    assert error.status.startswith("CUDNN_STATUS_BAD_PARAM")
    assert error.detail
    assert all(part in str(error) for part in (error.function, error.status, error.detail))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ll.TensorDescriptor((1, 2, 3, 2**31)), "32 bits"),
        (lambda: ll.TensorDescriptor((1, 2, 3, 4), "int8"), "not supported"),
        (lambda: ll.TensorDescriptor((1, 2, 3, 4), strides=(1,)), "4 axes"),
        (lambda: ll.ConvolutionDescriptor((1, 1), (1,)), "one number each"),
        (lambda: ll.TensorSpec((0, 1, 1, 1))._describe(1), "empty axis"),
        (lambda: ll.EngineConfig.parse("engine1:NO_SUCH=1"), "unknown knob"),
        (lambda: ll.DeviceProfile("[]"), "deviceName"),
        (lambda: address(np.zeros(1), "x"), "x is a ndarray"),
        (lambda: copy.copy(ll.TensorDescriptor()), "cannot be copied"),
        (lambda: graph("sideways"), "unknown pass"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_an_object_is_freed_once_and_then_refuses_use():
    freed = []
    with Native("first", freed.append) as first:
        Native("second", freed.append)
    first.close()
    assert freed == ["second", "first"]
    with pytest.raises(ValueError, match="closed"):
        first.pointer  # noqa: B018


def test_a_plan_outlives_its_graph_and_needs_no_garbage_collector():
    gc.disable()
    try:
        source = graph()
        plan, gone = ll.Plan(source, source.heuristics()[0]), weakref.ref(source)
        del source
        assert gone() is None
        assert "engine" in plan.to_json()
    finally:
        gc.enable()


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("mode", ll.HeuristicMode)
def test_heuristics_give_plans_that_survive_json(pass_, mode):
    source = graph(pass_)
    config = source.heuristics(mode)[0]
    assert source.top(1, mode) == [config] == [ll.EngineConfig.parse(str(config))]
    plan = ll.Plan(source, config)
    assert ll.Plan.from_json(source.target, plan.to_json()).workspace_size == plan.workspace_size


def test_engines_knobs_and_notes():
    source = graph()
    configs = source.heuristics()
    assert len(set(configs)) > 10
    engine = source.engine(configs[0].engine)
    assert engine in source.engines()
    assert ll.NumericalNote.TENSOR_CORE in engine.numerical_notes
    assert configs[0].knobs
    assert all(value in engine.knobs[knob] for knob, value in configs[0].knobs)
    assert any(ll.BehaviorNote.RUNTIME_COMPILATION in e.behavior_notes for e in source.engines())
    with pytest.raises(ll.CudnnError):
        ll.Plan(source, configs[0].with_knob(configs[0].knobs[0][0], 10**6))


def test_knobs_of_later_releases_have_names():
    config = ll.EngineConfig(7, ((ll.KnobType(900), 2), (ll.KnobType.TILEK, 1)))
    assert str(config) == "engine7:TILEK=1,UNKNOWN_900=2"
    assert ll.EngineConfig.parse(str(config)) == config


@pytest.mark.parametrize(
    ("activation", "mode"),
    [
        ("relu", "RELU"),
        ("silu", "SWISH"),
        ("gelu", "GELU"),
        ("tanh", "TANH"),
        ("sigmoid", "SIGMOID"),
    ],
)
def test_an_activation_is_stated_in_cudnns_own_word(activation, mode, monkeypatch):
    stated, set_ = [], Descriptor.set

    def noted(descriptor, name, kind, *values):
        if name == Attr.POINTWISE_MODE:
            stated.extend(each.name for each in values)
        return set_(descriptor, name, kind, *values)

    monkeypatch.setattr(Descriptor, "set", noted)
    x, w = (ll.TensorSpec(shape, "float16") for shape in ((1, 8, 4, 4), (8, 8, 1, 1)))
    ll.Graph(ll.DeviceProfile.bundled(), "forward", x, w, x, activation=activation)
    assert stated == [f"{mode}_FWD"]


@pytest.mark.parametrize(
    ("dtype", "inverse", "kind", "direction"),
    [
        ("float32", False, "R2C", "FORWARD"),
        ("float64", True, "Z2D", "INVERSE"),
        ("complex64", False, "C2C", "FORWARD"),
        ("complex128", True, "Z2Z", "INVERSE"),
    ],
)
def test_a_transform_goes_the_way_that_it_is_asked_to(dtype, inverse, kind, direction, monkeypatch):
    calls = {}
    monkeypatch.setattr(cufft, "_call", lambda name, *given: calls.update({name: given}))
    monkeypatch.setattr(cufft, "_destroy", bool)
    cufft.Transform((8,), 1, dtype, inverse).launch(0, 256, 512, 768)
    assert calls["cufftMakePlanMany"][-3] == cufft.CONSTANTS[f"CUFFT_{kind}"]
    assert calls["cufftXtExec"][-1] == cufft.CONSTANTS[f"CUFFT_{direction}"]
