"""What commit 676bb47 stored, in tests/released, must load whole in every later release."""

import pickle
from pathlib import Path

import pytest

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


def test_pickled_layers():
    layers = pickle.loads((RELEASED / "layers.pickle").read_bytes())
    assert list(map(repr, layers)) == [
        "Conv2d(stride=(2, 2), padding=((1, 0), (2, 2)), groups=2, mode='convolution', "
        "layout='NHWC', algo={'forward': 'flip/fold2x2/engine62:TILE_SIZE=4,TILEK=1', "
        "'backward_filter': 'adaptive'}, workspace_limit=8388608, allow_tf32=True, "
        "strict_nan=True, time_budget=0.5, cache=Cache('/nonexistent/choices'))",
        "ConvTranspose1d(stride=(3,), output_padding=(1,), deterministic=True, cache=Cache(None))",
        "Conv3d()",
    ]
    assert layers[1].output_shape((1, 4, 5), (4, 2, 3)) == (1, 2, 16)


def test_a_saved_accelerated_model():
    torch = pytest.importorskip("torch")
    from cudnn_select.interop.torch import report

    saved = torch.load(RELEASED / "model.pt", weights_only=False)
    torch.testing.assert_close(saved["model"](saved["x"]), saved["y"])
    assert [line.split()[0] for line in report(saved["model"]).splitlines()] == ["layer", "0", "2"]
