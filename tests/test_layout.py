"""Each part of the package imports only from those after it in docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

import cudnn_select

PACKAGE = Path(cudnn_select.__file__).parent
ORDER = [
    "cli",
    "interop",
    "conv",
    "calls",
    "workloads",
    "tuning",
    "candidates",
    "program",
    "runtime",
    "lowlevel",
    "fusion",
]


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_from_below(part):
    for path in [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]:
        depth = len(path.relative_to(PACKAGE).parts)
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        used = {(node.module or "").partition(".")[0] for node in nodes if node.level == depth}
        assert not used & set(ORDER[: ORDER.index(part)]), path


def test_only_runtime_touches_cupy():
    touching = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if re.search(r"\bcupy\(\)|import cupy\b", path.read_text())
    }
    assert touching == {"runtime"}
