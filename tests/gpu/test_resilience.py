"""Stored choices, scarce memory, threads, streams, graphs, forks and interruptions."""

import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from on_gpu import Case, first_precompiled, in_new_process, layer_for, plain
from reference import assert_close

from cudnn_select import Cache, CudnnSelectWarning, errors
from cudnn_select.problem import PASSES
from cudnn_select.runtime import capture
from cudnn_select.runtime.context import current_context, this_thread
from cudnn_select.table import Table
from cudnn_select.tuning import adaptive
from cudnn_select.tuning.search.bench import GpuBench

pytestmark = pytest.mark.gpu

HUNGRY = plain(n=16, c=32, k=32, size=(48, 48), dtype="float16")  # cuDNN transposes it


@pytest.fixture
def searches(monkeypatch):
    """The problems that were timed."""
    seen, screen = [], GpuBench.screen

    def counted(bench, *arguments):
        if bench not in seen:
            seen.append(bench)
        return screen(bench, *arguments)

    monkeypatch.setattr(GpuBench, "screen", counted)
    return seen


@contextlib.contextmanager
def only_free(cp, size):
    """A pool of our own with room for `size` bytes, which leaves the rest of the GPU to others."""
    pool = cp.cuda.MemoryPool()
    pool.set_limit(size)
    errors._warned.discard("memory")
    with cp.cuda.using_allocator(pool.malloc):
        yield


def test_another_process_and_a_lower_limit_need_no_timing(tmp_path, searches):
    name = in_new_process(f"""
        from cudnn_select.fusion import Fusion
        from cudnn_select.problem import Problem
        case = Case({HUNGRY!r})
        print(case.check(layer_for(case.p, cache=Cache({str(tmp_path)!r}), time_budget=0.3)).name)
    """)
    case, options = Case(HUNGRY), {"cache": Cache(tmp_path), "time_budget": 0.3}
    choice = case.check(layer_for(HUNGRY, **options))
    assert (choice.name, choice.source) == (name, "stored")
    for limit in (choice.workspace // 2, 0):
        assert case.check(layer_for(HUNGRY, workspace_limit=limit, **options)).workspace <= limit
    assert not searches


def test_imported_choices_are_checked_before_they_run(tmp_path, searches):
    case, here, there = Case(plain()), Cache(None), Cache(tmp_path / "cache")
    case.check(layer_for(case.p, cache=here, time_budget=0.05))
    (tmp_path / "export.json").write_text(here.export_text())
    there.merge(tmp_path / "export.json")
    assert not there.entries()[0].ranking.trials[0].checked
    choice = case.check(layer_for(case.p, cache=there, time_budget=0.05))
    assert choice.source == "stored"
    assert next(trial for trial in choice.ranking if trial.name == choice.name).checked
    assert list((there.path / "checks").iterdir())
    assert len(searches) == 1


@pytest.mark.parametrize("pass_", PASSES)
def test_a_small_limit_splits_the_batch(pass_):
    case = Case(HUNGRY.replace(pass_=pass_))
    choice = case.check(layer_for(case.p, workspace_limit="2MiB", cache=Cache(None), time_budget=3))
    assert choice.workspace <= 2**21
    assert any(trial.name.startswith("split") and trial.time for trial in choice.ranking)


@pytest.mark.parametrize("tuned", [False, True])
def test_scarce_memory_slows_a_call_and_stores_nothing(cp, tuned):
    case, cache = Case(HUNGRY), Cache(None)
    conv = layer_for(HUNGRY, cache=cache, time_budget=0.3, algo="timed" if tuned else "heuristic")
    assert case.check(conv).workspace > 2**21
    before = cache.entries()
    fresh = layer_for(HUNGRY, cache=cache, time_budget=0.3)
    with only_free(cp, 2**20), pytest.warns(CudnnSelectWarning, match="short of memory") as warned:
        results = [case.run(layer, case.old).get() for layer in (conv, fresh, conv)]
    assert len(warned) == 1
    for result in results:
        assert_close(result, case.expected, HUNGRY.dtype)
    assert conv.choice().workspace <= 2**20
    assert cache.entries() == before


def test_a_deterministic_layer_raises_rather_than_switch(cp):
    case, conv = Case(HUNGRY), layer_for(HUNGRY, deterministic=True)
    with only_free(cp, 2**20), pytest.raises(MemoryError, match="no room"):
        case.run(conv, case.old)
    case.check(conv)


def test_deterministic_bits_repeat_across_calls_and_processes():
    code = """
        import hashlib
        digests = set()
        for dtype in ("float16", "float32"):
            for pass_ in ("forward", "backward_data", "backward_filter"):
                case = Case(plain(pass_, n=32, c=5, size=(33, 33), stride=2, dtype=dtype))
                conv = layer_for(case.p, deterministic=True)
                digests |= {hashlib.sha1(case.run(conv).get()).hexdigest() for _ in range(5)}
        print(*sorted(digests))
    """
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(in_new_process, [code] * 2)
    assert first == second
    assert len(first.split()) == 6


def test_threads_on_their_own_streams_share_a_layer_that_is_tuned_once(cp, searches):
    case = Case(plain(c=3, size=(32, 32), dtype="float16"))
    conv = layer_for(case.p, cache=Cache(None), time_budget=0.2)
    inputs = [case.a * 2**thread for thread in range(8)]
    cp.cuda.Device().synchronize()

    def work(thread):
        with cp.cuda.Stream(non_blocking=True):
            results = [conv(inputs[thread], case.b) for _ in range(1000)]
            for result in results:
                assert_close(result, case.expected * 2**thread, "float16")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(searches) == 1


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("timed", {}),
        ("classic:get", {}),
        ("gemm", {"kernel": 1, "pad": 0}),
        ("depthwise1x8v1", {"groups": 8}),
        ("sliding4x4v2c8", {"k": 8, "groups": 8, "channels_last": True}),
        ("subsample/gemm", {"kernel": 1, "pad": 0, "stride": 2}),
        *[
            (name + "/", {})
            for name in ("flip", "fold2x2", "block1x2", "transpose", "pad", "split1")
        ],
        ("rowfold1x2/", {"channels_last": True}),
    ],
)
def test_a_captured_call_outlives_its_layer(cp, searches, pass_, kind, shape):
    case = Case(plain(pass_, dtype="float16", bias=True, **shape))
    name = first_precompiled(case.p, kind[:-1]) if kind.endswith("/") else kind
    conv = layer_for(case.p, algo={pass_: name}, cache=Cache(None))
    case.b = cp.repeat(case.b, 2, -1)[..., ::2]  # its dense copy must be kept too
    with cp.cuda.Stream() as stream:
        stream.begin_capture(cp.cuda.runtime.streamCaptureModeGlobal)
        case.run(conv, case.old)
        graph = stream.end_capture()
        choice = conv.choice(pass_)
        del conv
        this_thread.state.shortcuts.clear()
        gc.collect()
        capture.release_finished()
        # Memory that the graph had let go of would be handed out again here.
        others = [cp.zeros(2**power, "uint8") for power in range(9, 25) for _ in range(3)]
        graph.launch()
        assert_close(case.old, case.expected, "float16")
        assert not any(other.get().any() for other in others)
    assert not searches
    assert any(trial.checked for trial in choice.ranking)


