"""The short path, replays and lifetimes, on the CPU machine."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from host import machine
from on_gpu import Case, first_precompiled, layer_for, pinned, plain
from reference import assert_close, convolve, having, random_array

from cudnn_select import Cache, ConvTranspose1d
from cudnn_select.calls import dispatch
from cudnn_select.candidates import registry
from cudnn_select.candidates.kind import Solver
from cudnn_select.problem import PASSES
from cudnn_select.program import kernels
from cudnn_select.program.kernels import KernelCall, Source
from cudnn_select.program.steps import Kernel, Program
from cudnn_select.runtime import replay
from cudnn_select.runtime.context import current_context, this_thread
from cudnn_select.runtime.cuda import cupy

SMALL = plain(n=1, c=3, k=8, size=(6, 6), dtype="float16", bias=True)


@pytest.fixture
def folded(cpu):
    case = Case(SMALL)
    conv = pinned(SMALL, first_precompiled(SMALL, "fold2x2"))
    case.check(conv)
    return case, conv


@pytest.mark.anywhere
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("epilogue", [{}, {"scaled": True, "accumulates": True}])
def test_a_second_call_takes_the_short_path(monkeypatch, pass_, epilogue):
    case = Case(having(SMALL, pass_=pass_, **epilogue))
    conv = layer_for(case.p, algo="heuristic")
    case.check(conv)
    monkeypatch.setattr(dispatch, "_long", None)
    case.check(conv)


@pytest.mark.anywhere
def test_a_transposed_layers_filter_gradient_takes_its_inputs_in_order():
    p, conv = (
        plain("backward_filter", n=1, c=2, k=3, size=(9,), stride=2),
        ConvTranspose1d(stride=2, padding=1, algo="heuristic"),
    )
    x, dy = (random_array(p.shape(role), p.dtype) for role in "yx")
    run = conv.prepare(p.pass_, x.shape, p.shape("w"), p.dtype)
    arrays = cupy().asarray(x), cupy().asarray(dy)
    with ThreadPoolExecutor(1) as pool:
        results = (
            conv.backward_filter(*arrays, p.shape("w")),
            run(*arrays),
            pool.submit(run, *arrays).result(),
        )
    for result in results:
        assert_close(result, convolve(p, dy, x), p.dtype)


@pytest.mark.anywhere
def test_recurring_addresses_are_replayed_and_read_afresh(alone, monkeypatch):
    case = Case(SMALL)
    conv = pinned(SMALL, first_precompiled(SMALL, "fold2x2"))
    for _ in range(12):
        case.run(conv, case.old)
    (route,) = (r for r in this_thread.state.shortcuts.held() if r.plan.choice is conv.choice())
    assert len(route.plan.executable()._graphs) == 1
    monkeypatch.setattr(route.plan.executable(), "_launchers", None)
    case.b *= 2
    case.bias *= 2
    assert_close(case.run(conv, case.old), 2 * case.expected, "float16")


def test_a_users_capture_gets_the_plain_launches(cpu, alone, folded):
    case, conv = folded
    with cpu.cupy.Stream() as stream:
        for _ in range(12):
            case.run(conv, case.old)
        assert cpu.launched[-1] == "graph"
        stream.begin_capture()
        case.run(conv, case.old)
        assert len(stream.end_capture().work) == 5


@pytest.mark.parametrize("why", ["another thread", "switched off", "new addresses"])
def test_when_nothing_is_replayed(cpu, alone, folded, monkeypatch, why):
    (case, conv), done = folded, threading.Event()
    outs = [case.old.copy() if why == "new addresses" else case.old for _ in range(30)]
    if why == "switched off":
        monkeypatch.setenv(replay.VARIABLE, "off")
    if why == "another thread":
        threading.Thread(target=done.wait, args=(60,)).start()
    for out in outs:
        assert_close(case.run(conv, out), case.expected, "float16")
    done.set()
    assert "graph" not in cpu.launched


def test_graphs_are_bounded(cpu, alone, folded, monkeypatch):
    monkeypatch.setattr(replay, "MOST_GRAPHS", 3)
    case, conv = folded
    for out in [case.old.copy() for _ in range(6)]:
        for _ in range(40):
            case.run(conv, out)
        assert_close(out, case.expected, "float16")
    assert len(cpu.cupy.state.graphs) == 3


def test_new_threads_take_over_the_state_of_finished_ones(cpu, folded):
    (case, conv), contexts = folded, []

    def work():
        case.check(conv)
        contexts.append(current_context())

    for _ in range(5):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert len(set(contexts)) == 1
    assert contexts[0] is not current_context()


def test_a_thread_that_leaves_a_cycle_behind_does_not_close_its_handle(cpu, monkeypatch):
    closed = []
    monkeypatch.setattr(machine.Profile, "__del__", lambda _: closed.append(1), raising=False)

    def work():
        current_context()
        cycle = [this_thread.lease]
        cycle.append(cycle)

    gc.collect()
    closed.clear()
    (thread := threading.Thread(target=work)).start()
    thread.join()
    gc.collect()
    assert not closed


def test_a_destroyed_graphs_workspace_is_freed_with_no_further_call(cpu, folded):
    case, conv = folded
    with cpu.cupy.Stream() as stream:
        stream.begin_capture()
        case.run(conv, case.old)
        graph = stream.end_capture()
    held = cpu.cupy.state.used
    time.sleep(0.2)
    assert cpu.cupy.state.used == held
    del graph
    for _ in range(500):
        time.sleep(0.01 * (cpu.cupy.state.used == held))
    assert cpu.cupy.state.used == held - conv.choice().workspace


@dataclass(frozen=True)
class Uncompilable(Solver):
    kind = template = "uncompilable"

    @classmethod
    def propose(cls, p, rewrites, builder):
        return [cls()]

    def lower(self, p, builder):
        source = Source.beside(kernels.__file__, "bias.cu", p.dtype)  # it lacks a macro
        return Program((Kernel(KernelCall(source, "add_bias", (1,), ())),))


@pytest.mark.anywhere
def test_a_new_kind_is_one_line_and_failing_to_compile_costs_only_its_candidate(monkeypatch):
    monkeypatch.setattr(registry, "SOLVERS", [*registry.SOLVERS, Uncompilable])
    choice = Case(SMALL).check(layer_for(SMALL, cache=Cache(None), time_budget=0.1))
    reasons = {trial.dropped for trial in choice.ranking if trial.name.endswith("uncompilable")}
    assert reasons
    assert all("does not compile" in reason for reason in reasons)
    assert choice.time
