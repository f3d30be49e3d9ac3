"""The README and the pages under docs/ are run, so that they stay true."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from on_gpu import in_new_process

from cudnn_select.cli.app import app
from cudnn_select.workloads import load

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def pages(language):
    return [pytest.param(page, id=page.stem) for page in PAGES if blocks(page, language)]


@pytest.mark.gpu
@pytest.mark.parametrize("page", pages("python"))
def test_the_code_runs(page, tmp_path):
    code = "\n".join(blocks(page, "python"))
    if "import torch" in code:
        pytest.importorskip("torch")
    finish = "\nimport cupy; cupy.cuda.Device().synchronize(); print('ran')"
    said = in_new_process(f"os.chdir({str(tmp_path)!r}); exec({code + finish!r}, {{}})")
    assert said.endswith("ran")


def test_the_commands_parse():
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    lines = re.findall(r"cudnn-select (.*)", text)
    assert len(lines) > 10
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("cudnn-select", words)


def test_the_sample_workload_reads(tmp_path):
    (tmp_path / "a.csv").write_text(blocks(ROOT / "docs/command.md", "csv")[0])
    assert load.read(str(tmp_path / "a.csv"))[0].w_shape == (64, 3, 7, 7)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_scripts_exist(page):
    text = page.read_text()
    paths = [page.parent / link for link in re.findall(r"\]\(([^)#]+)", text)]
    paths += [ROOT / script for script in re.findall(r"benchmarks/\w+\.py", text)]
    assert [path for path in paths if not path.exists()] == []