@pytest.mark.parametrize("algo", ["timed", "gemm"])
def test_a_threads_very_first_call_can_be_captured(cp, algo):
    case = Case(plain(kernel=1, pad=0))

    def capture_and_launch():
        with cp.cuda.Stream() as stream:
            stream.begin_capture(cp.cuda.runtime.streamCaptureModeThreadLocal)
            result = case.run(layer_for(case.p, algo=algo, cache=Cache(None)))
            stream.end_capture().launch()
            return result.get()

    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(capture_and_launch).result(), case.expected, "float32")


def test_a_graphs_workspace_is_released_with_it(cp):
    case = Case(HUNGRY)
    conv = layer_for(HUNGRY, algo="heuristic")
    with cp.cuda.Stream() as stream:
        case.check(conv)
        before = set(capture._captures)
        stream.begin_capture()
        case.run(conv, case.old)
        graph = stream.end_capture()
        (held,) = set(capture._captures) - before
        del graph
        for _ in range(100):
            cp.cuda.Device().synchronize()
            time.sleep(0.01)  # the driver reports it from a thread of its own
            if held not in capture._captures:
                break
    assert held not in capture._captures


def test_a_thread_that_ends_during_a_capture_does_not_spoil_it(cp):
    case, used, go = Case(plain(kernel=1, pad=0)), threading.Event(), threading.Event()
    convs = [layer_for(case.p, algo=algo) for algo in ("heuristic", "gemm")]

    def work():
        for conv in convs:
            case.check(conv)
        used.set()
        go.wait(60)

    (thread := threading.Thread(target=work)).start()
    assert used.wait(60)
    with cp.cuda.Stream() as stream:
        stream.begin_capture(cp.cuda.runtime.streamCaptureModeGlobal)
        case.run(convs[0], case.old)
        go.set()
        thread.join()
        stream.end_capture().launch()
        assert_close(case.old, case.expected, "float32")


