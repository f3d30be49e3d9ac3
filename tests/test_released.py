"""What releases 0.1 (676bb47) and 0.2 (27272c7) stored must load whole in every later one."""

import json
import pickle
import pickletools
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from cudnn_select import Cache
from cudnn_select.candidates import registry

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


each_release = pytest.mark.parametrize(("release", "count"), [("0.1", 3), ("0.2", 4)])


def written(release):
    return json.loads((RELEASED / release / "export.json").read_text())["entries"]


@each_release
def test_a_cache_folder(tmp_path, release, count):
    shutil.copytree(RELEASED / release / "cache", tmp_path, dirs_exist_ok=True)
    entries = Cache(tmp_path).entries()
    assert len(entries) == len(written(release)) == count
    for entry in entries:
        assert json.loads(json.dumps(entry.to_json())) in written(release)
        assert Cache(tmp_path).get(entry.key, entry.ranking.effort) == entry.ranking
        assert all(registry.known(t.name) for t in entry.ranking.trials if "*" not in t.name)
        other_size = replace(entry.key, problem=entry.key.problem.replace(n=5))
        assert Cache(tmp_path).lender(other_size, entry.ranking.effort) == entry


@each_release
def test_an_export(tmp_path, release, count):
    assert Cache(tmp_path).merge(RELEASED / release / "export.json") == (count, count)
    expected = written(release)
    for trial in (trial for entry in expected for trial in entry["ranking"]):
        trial["checked"] = False  # elsewhere
    found = json.loads(Cache(tmp_path).export_text())["entries"]
    assert sorted(found, key=json.dumps) == sorted(expected, key=json.dumps)


def test_pickled_layers_of_0_1():
    layers = pickle.loads((RELEASED / "0.1/layers.pickle").read_bytes())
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


def test_pickled_layers_of_0_2():
    layers = pickle.loads((RELEASED / "0.2/layers.pickle").read_bytes())
    assert list(map(repr, layers)) == [
        "Conv2d(stride=(2, 2), padding=((1, 1), (1, 1)), layout='NHWC', "
        "algo={'forward': 'fold2x2/gemm', 'backward_data': 'instant'}, "
        "cache=Cache('/nonexistent/choices'))",
        "ConvTranspose3d(stride=(2, 2, 2), output_padding=(1, 1, 1), workspace_limit=1048576, "
        "strict_nan=False, cache=Cache(None))",
        "Conv1d(strict_nan=False)",
    ]


def test_a_saved_accelerated_model_of_0_1():
    torch = pytest.importorskip("torch")

    from cudnn_select.interop.torch import decisions

    saved = torch.load(RELEASED / "0.1/model.pt", weights_only=False)
    torch.testing.assert_close(saved["model"](saved["x"]), saved["y"])
    assert [name for row in decisions(saved["model"]) for name in row.layers] == ["0", "2"]


@pytest.mark.parametrize("file", ["model.pt", "resting_model.pt"])
def test_a_saved_accelerated_model_of_0_2_runs_our_code(rig, file, monkeypatch):
    from on_torch import DEVICE, torch

    from cudnn_select.interop.torch import verdicts

    # They were saved under "instant", whose estimate would leave such small layers to PyTorch.
    monkeypatch.setattr(verdicts.Margin, "objection", lambda *_, **__: "")
    saved = torch.load(RELEASED / "0.2" / file, weights_only=False, map_location=DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(saved["model"](saved["x"]), saved["y"])
    assert [problem.pass_ for problem in rig.ran] == ["forward", "backward_data"]


def test_a_model_that_is_saved_now_names_one_function_of_ours(rig):
    from on_torch import DEVICE, QUICK, nn, ours, torch

    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ConvTranspose2d(3, 2, 2)).to(DEVICE)
    x = torch.randn(1, 2, 5, 5, device=DEVICE)
    y = ours.accelerate(model, **QUICK)(x)
    saved = pickle.dumps(model, protocol=2)
    named = {name for op, name, _ in pickletools.genops(saved) if op.name == "GLOBAL"}
    assert {name for name in named if "cudnn_select" in name} == {
        "cudnn_select.interop.torch.eager.hooks load"
    }
    rig.ran.clear()
    torch.testing.assert_close(pickle.loads(saved)(x), y)
    assert [problem.pass_ for problem in rig.ran] == ["forward", "backward_data"]
