"""A built distribution holds everything, and runs from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_a_wheel_built_from_the_sdist_runs_compare(tmp_path):
    pytest.importorskip("build")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "_ffi.py")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)

    def files(folder):
        return {path.relative_to(folder) for path in (folder / "cudnn_select").rglob("*.*")}

    assert files(site) == files(source) | {Path("cudnn_select/lowlevel/_ffi.py")}
    code = "import cudnn_select.cli as c, sys; print(c.__file__, file=sys.stderr); c.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "compare", "irregular", "--format", "json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr.startswith(str(site))
    assert len(json.loads(done.stdout)) == 54
