"""On the CPU a converted model is PyTorch's own in all but its class."""

import copy
import io

import pytest

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cudnn_select.interop.torch")
nn = torch.nn


class Custom(nn.Conv2d):
    pass


def test_a_converted_model_keeps_its_parameters_and_results():
    plain = nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), padding="same", padding_mode="circular"),
        nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1),
        Custom(2, 2, 1),
    )
    model, x = copy.deepcopy(plain), torch.randn(2, 2, 6, 5)
    parameters = list(model.parameters())
    assert ours.accelerate(ours.accelerate(model)) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(plain.state_dict())
    assert [line.split()[0] for line in ours.report(model).splitlines()] == ["layer", "0", "1"]

    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for each in (model, copy.deepcopy(model), torch.load(file, weights_only=False), compiled):
        assert torch.equal(each(x), plain(x))
    assert model[1](torch.ones(4, 3, 3), output_size=(7, 8)).shape == (2, 7, 8)


def test_the_functions_take_pytorchs_arguments():
    x, w = torch.randn(1, 4, 9), torch.randn(4, 2, 3)
    for name, arguments in (
        ("conv1d", (None, 2, 1, 2, 2)),
        ("conv_transpose1d", (None, 2, 1, 1, 2, 3)),
    ):
        expected = getattr(nn.functional, name)(x, w, *arguments)
        assert torch.equal(getattr(ours, name)(x, w, *arguments), expected)