@pytest.mark.parametrize("kind", ["heuristic", "classic:get", "gemm", "transpose/", "split1/"])
def test_each_kind_of_step_is_replayed(kind):
    said = in_new_process(f"""
        from cudnn_select.runtime import replay
        for pass_ in ("forward", "backward_data", "backward_filter"):
            case = Case(plain(pass_, kernel=1, pad=0, dtype="float16", bias=True))
            kind = {kind!r}
            conv = pinned(case.p, first_precompiled(case.p, kind[:-1]) if "/" in kind else kind)
            for turn in range(12):
                case.a *= -1
                case.b *= -1
                case.old[...] = np.nan
                assert_close(case.run(conv, case.old), case.expected, "float16")
        print(len(replay._recorded))
    """)
    assert int(said) >= 3


def test_a_fork_gets_a_clear_error_and_exit_is_clean():
    said = in_new_process("""
        import os, threading, warnings
        warnings.simplefilter("ignore")
        case = Case(plain())
        conv = layer_for(case.p, algo="heuristic")
        case.check(conv)
        if not os.fork():
            try:
                case.run(conv)
            except Exception as error:
                print(isinstance(error, CudnnSelectError), error, flush=True)
            os._exit(0)
        os.wait()
        ready = threading.Event()
        def linger():
            case.check(conv), ready.set(), threading.Event().wait()
        threading.Thread(target=linger, daemon=True).start()
        ready.wait()
    """)
    assert said.startswith("True CUDA cannot be used in a process that was forked")
    assert "spawn" in said


def test_an_interrupted_search_stores_nothing_and_spoils_nothing(monkeypatch):
    case, cache, screen, timings = Case(plain()), Cache(None), GpuBench.screen, []

    def interrupted(bench, *arguments):
        timings.append(screen(bench, *arguments))
        if len(timings) == 3:
            raise KeyboardInterrupt
        return timings[-1]

    monkeypatch.setattr(GpuBench, "screen", interrupted)
    conv = layer_for(case.p, cache=cache)
    with pytest.raises(KeyboardInterrupt):
        case.run(conv)
    assert not cache.entries()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(case.check, conv).result(60).time


def test_adaptive_tunes_only_what_recurs(monkeypatch, searches):
    hours = iter(range(0, 10**9, 3600))
    monkeypatch.setattr(adaptive, "PACER", adaptive.Pacer(lambda: next(hours)))
    monkeypatch.setattr(adaptive, "kernels_are_ready", lambda _: True)
    case = Case(plain())
    conv = layer_for(case.p, algo="adaptive", cache=Cache(None), time_budget=0.05)
    for _ in range(200):
        case.run(conv)
    assert conv.choice().source == "estimated"
    for _ in range(5000):
        case.run(conv)
    assert case.check(conv).time
    assert len(searches) == 1


def test_prepared_calls_are_bounded(cp, monkeypatch):
    current_context()
    monkeypatch.setattr(this_thread.state, "shortcuts", Table(8))
    conv, w = layer_for(plain(), algo="heuristic"), cp.ones((1, 1, 3, 3), "float32")
    for width in [*range(3, 30), 3]:
        assert conv(cp.ones((1, 1, 3, width), "float32"), w).get().max() == 9
    assert len(this_thread.state.shortcuts.held()) <= 8


def test_a_running_program_is_recorded(tmp_path, monkeypatch):
    from cudnn_select.workloads import load

    monkeypatch.setenv("CUDNN_SELECT_RECORD", str(path := tmp_path / "seen.csv"))
    cases = [Case(plain(pass_, channels_last=True, mirrored=True)) for pass_ in PASSES]
    for _ in range(2):
        conv = layer_for(cases[0].p, algo="heuristic")
        for case in cases:
            case.check(conv)
    (layer,) = load.settled(load.read(str(path)))
    assert layer.count == 2
    assert [layer.problem(pass_) for pass_ in layer.passes] == [case.p for case in cases]
