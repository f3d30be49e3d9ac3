"""A new solver and a new op are one file each. Timing, checking, storing and guessing follow."""

import numpy as np
import pytest
from on_gpu import first_precompiled, plain
from reference import assert_close, convolve, random_array, random_operands
from toy_op import Tilt
from toy_solver import Toy

from cudnn_select import Cache
from cudnn_select.candidates import registry
from cudnn_select.errors import CudnnSelectError
from cudnn_select.fusion import Border, Fusion
from cudnn_select.policy import Policy
from cudnn_select.runtime.cuda import cupy
from cudnn_select.tuning.modes import Tuner

pytestmark = pytest.mark.anywhere
BARE = plain(c=6, k=5, size=(20,), pad=0)
TILTED = BARE.replace(fusion=Fusion((Tilt(3.0),)))


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(registry, "SOLVERS", [*registry.SOLVERS, Toy])


def run(p, algo, cache):
    """The plan, once its result has been found right."""
    plan = Tuner(algo, Policy(time_budget=0.2), cache).choose("forward", p)
    x, w, _, out = random_operands(p)
    gain = random_array(p.c if p.fusion.load else p.k, p.dtype, 7)
    arrays = [cupy().asarray(each) for each in (x, w, out, gain)]
    room, at = cupy().cuda.alloc(plan.workspace), [each.data.ptr for each in arrays]
    plan.launch(0, (*at[:3], 0, room.ptr, at[3]))
    if p.fusion.load:
        expected = convolve(p, x * gain[:, np.newaxis] + 3, w)
    else:
        expected = convolve(p, x, w) * gain[:, np.newaxis] + 3
    assert_close(arrays[2], expected, p.dtype)
    return plan


def kernels(plan):
    return [step.call.name for step in plan.executable().program.steps if hasattr(step, "call")]


def test_instant_picks_a_new_solver_by_its_estimate_and_checks_it(toy):
    plan = run(TILTED, "instant", Cache(None))
    assert (plan.choice.name, plan.choice.source, kernels(plan)) == ("toy1", "estimated", ["toy"])
    right, wrong = plan.choice.ranking
    assert (right.checked, wrong.name, "from float64" in wrong.dropped) == (True, "toy2", True)


def test_both_are_timed_and_stored(toy, tmp_path):
    first = run(TILTED, "timed", Cache(tmp_path)).choice
    assert first.source == "timed"
    assert next(trial for trial in first.ranking if trial.name == "toy1").time
    (entry,) = Cache(tmp_path).entries()
    assert (entry.key.problem, "toy" in entry.ranking.known) == (TILTED.typical, True)
    again = run(TILTED.replace(fusion=Fusion((Tilt(3),))), "instant", Cache(tmp_path)).choice
    assert (again.name, again.source) == (first.name, "stored")


@pytest.mark.parametrize("rewrites", ["", "fold2", "split1"])
@pytest.mark.parametrize(
    "fusion", [TILTED.fusion, Fusion(load=(Tilt(3.0),))], ids=["store", "load"]
)
def test_a_new_op_gets_a_kernel_of_its_own_beside_any_other_solver(rewrites, fusion):
    plan = run(BARE.replace(fusion=fusion), first_precompiled(BARE, rewrites), Cache(None))
    assert plan.choice.ranking[0].checked
    assert kernels(plan)[0 if fusion.load else -1] == "pointwise"


@pytest.mark.parametrize("last", [False, True])
def test_a_border_gets_a_kernel_of_its_own_too(last):
    p = plain(channels_last=last, fusion=Fusion(load=(Border("mirror"),)))
    plan = Tuner("heuristic", Policy(), Cache(None)).choose("forward", p)
    assert any(trial.checked for trial in plan.choice.ranking)
    assert kernels(plan) == ["pointwise"]


def test_the_check_holds_an_ops_code_against_its_reference(monkeypatch):
    monkeypatch.setattr(Tilt, "cuda", "value = value * widen(o.gain[0]) + Real(o.offset);")
    with pytest.raises(CudnnSelectError, match="from float64"):
        run(TILTED, first_precompiled(BARE, ""), Cache(None))
