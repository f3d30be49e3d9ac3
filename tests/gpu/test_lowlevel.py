import numpy as np
import pytest
from on_gpu import Case, plain
from reference import assert_close

from cudnn_select import lowlevel as ll
from cudnn_select.problem import OPERANDS, PASSES

pytestmark = pytest.mark.gpu


def tensors(case):
    by_role = dict(zip(OPERANDS[case.p.pass_], (case.a, case.b, case.old), strict=True))
    return [by_role[role] for role in "xwy"]


def convolution(p, stream=None):
    x, w = ll.TensorDescriptor(p.shape("x")), ll.FilterDescriptor(p.shape("w"))
    conv = ll.ConvolutionDescriptor([1] * p.rank, groups=p.groups, math_type=ll.MathType.FMA_MATH)
    return ll.Convolution(
        ll.Handle(stream), x, w, conv, ll.TensorDescriptor(conv.output_shape(x, w))
    )


@pytest.mark.parametrize("size", [(9, 10), (4, 5, 6)])
@pytest.mark.parametrize("pass_", PASSES)
def test_every_classic_algorithm(cp, pass_, size):
    case = Case(plain(pass_, size=size, groups=2, scaled=True, accumulates=True))
    conv = convolution(case.p)
    usable = {row.algorithm for row in conv.get_algorithms(pass_) if row.ok}
    assert usable
    for algorithm in usable:
        case.old = case.upload(case.host[3])
        workspace = cp.empty(conv.workspace_size(pass_, algorithm), "uint8")
        conv.run(pass_, algorithm, *tensors(case), workspace, alpha=case.alpha, beta=case.beta)
        assert_close(case.old, case.expected, "float32")


@pytest.mark.parametrize("pass_", PASSES)
def test_find_and_the_old_preferences(cp, pass_):
    case = Case(plain(pass_))
    conv = convolution(case.p)
    for rows in (conv.find_algorithms(pass_), conv.find_algorithms_ex(pass_, *tensors(case))):
        times = [row.time for row in rows if row.ok]
        assert times == sorted(times)
        assert 0 < times[0] < 1
    fastest = conv.choose_algorithm(pass_)
    assert fastest.algorithm == conv.get_algorithms(pass_)[0].algorithm
    assert conv.choose_algorithm(pass_, ll.Preference.NO_WORKSPACE).workspace == 0
    limited = ll.Preference.SPECIFY_WORKSPACE_LIMIT
    assert conv.choose_algorithm(pass_, limited, fastest.workspace) == fastest


def test_bias_calls_on_a_stream(cp):
    case, stream = Case(plain()), cp.cuda.Stream()
    conv, y = convolution(case.p, stream), cp.ones(case.p.shape("y"), "float32")
    assert conv.handle.stream == stream.ptr
    bias, total = cp.arange(16, dtype="float32"), cp.empty(16, "float32")
    conv.add_bias(bias, y)
    conv.backward_bias(y.data.ptr, total)
    stream.synchronize()
    assert total.get().tolist() == ((np.arange(16) + 1) * 180).tolist()


@pytest.mark.parametrize("pass_", PASSES)
def test_a_plan_runs_after_a_trip_through_json(cp, pass_):
    case, handle = Case(plain(pass_, dtype="float64")), ll.Handle()
    specs = [ll.TensorSpec(case.p.shape(role), "float64") for role in "xwy"]
    graph = ll.Graph(handle, pass_, *specs, padding=(1, 1))
    plan = ll.Plan.from_json(handle, ll.Plan(graph, graph.heuristics()[0]).to_json())
    plan.execute(handle, *tensors(case), cp.empty(plan.workspace_size, "uint8"))
    assert_close(case.old, case.expected, "float64")


def test_a_saved_profile_ranks_as_the_card_does():
    handle, p = ll.Handle(), plain(c=64, k=64, size=(56, 56), channels_last=True)
    specs = [ll.TensorSpec(p.shape(role), "float16", p.strides(role)) for role in "xwy"]
    profile = ll.DeviceProfile(ll.DeviceProfile.of(handle, memory_bus_width=5120).to_json())
    real, saved = (ll.Graph(t, "forward", *specs, padding=(1, 1)) for t in (handle, profile))
    assert saved.heuristics()[0] in real.heuristics()[:3]


def test_a_graph_with_an_epilogue(cp):
    flags = {"bias": True, "residual": True, "activation": "relu"}
    case, handle = Case(p := plain(dtype="float16", channels_last=True, **flags)), ll.Handle()
    x, w, y = (ll.TensorSpec(p.shape(role), p.dtype, p.strides(role)) for role in "xwy")
    bias = ll.TensorSpec((1, p.k, 1, 1), p.dtype, (p.k, 1, p.k, p.k))
    stated = {"bias": bias, "residual": y, "activation": "relu"}
    graph = ll.Graph(handle, "forward", x, w, y, padding=(1, 1), **stated)
    plan = ll.Plan(graph, graph.heuristics()[0])
    workspace, residual = cp.empty(plan.workspace_size, "uint8"), case.more["residual"]
    plan.execute(handle, *tensors(case), workspace, bias=case.bias, residual=residual)
    assert_close(case.old, case.expected, p.dtype)


def test_a_result_serves_as_its_algorithm_and_float64_names_what_it_needs(cp):
    case = Case(plain())
    conv = convolution(case.p)
    result = conv.choose_algorithm("forward", ll.Preference.NO_WORKSPACE)
    conv.run("forward", result, *tensors(case))
    assert_close(case.old, case.expected, "float32")
    with pytest.raises(TypeError, match="must be one of ForwardAlgorithm"):
        conv.workspace_size("forward", "GEMM")
    conv.conv.math_type = ll.MathType.DEFAULT_MATH
    with pytest.raises(ValueError, match="holds for FMA_MATH"):
        conv.workspace_size("forward", result)
    conv.x.set(case.p.shape("x"), "float64")
    with pytest.raises(ValueError, match='compute_type="float64"'):
        conv.choose_algorithm("forward")
