"""Padding with zeros under `accelerate`."""

import pytest
from on_torch import DEVICE, F, nn, ours, random, torch

from cudnn_select.interop.torch.eager import padding

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]

ORDERS = {4: torch.channels_last, 5: torch.channels_last_3d}
BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Padder(nn.Module):
    def forward(self, x, *arguments, **options):
        return F.pad(x, *arguments, **options)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(padding, "_LEAST_BYTES", 1)


def is_ours(x, *arguments, **options):
    """Either way, the result has PyTorch's bits and strides."""
    model = ours.accelerate(Padder())
    y, expected = model(x, *arguments, **options), F.pad(x, *arguments, **options)
    assert (type(y), y.dtype, y.stride()) == (type(expected), expected.dtype, expected.stride())
    assert y.requires_grad == expected.requires_grad
    assert torch.equal(*(each.detach().view(BITS[y.itemsize]) for each in (y, expected)))
    return padding.NAME in ours.report(model)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "pad", "dtype"),
    [
        ((1, 16, 3, 9, 70), [1, 1, 1, 1, 2, 0], "bfloat16"),
        ((2, 8, 1, 5, 6), (0, 0, 0, 0, 2, 0), "bfloat16"),
        ((3, 5, 7, 300), (0, 1, 0, 1), "float16"),
        ((2, 1, 40, 3), (4, 0), "float32"),
        ((3, 4, 1, 1), (3, 2, 0, 5), "float32"),
        ((1, 3, 2, 4, 8), (2, 2, 3, 1), "float64"),
    ],
)
def test_every_value_keeps_its_bits(shape, pad, dtype, last):
    x = random(*shape, dtype=getattr(torch, dtype), grad=False)
    x.view(-1)[[0, 1, 2, -1]] = x.new_tensor([torch.nan, -0.0, 1e-40, -torch.inf])
    assert is_ours(x.to(memory_format=ORDERS[x.dim()]) if last else x, pad, value=0)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("change", "arguments"),
    [
        (torch.clone, ((1, 1, 1, 1), "reflect")),
        (torch.clone, ((1, 1), "constant", 1.0)),
        (torch.clone, ((1, 1), "constant", -0.0)),
        (torch.clone, ((1, -1),)),
        (torch.clone, ((0, 0),)),
        (torch.clone, ((1, 1, 1, 1, 1, 1),)),
        (torch.Tensor.int, ((1, 1),)),
        (torch.Tensor.requires_grad_, ((1, 1),)),
        (torch._neg_view, ((1, 1),)),
        (lambda x: x[0], ((1, 1),)),
        (lambda x: x.view(1, 1, 2, -1), ((1, 1),)),
        (lambda x: x[..., 1:], ((1, 1),)),
        (lambda x: x.transpose(2, 3), ((1, 1),)),
        (lambda x: x[1:], ((1, 1),)),  # which is not aligned
    ],
)
def test_the_rest_is_pytorchs(change, arguments):
    assert not is_ours(change(random(2, 3, 5, 7, dtype=torch.float32, grad=False)), *arguments)


@pytest.mark.usefixtures("any_size")
def test_pytorch_refuses_bad_arguments_in_its_own_words():
    with pytest.raises(RuntimeError, match="divisible by 2"):
        ours.accelerate(Padder())(random(2, 3, 5, 7, grad=False), (1, 1, 1))


@pytest.mark.usefixtures("any_size")
def test_a_subclass_keeps_its_type():
    class Picture(torch.Tensor):
        pass

    assert is_ours(random(2, 3, 5, 7, grad=False).as_subclass(Picture), pad=(1, 2))


@pytest.mark.usefixtures("any_size")
def test_a_causal_layer_has_both_its_padding_and_its_convolution_run_on_each_call(rig, monkeypatch):
    class Causal(nn.Conv3d):
        def forward(self, x):
            return super().forward(F.pad(x, (1, 1, 1, 1, 2, 0)))

    layer, x = Causal(4, 4, 3).double().to(DEVICE), random(1, 4, 2, 5, 6, grad=False)
    with torch.no_grad():
        expected = layer(x)
        monkeypatch.setattr(torch._C._nn, "pad", None)
        ours.accelerate(layer, algo="heuristic")
        for _ in range(3):
            rig.ran.clear()
            torch.testing.assert_close(layer(x), expected)
            assert [each.pass_ for each in rig.ran] == ["forward"]


def test_a_small_tensor_is_pytorchs():
    assert not is_ours(random(2, 3, 5, 7, grad=False), (1, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last_3d])
def test_a_large_one_is_ours(order):
    x = torch.randn(1, 96, 3, 240, 416, device=DEVICE, dtype=torch.bfloat16)
    assert is_ours(x.to(memory_format=order), (1, 1, 1, 1, 2, 0))
