"""The dense kernels against float64. See --problems."""

from dataclasses import replace

import pytest
from awkward import KINDS, Awkward
from neighbours import FUSIONS, WHOLE, check_with_ops
from on_gpu import Case, layer_for, pinned, plain
from reference import assert_close
from wild_dense import wild_case

from cudnn_select import Cache, CudnnSelectError
from cudnn_select.candidates.direct.dense.solver import has_wgmma
from cudnn_select.fusion import Fusion, Pitch
from cudnn_select.problem import PASSES
from cudnn_select.runtime import replay
from cudnn_select.runtime.context import current_context

pytestmark = pytest.mark.gpu

SHARES = 16


@pytest.fixture(autouse=True)
def hopper():
    if not has_wgmma(current_context().hardware):
        pytest.skip("needs compute capability 9.0")


@pytest.mark.filterwarnings("error")  # a pin that fails the check may only warn
@pytest.mark.parametrize("share", range(SHARES))
def test_any_tile_is_right_on_any_problem(share, request, monkeypatch):
    context, wrong = current_context(), []
    for seed in range(share, request.config.getoption("--problems"), SHARES):
        p, solver, builder = wild_case(seed)
        fewer = replace(context.hardware, processors=builder.hardware.processors)
        monkeypatch.setattr(context, "hardware", fewer)
        conv = pinned(p, solver.name, cache=Cache(None), allow_tf32=True)
        precision = "tf32" if p.dtype == "float32" else p.dtype
        try:
            assert Case(p).check(conv, precision).name == solver.name
            Awkward(p, KINDS[seed % len(KINDS)], seed).check(conv, precision)
        except (AssertionError, CudnnSelectError, Warning) as error:
            wrong.append(f"seed {seed}, {solver.name}, {p}: {str(error)[:400]}")
    assert not wrong, "\n".join(wrong)


def kernels_of(plan):
    return {step.call.name for step in plan.executable().program.steps}


@pytest.mark.parametrize(
    ("solver", "shape"),
    [
        ("dense16x16n64d32", {"c": 40, "k": 72, "size": (37, 50)}),
        ("dense8x16n96d64", {"c": 64, "k": 96, "size": (3, 16, 16), "dtype": "bfloat16"}),
        ("dense128x1n32d32", {"n": 3, "c": 32, "k": 24, "size": (13, 13), "kernel": 1, "pad": 0}),
        ("dense16x8n48d16", {"pass_": "backward_data", "c": 48, "size": (37, 34), "stride": 2}),
    ],
    ids=["edges", "volume", "1x1", "phases"],
)
@pytest.mark.parametrize("name", FUSIONS)
def test_it_absorbs_its_neighbours_work(name, solver, shape):
    p = plain(**{"dtype": "float16", "channels_last": True} | shape)
    load = (Pitch(WHOLE),) if name == "slice" and p.pass_ == "forward" else ()
    plan = check_with_ops(p.replace(fusion=Fusion(FUSIONS[name].store, load)), solver)
    assert (plan.choice.name, plan.choice.ranking[0].checked) == (solver, True)
    assert kernels_of(plan) - {"statistics"} == {"dense"}


@pytest.mark.parametrize(
    ("name", "last"), [("gain", False), ("gate", False), ("slice", True), ("statistics", True)]
)
def test_so_it_does_in_tf32(name, last):
    p = plain(size=(20, 24), channels_last=last, fusion=FUSIONS[name])
    assert kernels_of(check_with_ops(p, "dense16x8n16d8")).isdisjoint({"finish", "pointwise"})


def test_a_repair_step_gets_the_ops_that_it_cannot_do_taken_out():
    p = plain(dtype="float16", channels_last=True)
    fusion = Fusion(FUSIONS["slice"].store, (Pitch(WHOLE),))
    plan = check_with_ops(p.replace(fusion=fusion), "repair/dense16x8n16d16")
    assert kernels_of(plan) == {"pointwise", "dense", "repair", "finish"}


LARGE = {"n": 4, "c": 32, "k": 32, "size": (96, 96), "dtype": "float16", "channels_last": True}


@pytest.mark.parametrize("pass_", PASSES)
def test_instant_picks_it_and_a_deterministic_pin_repeats_its_bits(pass_):
    case = Case(p := plain(pass_, **LARGE | {"n": 16}))
    choice = case.check(layer_for(p, algo="instant", cache=Cache(None)))
    assert (choice.name[:5], choice.source) == ("dense", "estimated")
    conv = pinned(p, choice.name, deterministic=True)
    assert len({case.run(conv).get().tobytes() for _ in range(4)}) == 1


@pytest.mark.usefixtures("alone")
def test_its_tensor_maps_follow_addresses_through_replay_and_capture(cp):
    p = plain(**LARGE | {"size": (20, 20)}, bias=True, residual=True)
    cases, conv = [Case(p), Awkward(p, "mask")], pinned(p, "dense16x16n32d32")
    recorded = len(replay._recorded)
    for _ in range(12):
        for case in cases:
            case.old.fill(0)
            assert_close(case.run(conv, case.old), case.expected, p.dtype)
    assert len(replay._recorded) >= min(recorded + 2, replay.MOST_GRAPHS)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for case in cases:
            case.run(conv, case.old)
        graph = stream.end_capture()
        cases[0].run(conv)  # which points the maps elsewhere
        for case in cases:
            case.old.fill(0)
        graph.launch()
        stream.synchronize()
    for case in cases:
        assert_close(case.old, case.expected, p.dtype)
