import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from command import run

import cudnn_select
from cudnn_select import Choice
from cudnn_select.candidates.cudnn import barred
from cudnn_select.cli import comparison, report
from cudnn_select.cli.comparison import Result, Row
from cudnn_select.cli.plot import draw
from cudnn_select.cli.tune import shard_of
from cudnn_select.lowlevel import DeviceProfile
from cudnn_select.program.steps import Flaw
from cudnn_select.tuning.search.timer import Burst, Timing
from cudnn_select.workloads.fields import parse_layer

ROOT = Path(__file__).parents[1]
HOSTILE = "=1+[red]$\\x$:smile:"


@pytest.fixture
def offline(tmp_path):
    (tmp_path / "gpu.json").write_text(DeviceProfile.bundled().to_json())
    return "--device-profile", tmp_path / "gpu.json"


def without_gpu(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment
    )


def test_without_a_gpu_the_benchmark_shows_real_choices_and_says_so():
    done = without_gpu(ROOT / "benchmarks/heuristic_vs_timed.py", "resnet50", "--format", "json")
    rows = json.loads(done.stdout)
    assert (done.returncode, len(rows)) == (0, 68)
    assert "No GPU" in done.stderr
    assert "precompiled engines only" in done.stderr
    assert all(row["timed"] is row["heuristic"]["time"] is None for row in rows)
    assert len({row["heuristic"]["name"] for row in rows}) > 3
    assert max(row["heuristic"]["workspace"] for row in rows) > 0


def test_without_a_gpu_info_diagnoses_and_tune_refuses(tmp_path):
    info = without_gpu("-m", "cudnn_select", "info")
    assert info.returncode == 3
    assert "libcudnn.so" in info.stdout
    assert "PROBLEM: no usable NVIDIA GPU" in info.stdout
    assert (
        without_gpu("-m", "cudnn_select", "tune", "resnet50", "--cache", tmp_path).returncode == 3
    )


def test_policy_flags_reach_the_choice(offline):
    def workspaces(*flags):
        rows = json.loads(
            run(
                "compare", "resnet50", "--format", "json", "--passes", "forward", *offline, *flags
            ).out
        )
        return max(row["heuristic"]["workspace"] for row in rows)

    assert (
        workspaces("--allow-tf32", "--workspace-limit", "8MiB")
        <= 2**23
        < workspaces("--allow-tf32")
    )


def test_a_layer_that_cannot_run_is_reported_and_names_stay_plain_text(tmp_path, offline):
    path = tmp_path / "net.csv"
    path.write_text(f"name,c,size,k,kernel,groups\nbad\x1b[2J,3,8,4,3,2\n{HOSTILE},3,8,4,3,1\n")
    status, out, _ = run("compare", path, *offline)
    assert status == 1
    assert "cannot run: c=3 and k=4 must be multiples of groups=2" in out
    assert HOSTILE in out
    assert "\x1b" not in out
    rows = list(csv.DictReader(io.StringIO(run("compare", path, "--format", "csv", *offline).out)))
    assert (rows[-1]["name"], rows[-1]["heuristic_name"][:6]) == (f"'{HOSTILE}", "engine")


def test_a_first_choice_that_is_barred_is_shown_and_marked(monkeypatch, offline):
    """Which engine comes first depends on cuDNN's version, so the bar is planted."""
    flags = "--c 32 --k 16 --size 7x7 --kernel 3 --layout NHWC --allow-tf32 --passes backward_data"
    out = run("compare", *flags.split(), *offline).out
    assert "WRONG" not in out
    first = int(re.search(r"engine(\d+)", out)[1])
    monkeypatch.setattr(barred, "suspicion", lambda _, i, *__: Flaw("no") if i == first else None)
    out = run("compare", *flags.split(), *offline).out
    assert f"WRONG: cuDNN's first choice, engine{first}" in out
    assert int(re.search(r"engine(\d+)", out)[1]) != first


