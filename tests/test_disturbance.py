"""Timings that something else has disturbed are not stored."""

import subprocess
import sys

import pytest
from on_gpu import Case, layer_for, plain
from reference import assert_close

from cudnn_select import Cache
from cudnn_select.errors import CudnnSelectWarning
from cudnn_select.tuning.search import disturbance, timer

P = plain(c=4, k=4, size=(6, 6))


def searches(folder):
    """Where the choices of two equal layers come from, and how many files that leaves."""
    cache, case = Cache(folder), Case(P)
    layers = [layer_for(P, cache=cache, time_budget=0.1) for _ in range(2)]
    for each in layers:
        assert_close(case.run(each), case.expected, P.dtype)
    sources = [each.choice().source for each in layers]
    assert len(cache.entries()) == len(Cache(folder).entries())
    return sources, len(cache.entries())


@pytest.fixture
def watchful(monkeypatch):
    monkeypatch.delenv(disturbance.VARIABLE)
    monkeypatch.setattr(disturbance, "_STILL_VALID", 0)
    monkeypatch.setattr(disturbance, "lost_seconds", lambda: 0)


@pytest.mark.parametrize("lost", [[2e-3], [0, 2e-3]], ids=["before", "after"])
def test_another_process(cpu, watchful, tmp_path, monkeypatch, lost):
    monkeypatch.setattr(disturbance, "lost_seconds", lambda: lost.pop(0) if lost else 0)
    with pytest.warns(CudnnSelectWarning, match="another process is using the GPU"):
        assert searches(tmp_path) == (["timed", "stored"], 0)
    assert searches(tmp_path) == (["timed", "stored"], 1)


def test_rounds_that_disagree(cpu, watchful, tmp_path, monkeypatch):
    def slowed_after_the_first(work, *rest):
        burst = cpu.burst(work, *rest)
        name = str(cpu.timed[-1])
        counts[name] = counts.get(name, 0) + 1
        return burst._replace(timing=timer.Timing(1e-3, 0)) if counts[name] > 2 else burst

    counts = {}
    monkeypatch.setattr(timer, "burst", slowed_after_the_first)
    assert searches(tmp_path)[1] == 0


def test_launches_that_block_store_nothing(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with pytest.warns(CudnnSelectWarning, match="CUDA_LAUNCH_BLOCKING"):
        assert searches(tmp_path) == (["timed", "stored"], 0)
    assert not list(tmp_path.iterdir())


BUSY = """
import cupy
x = cupy.ones(2**27)
print(flush=True)
while True:
    x += 1
"""


@pytest.mark.gpu
def test_the_watch_sees_another_process():
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            assert any(disturbance.lost_seconds() > 1e-3 for _ in range(2000))
        finally:
            other.kill()
