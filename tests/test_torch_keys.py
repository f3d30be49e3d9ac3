"""In PyTorch too, a call that differs in any one thing must not take an earlier one's way."""

import pytest
from on_torch import DEVICE, QUICK, F, assert_all_near, nn, ours, random, torch

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]


def floats(*shape, grad=False):
    return random(*shape, dtype=torch.float32, grad=grad)


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def usual_call():
    return {"input": floats(2, 4, 6, 6), "weight": floats(4, 4, 3, 3), "bias": floats(4)}


OTHER_CALLS = {
    "the shape of x": lambda: {"input": floats(2, 4, 6, 7)},
    "the strides of x": lambda: {"input": last(floats(2, 4, 6, 6))},
    "the shape of w": lambda: {"weight": floats(4, 4, 3, 2)},
    "the strides of w": lambda: {"weight": last(floats(4, 4, 3, 3))},
    "the dtype": lambda: {name: each.double() for name, each in usual_call().items()},
    "no bias": lambda: {"bias": None},
    "the strides of the bias": lambda: {"bias": floats(8)[::2]},
    "a gradient of x": lambda: {"input": floats(2, 4, 6, 6, grad=True)},
    "a gradient of w": lambda: {"weight": floats(4, 4, 3, 3, grad=True)},
    "the stride": lambda: {"stride": 2},
    "the padding": lambda: {"padding": 1},
    "the dilation": lambda: {"dilation": 2},
    "autocast": dict,
}


class Caller(nn.Module):
    def forward(self, **call):
        return F.conv2d(**call)


@pytest.fixture(params=["function", "accelerate"])
def convolve(request):
    if request.param == "function":
        return lambda **call: ours.conv2d(**call, **QUICK)
    return ours.accelerate(Caller(), **QUICK)


@pytest.mark.parametrize("change", OTHER_CALLS)
def test_each_argument(rig, convolve, change):
    convolve(**usual_call())
    call = usual_call() | OTHER_CALLS[change]()
    leaves = [each for each in call.values() if getattr(each, "requires_grad", False)]
    with torch.autocast(DEVICE, torch.bfloat16, enabled=change == "autocast"):
        results = [each(**call) for each in (convolve, F.conv2d)]
    found, expected = (
        [y, *(torch.autograd.grad(y.sum(), leaves) if leaves else ())] for y in results
    )
    assert_all_near(found, expected, "bfloat16" if change == "autocast" else "float32")
    assert len(rig.ran) == 2 + len(leaves)


@pytest.mark.parametrize("flag", ["allow_tf32", "deterministic"])
def test_each_flag(rig, convolve, flag, monkeypatch):
    from cudnn_select.interop.torch import precision, runner

    policies, choose = [], runner.Runner._choose

    def noted(self, binding):
        policies.append(getattr(binding.tuner.policy, flag))
        return choose(self, binding)

    monkeypatch.setattr(precision, "shows_tf32", lambda _: True)
    monkeypatch.setattr(runner.Runner, "_choose", noted)
    convolve(**usual_call())
    assert (set(policies), len(rig.ran)) == ({False}, 1)
    monkeypatch.setattr(torch.backends.cudnn, flag, True)
    convolve(**usual_call())
    if flag == "deterministic" and isinstance(convolve, Caller):  # it is left to PyTorch
        assert len(rig.ran) == 1
    else:
        assert policies[-1] is True
