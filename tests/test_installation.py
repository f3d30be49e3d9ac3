"""What a user sees when something is missing or broken. Each case needs a process of its own."""

import functools
import os
import re
import shutil
import subprocess
import sys
import textwrap
from importlib import metadata
from pathlib import Path

import pytest
from command import run

from cudnn_select.lowlevel import installation, library_path

ROOT = Path(__file__).parents[1]
USE = """
    try:
        {}
    except cudnn_select.CudnnSelectError as error:
        print(type(error).__name__, error)
"""
PREPARE = USE.format(
    'cudnn_select.Conv2d().prepare("forward", (1, 1, 1, 1), (1, 1, 1, 1), "float32")'
)
LOAD = USE.format("cudnn_select.lowlevel.version()")


def python(*parts, **environment):
    code = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_neither_cupy_nor_torch_nor_cudnn():
    said = python("""
        import sys, cudnn_select, cudnn_select.lowlevel, cudnn_select.cli
        cudnn_select.Conv2d(padding=1)
        print({"cupy", "torch"} & set(sys.modules), "libcudnn" in open("/proc/self/maps").read())
    """)
    assert said == "set() False\n"


def test_without_cupy():
    said = python("import sys, cudnn_select; sys.modules['cupy'] = None", PREPARE)
    assert said.startswith("InstallationError cannot import CuPy")
    assert "pip install '.[cu13]'" in said


def test_without_a_gpu():
    handle = USE.format("cudnn_select.lowlevel.Handle()")
    said = python("import cudnn_select", PREPARE, handle, CUDA_VISIBLE_DEVICES="")
    assert [line.split()[0] for line in said.splitlines()] == ["NoDeviceError"] * 2


def test_without_cudnn(tmp_path):
    """A copy of this environment's packages, less NVIDIA's."""
    if "site-packages" not in str(library_path()):
        pytest.skip("cuDNN is installed system-wide")
    packages = library_path().parents[3]
    for path in packages.iterdir():
        if path.name != "nvidia":
            (tmp_path / path.name).symlink_to(path)
    hide = f"""
        import site, sys
        sys.path = [{str(tmp_path)!r} if p == {str(packages)!r} else p for p in sys.path]
        site.getsitepackages = lambda *_: [{str(tmp_path)!r}]
        import cudnn_select
    """
    said = python(hide, LOAD)
    assert said.startswith("InstallationError cannot load libcudnn")
    assert "pip install" in said


@pytest.mark.parametrize("damage", ["missing", "cut short", "garbage"])
@pytest.mark.parametrize("part", ["graph", "heuristic", "engines_precompiled"])
def test_a_broken_cudnn_raises_and_does_not_abort(tmp_path, part, damage):
    folder, broken = library_path().parent, f"libcudnn_{part}.so.9"
    shutil.copy(library_path(), tmp_path / "libcudnn.so.9")
    for path in folder.glob("libcudnn_*.so.9"):
        if path.name != broken:
            (tmp_path / path.name).symlink_to(path)
    if damage != "missing":
        with (folder / broken).open("rb") as whole:
            (tmp_path / broken).write_bytes(whole.read(2**20) if damage == "cut short" else b"no")
    load = f"import ctypes, cudnn_select; ctypes.CDLL({str(tmp_path / 'libcudnn.so.9')!r})"
    said = python(load, LOAD)
    assert said.startswith("InstallationError")
    assert broken in said
    assert re.search(r"--force-reinstall --no-deps nvidia-cudnn-cu1\d==9\.", said)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes these the only distributions that pip's records name."""

    def install(**versions):
        for name, text in versions.items():
            version, _, needs = text.partition(" ")
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            record = f"Name: {name}\nVersion: {version}\n" + f"Requires-Dist: {needs}\n" * bool(
                needs
            )
            (folder / "METADATA").write_text(record)
        discover = functools.partial(metadata.Distribution.discover, path=[str(tmp_path)])
        monkeypatch.setattr(metadata.Distribution, "discover", discover)

    return install


def test_the_repair_keeps_the_cudnn_that_pytorch_brought(installed):
    installed(nvidia_cudnn_cu12="9.10.2.21")
    assert installation.remedy("").endswith("--no-deps nvidia-cudnn-cu12==9.10.2.21`.")


@pytest.mark.parametrize(
    ("others", "kept"),
    [
        ({"torch": "2.9.1 nvidia-cudnn-cu12==9.10.2.21; os_name == 'posix'"}, "cu12==9.10.2.21"),
        ({"cupy_cuda12x": "14.2.0"}, "cu12==9.10.2.21"),
        ({}, "cu13==9.29.0.40"),
    ],
)
def test_two_cudnn_wheels_are_named_with_the_one_to_keep(installed, others, kept):
    installed(nvidia_cudnn_cu12="9.10.2.21", nvidia_cudnn_cu13="9.29.0.40", **others)
    status, out, _ = run("info")
    assert status == 3
    for said in (out, installation.remedy("")):
        assert "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 are installed over each other" in said
        assert f"pip install 'nvidia-cudnn-{kept}'" in said


def test_a_cudnn_that_is_too_old_is_named(installed, monkeypatch):
    installed(nvidia_cudnn_cu12="8.9.2.26")
    assert installation.remedy("").startswith("cuDNN 8.9.2 is too old")
    monkeypatch.setattr(installation, "OLDEST_CUDNN", 999900)
    assert re.search(r"PROBLEM: cuDNN 9\.\S+ is too old", run("info").out)


def test_a_gpu_that_cudnn_has_dropped_is_named():
    assert "has dropped the Tesla V100" in installation.dropped_gpu("Tesla V100", 70, 91100)
    assert installation.dropped_gpu("Tesla V100", 70, 91002) is None
    assert installation.dropped_gpu("Tesla T4", 75, 92900) is None


def test_exit_is_clean_with_native_objects_alive():
    said = python("""
        from cudnn_select import lowlevel as ll
        spec = ll.TensorSpec((1, 8, 8, 8))
        weights = ll.TensorSpec((8, 8, 1, 1))
        graph = ll.Graph(ll.DeviceProfile.bundled(), "forward", spec, weights, spec)
        cycle = [ll.Plan(graph, graph.heuristics()[0]), ll.TensorDescriptor()]
        cycle.append(cycle)
        print("built")
    """)
    assert said == "built\n"


def test_install_makes_the_old_modules_appear_and_nothing_else_does():
    said = python("""
        from importlib.util import find_spec
        from cudnn_select.interop import cupy_cudnn
        names = "cupy.cudnn", "cupyx.cudnn", "cupy.cuda.cudnn"
        print(any(map(find_spec, names)))
        cupy_cudnn.install()
        cupy_cudnn.install()
        from cupy import cudnn
        import cupy.cuda.cudnn, cupyx.cudnn
        cudnn.set_max_workspace_size(5)
        size = cupyx.cudnn.get_max_workspace_size()
        print(all(map(find_spec, names)), size, cupy.cuda.cudnn.CUDNN_TENSOR_NHWC)
        try:
            cudnn.pooling_forward
        except AttributeError as error:
            print(error)
    """)
    assert said.startswith(
        "False\nTrue 5 1\ncupy.cudnn has no 'pooling_forward': cudnn_select offers"
    )
