"""What a user sees when something is missing or broken. Each case needs a process of its own."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from cudnn_select.lowlevel import library_path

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
    assert "--force-reinstall" in said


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