def test_ctrl_c_keeps_the_finished_rows(monkeypatch, offline):
    predict = comparison.predict

    def interrupted(layer, pass_, **rest):
        if layer.name != "stem":
            raise KeyboardInterrupt
        return predict(layer, pass_, **rest)

    monkeypatch.setattr(comparison, "predict", interrupted)
    status, out, err = run("compare", "resnet50", "--format", "json", *offline)
    assert (status, len(json.loads(out))) == (130, 2)
    assert "interrupted after 2 of 68" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare", "name a workload"),
        ("compare resnet5", "neither a file nor a built-in"),
        ("compare resnet50 --kernel 3", "leave out the workload"),
        ("compare resnet50 --dtype int8", "--dtype: 'int8' is not one of"),
        ("compare resnet50 --batch 0", "--batch: it must be at least 1"),
        ("compare resnet50 --workspace-limit lots", "not a size"),
        ("compare resnet50 --plot /no/such/folder/a.png", "cannot write"),
        ("compare resnet50 --plot a.doc", "end its name in"),
        ("compare resnet50 --device-profile pyproject.toml", "is not a profile"),
        ("compare --c 3 --size 8x8 --k 4", "--kernel must be given too"),
        ("explain resnet50", "--layer stem"),
        ("tune resnet50 --shard 4/4", "from 0 to N - 1"),
        ("tune resnet50", "the cache is off"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(arguments, message):
    status, out, err = run(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err


def test_explain_lists_every_engine_with_notes_or_a_reason(offline):
    out = run(
        "explain", "resnet50", "--layer", "c64h56k64r3s1", "--passes", "forward", *offline
    ).out
    assert out.count("dropped: it computes in TF32") > 5
    assert out.count("\n*") == 1


def test_shards_share_out_every_job_once():
    assert sorted(job for i in range(3) for job in shard_of(range(10), f"{i}/3")) == list(range(10))


def measured(name, count, **times):
    layer = parse_layer(
        {"name": name, "count": count, "c": "8", "size": "9", "k": "8", "kernel": "3"}
    )
    runs = {
        method: [Burst(Timing(t * 1e-6, 1e-6), 0, 1) for t in each]
        for method, each in times.items()
    }
    return Row(
        layer,
        "forward",
        {
            m: Result(Choice(f"engine{i}", 0, None, "timed", ()), 0, runs[m])
            for i, m in enumerate(runs)
        },
    )


ROWS = [
    measured(HOSTILE, "2", heuristic=[30] * 3, timed=[10] * 3, classic_get=[50] * 3),
    measured("noisy", "1", heuristic=[20, 24, 90], timed=[21, 22, 23]),
]


def test_the_verdict():
    lines = [" ".join(line.split()) for line in report.verdict(ROWS).splitlines()]
    assert "heuristic 84.0 us timed is 2.00x as fast" in lines
    assert "classic Get 100.0 us timed is 5.00x as fast, on the 1 that it ran" in lines
    assert f"{HOSTILE} (x2) forward 3.00x saves 40.0 us" in lines
    assert "Within noise: noisy forward." in lines
    assert ROWS[0].figures("timed")["tflops"] == pytest.approx(2 * 8 * 7 * 8 * 3 / 10e-6 / 1e12)


def test_a_plot_takes_names_as_plain_text(tmp_path):
    pytest.importorskip("matplotlib")
    draw(ROWS, HOSTILE, tmp_path / "a.svg")
    assert HOSTILE in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize("exists", [False, True])
def test_an_empty_cache_does_not_replace_a_good_export(tmp_path, exists):
    (good := tmp_path / "good.json").write_text("precious")
    outcome = run("cache", "export", good, "--cache", tmp_path / ("." if exists else "typo"))
    assert (outcome.status, good.read_text()) == (2, "precious")
    assert "no stored searches" in outcome.err


def test_an_import_into_a_folder_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(cudnn_select.CudnnSelectError, match="cannot change the cache"):
        cudnn_select.Cache(tmp_path / "file").merge(
            Path(__file__).parent / "released/0.1/export.json"
        )


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--c 3 --size 9x9 --k 4 --kernel 3 --padding 4294967296", "too large for any GPU"),
        ("~nobody-at-all/x.csv", "home folder"),
        ("--size 9x9 --k 4 --kernel 3", "--c must be given too"),
    ],
)
def test_bad_flags_say_what_is_wrong(arguments, said):
    outcome = run("explain", *arguments.split())
    assert outcome.status == 2
    assert said in " ".join(outcome.err.split())


def test_the_version():
    assert run("--version")[:2] == (0, f"cudnn-select {cudnn_select.__version__}\n")
