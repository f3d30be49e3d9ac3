"""PyTorch's side of the tests. Without a GPU, its CPU tensors stand in, on `tests/host`."""

import contextlib
import copy
import itertools
import weakref
from types import SimpleNamespace

import pytest
from reference import TOLERANCE

from cudnn_select.calls.binding import Binding
from cudnn_select.problem import PASSES
from cudnn_select.runtime.cuda import missing_gpu
from cudnn_select.tuning import adaptive
from cudnn_select.tuning.cache import shared_cache
from cudnn_select.tuning.plan import Plan
from cudnn_select.tuning.search.timer import Timing

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cudnn_select.interop.torch")
F, nn = torch.nn.functional, torch.nn

DEVICE = "cpu" if missing_gpu() else "cuda"
#: A search on the CPU would compile every kernel of ours with g++.
QUICK = {"algo": "heuristic"} if DEVICE == "cpu" else {"time_budget": 0.02}


def _stand_in(patch):
    from host import cupy

    from cudnn_select.interop.torch import private, runner

    blocks = {}

    def reserve(size, stream):
        block = cupy.Memory(size)
        blocks[block.ptr] = block
        return block.ptr

    names = {"DEVICE": "cpu", "reserve": reserve, "free": blocks.pop, "is_capturing": bool}
    names |= {"current_device": lambda: -1, "current_stream": lambda _: 0, "synchronize": bool}
    names["empty"] = lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
    for name, value in names.items():
        patch.setattr(private, name, value)
    patch.setattr(runner, "as_host", lambda _: contextlib.nullcontext())


def forget():
    """As a new process would, but for what is stored."""
    from cudnn_select.interop.torch import precision, runner, verdicts
    from cudnn_select.interop.torch.compiler import launches, records
    from cudnn_select.interop.torch.eager import functional, routes

    for each in (functional._routes, routes.FUNCTIONS_SEEN, runner._runners, launches._known):
        each.clear()
    for each in (precision._settled, verdicts._disturbed, routes._paces):
        each.clear()
    records._records.clear()
    torch.compiler.reset()


def launches(patch):
    """A list that gets the problem of each pass that our code queues."""
    from cudnn_select.interop.torch.eager.fused import Fused

    ran, choose, launch, queue = [], Binding.choose, Plan.launch, Fused._queue

    problems = weakref.WeakKeyDictionary()

    def chosen(binding, *given):
        plan = choose(binding, *given)
        problems[plan] = binding.problem
        return plan

    def launched(plan, stream, at):
        launch(plan, stream, at)
        ran.extend([problems[plan]] if plan in problems else [])

    def queued(fused, needed, at):
        queue(fused, needed, at)
        passes = itertools.compress(PASSES[1:], needed) if needed else ["forward"]
        ran.extend(problems[fused.passes[each]] for each in passes)

    patch.setattr(Binding, "choose", chosen)
    patch.setattr(Plan, "launch", launched)
    patch.setattr(Fused, "_queue", queued)
    return ran


def rig(request, monkeypatch):
    """Ours wins unless a test sets `wins`. It lists the `races` and what we `ran`.

    Unless it calls `as_shipped`, each layer and each size is judged at its first call.
    """
    from cudnn_select.interop.torch import comparison, payback
    from cudnn_select.interop.torch.eager import hooks, routes

    if DEVICE == "cpu":
        request.getfixturevalue("cpu")
        _stand_in(monkeypatch)
    rig = SimpleNamespace(races=[], ran=launches(monkeypatch), wins=lambda problem: True)
    rig.disturbed, shipped = False, (routes._is_better_later, payback.SET_UP, hooks.Budget)

    def as_shipped():
        routes._is_better_later, payback.SET_UP, hooks.Budget = shipped

    def without_an_end(seconds, *rest):
        shipped[2](seconds, *rest)
        return shipped[2](None)

    rig.as_shipped = as_shipped
    monkeypatch.setattr(routes, "_is_better_later", lambda *_: False)
    monkeypatch.setattr(payback, "SET_UP", 0)
    monkeypatch.setattr(adaptive, "kernels_are_ready", lambda _: True)
    monkeypatch.setattr(hooks, "Budget", without_an_end)

    def race(calls):
        before = len(rig.ran)
        for call in calls.values():
            call()
        (problem,), rig.ran[before:] = rig.ran[before:], []
        rig.races.append(problem)
        mine = Timing(1e-4 if rig.wins(problem) else 3e-3, 1e-5)
        times = {name: mine if name == "ours" else Timing(1e-3, 1e-5) for name in calls}
        return times, rig.disturbed

    monkeypatch.setattr(comparison, "race", race)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    shared_cache().log.clear()
    forget()
    yield rig
    forget()


def random(*shape, dtype=torch.float64, grad=True):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(DEVICE, dtype).requires_grad_(grad)


def assert_near(actual, expected, precision):
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-3)
    assert error < TOLERANCE[precision]


def step(model, *inputs, autocast=None):
    """The result, and the gradients of all that needs them."""
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        y = model(*inputs)
    leaves = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
    return y, *(torch.autograd.grad(y, leaves, y.detach().sin()) if y.requires_grad else ())


def assert_all_near(actual, expected, precision="float32"):
    for one, other in zip(actual, expected, strict=True):
        assert one.dtype == other.dtype
        assert_near(one, other, precision)


def accelerated(plain, **options):
    """A copy, and the model itself."""
    return ours.accelerate(copy.deepcopy(plain.to(DEVICE)), **QUICK | options), plain


def who_runs(model=None):
    return [(layer, row.runs) for row in ours.decisions(model) for layer in row.layers]
