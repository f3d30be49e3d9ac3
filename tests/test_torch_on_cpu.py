"""On the CPU a converted model is PyTorch's own in all but its class."""

import copy
import functools
import io

import pytest

from cudnn_select.problem import PASSES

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


def test_a_layer_saved_with_only_its_verdicts_and_gains_still_runs():
    layer = ours.accelerate(nn.Conv2d(2, 2, 1))
    state = {name: value for name, value in layer.__getstate__().items() if name != "_left"}
    loaded = type(layer).__new__(type(layer))
    loaded.__setstate__(state)
    assert not loaded._left
    assert torch.equal(loaded(x := torch.randn(2, 3, 3)), layer(x))


@pytest.mark.parametrize(
    ("device", "host", "faster"), [(50, 90, True), (95, 10, False), (10, 150, False)]
)
def test_host_time_counts_only_against_us(device, host, faster):
    from cudnn_select.interop.torch.contest import is_faster
    from cudnn_select.tuning.search.timer import Timing

    assert is_faster(Timing(device, host), Timing(device=100, host=200)) is faster


def test_the_functions_take_pytorchs_arguments():
    x, w = torch.randn(1, 4, 9), torch.randn(4, 2, 3)
    for name, arguments in (
        ("conv1d", (None, 2, 1, 2, 2)),
        ("conv_transpose1d", (None, 2, 1, 1, 2, 3)),
    ):
        expected = getattr(nn.functional, name)(x, w, *arguments)
        assert torch.equal(getattr(ours, name)(x, w, *arguments), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_each_pass_has_the_other_two_as_its_gradients(transposed):
    from cudnn_select.interop.torch import autograd, passes

    shapes = (2, 2, 5), (2, 2, 3)
    spec = passes.Spec(*shapes, (2,), (1,), (1,), (0,), 1, transposed, False)
    three = passes.Passes(spec, torch.float64, False, False)
    three.theirs = frozenset(PASSES)
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in (*shapes, 2)
    ]
    convolve = functools.partial(autograd.eager, three, "forward")
    assert torch.autograd.gradcheck(convolve, tensors)
    assert torch.autograd.gradgradcheck(convolve, tensors)


def test_dispatch_modes_and_a_switched_off_cudnn_are_noticed():
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    from cudnn_select.interop.torch.passes import is_pytorchs_to_run

    seen = [is_pytorchs_to_run()]
    for pre_dispatch in (False, True):
        make_fx(lambda x: seen.append(is_pytorchs_to_run()), pre_dispatch=pre_dispatch)(
            torch.ones(1)
        )
    for setting in (FlopCounterMode(display=False), torch.backends.cudnn.flags(enabled=False)):
        with setting:
            seen.append(is_pytorchs_to_run())
    with torch.device("cpu"):  # a function mode
        seen.append(is_pytorchs_to_run())
    assert seen == [False, True, True, True, True, False]
