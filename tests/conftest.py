import os
import sys
import threading

import pytest
from hypothesis import HealthCheck, Phase, settings

from cudnn_select.runtime import capture
from cudnn_select.runtime.cuda import cupy, missing_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
# Shrinking a failure compiles and searches again for every step.
settings.register_profile("no-shrinking", settings.get_profile("seeded"), phases=[Phase.generate])
settings.load_profile("seeded")
pytest.register_assert_rewrite("awkward", "reference", "host", "on_scipy", "on_torch")
os.environ["CUDNN_SELECT_CACHE"] = "off"  # tests leave the user's stored choices alone
os.environ["CUDNN_SELECT_SHARED_GPU"] = "on"  # with the other workers of pytest-xdist
os.environ.setdefault("CUPY_ACCELERATORS", "")  # CUB takes seconds to compile each reduction
for variable in ("CUDNN_SELECT_PROGRESS", "CUDNN_SELECT_REPLAY"):
    os.environ.pop(variable, None)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail GPU tests, not skip them, without a GPU"
    )
    parser.addoption("--problems", type=int, default=64, help="how many each random test runs")
    parser.addoption(
        "--no-pool", action="store_true", help="allocate each array apart, for compute-sanitizer"
    )


def pytest_configure(config):
    if config.getoption("--no-pool"):
        cupy().cuda.set_allocator(None)
    if config.getoption("--require-gpu") and config.getoption("numprocesses", None):
        # The workers fill the CPUs already, so pools of their own only crowd them.
        for variable in ("TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(variable, "1")


def _is_long(item):
    function = getattr(item, "function", None)
    return function is not None and "in_new_process" in function.__code__.co_names


def pytest_collection_modifyitems(config, items):
    """The long tests go first, so that no worker ends on one while the others idle."""
    if config.getoption("--require-gpu"):
        items.sort(key=lambda item: (not _is_long(item), not item.get_closest_marker("inductor")))


@pytest.fixture
def cpu():
    """The shipped path, on a machine without a GPU."""
    from host import machine

    with machine.running() as running:
        yield running


@pytest.fixture
def alone(monkeypatch):
    """The threads of pytest-xdist do not use the GPU."""
    theirs = sys._current_frames().keys() - {threading.get_ident()}
    own = capture.own_threads
    monkeypatch.setattr(capture, "own_threads", lambda: own() | theirs)


@pytest.fixture
def quick_fft(monkeypatch):
    """The cost model favours an FFT on problems that are small enough for the CPU."""
    from cudnn_select.candidates.fft import solver, tiling

    seconds = tiling.Tiling.seconds
    monkeypatch.setattr(tiling.Tiling, "seconds", lambda *given: seconds(*given) / 100)
    monkeypatch.setattr(solver, "_ranked", solver._ranked.__wrapped__)


@pytest.fixture
def rig(request, monkeypatch):
    import on_torch

    yield from on_torch.rig(request, monkeypatch)


@pytest.fixture(autouse=True)
def anywhere(request):
    if request.node.get_closest_marker("anywhere") and missing_gpu():
        request.getfixturevalue("cpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := missing_gpu()):
        if item.config.getoption("--require-gpu"):
            pytest.fail(reason, pytrace=False)
        pytest.skip("needs a GPU: " + reason.splitlines()[0][:60])
