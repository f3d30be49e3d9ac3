"""Group and instance norm under `accelerate`."""

import copy

import pytest
from on_torch import DEVICE, F, accelerated, assert_all_near, nn, ours, random, step, torch

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]

ORDERS = {4: torch.channels_last, 5: torch.channels_last_3d}


def last(x):
    return x.detach().contiguous(memory_format=ORDERS[x.dim()]).requires_grad_()


def pair(norm, dtype=torch.float32):
    for each in norm.parameters():
        nn.init.uniform_(each, 0.5, 2)
    return accelerated(norm.to(dtype))[0], copy.deepcopy(norm).double()


def is_ours(model):
    return "the norm stays in channels last" in ours.report(model)


def check(model, plain, x, precision, autocast=None):
    actual = step(model, x, autocast=autocast)
    exact = x.detach().double().requires_grad_()
    y = plain(exact)
    dy = actual[0].detach().sin().double().contiguous()
    expected = y, *torch.autograd.grad(y, [exact, *plain.parameters()], dy)
    assert_all_near([each.double() for each in actual], expected, precision)
    assert is_ours(model)
    assert actual[0].stride() == actual[1].stride() == x.stride()
    return actual


@pytest.mark.parametrize(
    ("norm", "shape", "dtype"),
    [
        (nn.GroupNorm(4, 16), (2, 16, 37, 41), "float16"),
        (nn.GroupNorm(32, 64), (1, 64, 9, 7), "bfloat16"),
        (nn.GroupNorm(3, 9, affine=False), (3, 9, 5, 30), "float32"),
        (nn.GroupNorm(1, 1100, eps=0.1), (2, 1100, 3, 7), "float32"),
        (nn.InstanceNorm3d(6, affine=True), (2, 6, 9, 10, 11), "float64"),
        (nn.InstanceNorm2d(4), (1, 4, 1, 3), "float32"),
    ],
)
def test_results_and_gradients(norm, shape, dtype):
    model, plain = pair(norm, getattr(torch, dtype))
    check(model, plain, last(random(*shape, dtype=getattr(torch, dtype))), dtype)


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)])
def test_autocast(norm):
    model, plain = pair(norm)
    x = last(random(2, 8, 9, 7, dtype=torch.bfloat16))
    y, *_ = check(model, plain, x, "bfloat16", torch.bfloat16)
    assert y.dtype == (torch.float32 if isinstance(norm, nn.GroupNorm) else torch.bfloat16)
    if DEVICE == "cuda":
        assert y.dtype == step(norm, x, autocast=torch.bfloat16)[0].dtype


@pytest.mark.parametrize("kind", ["offset", "bright first pixel", "constant"])
def test_awkward_data(kind):
    (model, plain), x = pair(nn.GroupNorm(2, 8)), random(2, 8, 70, 60, grad=False).float()
    if kind == "offset":
        x += 1e4
    elif kind == "constant":
        x[0] = 3
    else:
        x[:, :, 0, 0] = 1e6
    with torch.no_grad():
        actual, expected = model(last(x)), plain(x.double())
    assert is_ours(model)
    assert (actual - expected).abs().max() < (3e-3 if kind == "offset" else 1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_in_its_group(value):
    (model, plain), x = pair(nn.GroupNorm(4, 8)), random(2, 8, 9, 7, grad=False).float()
    x[1, 2, 3, 4] = value
    assert torch.equal(model(last(x)).isnan(), plain(x.double()).isnan())
    assert is_ours(model)


def test_double_backward():
    sides = []
    for each in pair(nn.GroupNorm(2, 4), torch.float64):
        x = last(random(2, 4, 5, 3))
        (dx,) = torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)
        sides.append(torch.autograd.grad(dx.square().sum(), [x, each.weight]))
    assert_all_near(*sides, "float64")


class Direct(nn.Module):
    def forward(self, x):
        return F.group_norm(x, 2)


def test_a_direct_call_is_ours_and_so_is_a_copy_of_the_model():
    model = copy.deepcopy(pair(nn.Sequential(Direct(), nn.GroupNorm(2, 4)))[0])
    for _ in range(2):
        assert not model(last(random(2, 4, 5, 3).float())).is_contiguous()
    assert [(row.layers, row.runs) for row in ours.decisions(model)] == [(("0", "1"), "ours")]


def test_what_is_left_to_pytorch():
    x = random(2, 4, 5, 3).float()
    tracking = nn.InstanceNorm2d(4, track_running_stats=True)
    for norm, given in ((nn.GroupNorm(2, 4), x), (tracking, last(x))):
        model, plain = accelerated(norm)
        assert torch.equal(model(given), plain(given))
        assert not is_ours(model)
    with pytest.raises(RuntimeError, match="weight"):
        accelerated(nn.GroupNorm(2, 6))[0](last(x))
