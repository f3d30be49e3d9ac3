"""What commit 676bb47 stored, in tests/released, must load whole in every later release."""

import hashlib
import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from on_gpu import plain

from cudnn_select import Cache
from cudnn_select.candidates import registry
from cudnn_select.candidates.candidate import PlanKey
from cudnn_select.tuning.store.format1 import plan_names

RELEASED = Path(__file__).with_name("released")
NAMES = [
    "engine0",
    "engine62:TILE_SIZE=4,TILEK=1",
    "engine72:KERNEL_CFG=3",
    "classic:IMPLICIT_GEMM",
    "classic:ALGO_1",
    "classic:WINOGRAD_NONFUSED:FMA_MATH",
    "gemm",
    "depthwise2x8v4",
    "sliding28x7v2c32",
    "fold2/gemm",
    "fold4x8/engine1",
    "block2x4/engine1",
    "rowfold1x2x8/engine1",
    "flip/fold2x2/engine1",
    "subsample/transpose/gemm",
    "pad/engine1",
    "split16/transpose/engine1",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_parses(name):
    assert registry.parse(name).name == name


def written():
    return json.loads((RELEASED / "export.json").read_text())["entries"]


def test_a_cache_folder(tmp_path):
    shutil.copytree(RELEASED / "cache", tmp_path, dirs_exist_ok=True)
    entries = Cache(tmp_path).entries()
    assert len(entries) == len(written()) == 3
    for entry in entries:
        assert json.loads(json.dumps(entry.to_json())) in written()
        assert Cache(tmp_path).get(entry.key, entry.ranking.effort) == entry.ranking
        assert all(registry.known(t.name) for t in entry.ranking.trials if "*" not in t.name)
        other_size = replace(entry.key, problem=entry.key.problem.replace(n=5))
        assert Cache(tmp_path).lender(other_size, entry.ranking.effort) == entry


def test_an_export(tmp_path):
    assert Cache(tmp_path).merge(RELEASED / "export.json") == (3, 3)
    expected = written()
    for trial in (trial for entry in expected for trial in entry["ranking"]):
        trial["checked"] = False  # elsewhere
    found = json.loads(Cache(tmp_path).export_text())["entries"]
    assert sorted(found, key=json.dumps) == sorted(expected, key=json.dumps)


def test_the_name_of_a_compiled_plan():
    p = plain(n=4, c=32, k=32, size=(28, 28), groups=32, dtype="float16", channels_last=True)
    names = plan_names(PlanKey("NVIDIA H200", 91900, p, "engine5", 1.0, 0.0))
    stored = "6db4f217452ccfcb21b24f69ef3d098453be1f4c8bf46a0165e3086e6c646ad3"
    assert stored in [hashlib.sha256(name.encode()).hexdigest() for name in names]


def test_pickled_layers():
    layers = pickle.loads((RELEASED / "layers.pickle").read_bytes())
    assert list(map(repr, layers)) == [
        "Conv2d(stride=(2, 2), padding=((1, 0), (2, 2)), groups=2, mode='convolution', "
        "layout='NHWC', algo={'forward': 'flip/fold2x2/engine62:TILE_SIZE=4,TILEK=1', "
        "'backward_filter': 'adaptive'}, workspace_limit=8388608, allow_tf32=True, "
        "time_budget=0.5, cache=Cache('/nonexistent/choices'))",
        "ConvTranspose1d(stride=(3,), output_padding=(1,), deterministic=True, "
        "strict_nan=False, cache=Cache(None))",
        "Conv3d(strict_nan=False)",
    ]
    assert layers[1].output_shape((1, 4, 5), (4, 2, 3)) == (1, 2, 16)


def test_a_saved_accelerated_model():
    torch = pytest.importorskip("torch")
    from cudnn_select.interop.torch import report

    saved = torch.load(RELEASED / "model.pt", weights_only=False)
    torch.testing.assert_close(saved["model"](saved["x"]), saved["y"])
    assert [line.split()[0] for line in report(saved["model"]).splitlines()] == ["layer", "0", "2"]
