import json

import pytest
from command import run

from cudnn_select.cli.comparison import METHODS

pytestmark = pytest.mark.gpu

WORKLOAD = """name,n,c,size,k,kernel,padding,transposed,beta,passes
$x^$ [red],4,3,32x32,16,3,1:2,no,0,all
too_small,1,3,2x2,4,5,0,no,0,forward
up,2,8,9,4,3,1,yes,1,all
"""


@pytest.fixture
def workload(tmp_path):
    (tmp_path / "net.csv").write_text(WORKLOAD)
    return tmp_path / "net.csv"


def test_compare(workload, tmp_path):
    pytest.importorskip("matplotlib")
    files = "--plot", tmp_path / "a.png", "--trace", tmp_path / "a.json"
    status, out, err = run("compare", workload, "--format", "json", "--time-budget", 0.05, *files)
    rows = json.loads(out)
    assert status == 1
    assert "add padding" in rows.pop(3)["errors"]["layer"]
    assert len(rows) == 6
    for row in rows:
        assert all(0 < row[method]["time"] < 1 for method in METHODS), row["errors"]
    assert "Could not run: too_small forward" in err
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    events = json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    assert {event["args"]["name"] for event in events if event["ph"] == "M"} == {*METHODS.values()}


def test_shards_fill_one_cache(workload, tmp_path):
    flags = workload, "--layer", "up", "--cache", tmp_path / "cache", "--time-budget", 0.05
    counts = [run("tune", *flags, "--shard", f"{i}/2").out.count(" tuned ") for i in range(2)]
    assert counts == [2, 1]
    again = run("tune", *flags)
    assert (again.status, again.out.count(" known ")) == (0, 3)
    explained = run("explain", *flags)
    assert (explained.status, explained.out.count("(stored)")) == (0, 3)


def test_info_saves_a_profile_that_compare_reads(tmp_path):
    status, out, _ = run("info", "--save-profile", tmp_path / "gpu.json")
    assert (status, "PROBLEM" in out) == (0, False)
    flags = "--layer", "stem", "--device-profile", tmp_path / "gpu.json", "--format", "json"
    rows = json.loads(run("compare", "resnet50", *flags).out)
    assert [(row["heuristic"]["name"][:6], row["timed"]) for row in rows] == [("engine", None)] * 2
