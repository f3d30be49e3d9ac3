"""Where the back end lets Winograd run by itself, and what its input kernel then takes over."""

import re

import pytest
from on_graphs import Graph, tensors
from on_torch import DEVICE, F, assert_all_near, nn, ours, step, torch
from test_torch_neighbours import check_also_without_cudnn
from test_torch_surroundings import Module
from torch._inductor.utils import run_and_get_code

from cudnn_select.candidates.winograd import solver
from cudnn_select.fusion import (
    Centre,
    History,
    PixelScale,
    PlaneScale,
    PlaneShift,
    Preactivation,
    Residual,
    Statistics,
)
from cudnn_select.interop.torch.compiler import epilogues, plan
from cudnn_select.interop.torch.compiler.rules.norms import group_norm

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]

C = 16


@pytest.fixture(autouse=True)
def small_layers_are_wide(monkeypatch):
    def saving(decision, plain=plan._saving):
        return len(tuple(decision.task.fusion)), *plain(decision)

    monkeypatch.setattr(solver, "_FEWEST_CHANNELS", C)
    monkeypatch.setattr(solver, "_FEWEST_OPERATIONS", 0)
    monkeypatch.setattr(epilogues, "is_absorbed", lambda site, op: True)
    monkeypatch.setattr(plan, "_saving", saving)


def by_channel(x):
    return x[0, :, :1, :1, :1].detach().sin()


def rms(x):
    return x * torch.rsqrt(x.float().pow(2).mean(1, keepdim=True) + 1e-6).to(x.dtype)


def transforms(before, dtype=torch.bfloat16, kernel=3, allow_transforms=None):
    shapes = *[(2, C, 3, 8, 8)] * 2, (C, C, *[kernel] * 3)
    graph = Graph(
        lambda x, other, w: F.conv3d(before(x, other), w, padding=1),
        tensors(*shapes, dtype=dtype),
        allow_transforms=allow_transforms,
    )
    (task,) = graph.tasks
    return task.settings.allow_transforms


NORMALISED = {
    "group": lambda x, y: F.silu(group_norm(x, *[by_channel(y).flatten()] * 2, 4, 1e-5, x.dtype)),
    "instance": lambda x, y: F.leaky_relu(F.instance_norm(x)),
    "batch": lambda x, y: F.batch_norm(x, None, None, training=True).relu(),
    "layer": lambda x, y: F.gelu(F.layer_norm(x.movedim(1, -1), (C,)).movedim(-1, 1)),
    "unit length": lambda x, y: F.silu(F.normalize(x, dim=1) * 4 * by_channel(y) + 0.0),
    "rms": lambda x, y: rms(x),
    "modulated": lambda x, y: F.silu(rms(x) * (1 + y[:, :, :1, :1, :1]) + by_channel(y)),
    "history": lambda x, y: F.pad(torch.cat([y[:, :, -1:], F.silu(rms(x))], 2), (0, 0, 0, 0, 1, 0)),
    "border": lambda x, y: F.pad(F.silu(rms(x)), (1,) * 6, "replicate"),
}
RAW = {
    "nothing": lambda x, y: x,
    "activation": lambda x, y: F.silu(x),
    "running statistics": lambda x, y: F.batch_norm(x, *[by_channel(y).flatten().abs()] * 2),
    "mask": lambda x, y: F.silu(rms(x)) * (y[:, :1] > 0),
    "selection": lambda x, y: torch.where(y > 0, rms(x), 0),
    "residual": lambda x, y: rms(x) + y,
    "another's spread": lambda x, y: x / y.std(1, keepdim=True),
    "a part's spread": lambda x, y: (x + y) / y.std(1, keepdim=True),
    "times its spread": lambda x, y: x * x.std(1, keepdim=True),
    "squeeze and excite": lambda x, y: x * x.mean((2, 3, 4), keepdim=True).sigmoid(),
    "exponential": lambda x, y: rms(x).exp(),
    "raw channels": lambda x, y: torch.cat([y[:, :8], rms(x)[:, :8]], 1),
    "raw frames": lambda x, y: torch.cat([rms(x), y], 2),
    "filled border": lambda x, y: F.pad(rms(x), (1,) * 6, value=1e6),
}


@pytest.mark.parametrize("name", NORMALISED)
def test_after_a_norm_it_may_run(name):
    assert transforms(NORMALISED[name]) is True


@pytest.mark.parametrize("name", RAW)
def test_on_any_other_input_it_may_not(name):
    assert transforms(RAW[name]) is False


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float16},
        {"dtype": torch.float32},
        {"kernel": 2},
        {"allow_transforms": False},
    ],
    ids=str,
)
def test_nor_in_a_finer_dtype_on_other_kernels_or_if_told_not_to(options):
    assert transforms(NORMALISED["rms"], **options) is False
    assert transforms(RAW["mask"], **options | {"allow_transforms": True}) is True


def compiled(plain, name, **options):
    plain.to(DEVICE, torch.bfloat16)
    return torch.compile(plain, backend=ours.backend(algo={"forward": name}, **options))


def last(*shape):
    values = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
    return values.movedim(1, -1).contiguous().movedim(-1, 1)


def exact(plain, *inputs):
    with torch.no_grad():
        results = plain.double()(*(each.double() for each in inputs))
    plain.bfloat16()
    return [each.bfloat16() for each in results]


def kinds(ops):
    return {type(op) for op in ops}


def picture_block():
    def block(x, first, norm, second, last_norm, third):
        y = first(F.silu(F.group_norm(x, 4)))
        y = second(F.silu(norm(y))) + x
        return (third(F.silu(last_norm(y))),)

    layers = [nn.Conv2d(C, C, 3, padding=1) for _ in range(3)]
    norms = [nn.GroupNorm(4, C) for _ in range(2)]
    for each in (parameter for norm in norms for parameter in norm.parameters()):
        each.data.uniform_(0.5, 1.5)
    return Module(block, layers[0], norms[0], layers[1], norms[1], layers[2])


@pytest.mark.inductor
def test_it_does_the_group_norm_before_it_and_the_statistics_after_it(rig):
    plain = picture_block()
    model = compiled(plain, "winograd4x4s1")
    for batch in (2, 3):
        x = last(batch, C, 9, 10) + 20
        expected = exact(plain, x)
        with torch.no_grad():
            check_also_without_cudnn(lambda x=x: model(x), expected, "bfloat16")
    first, second, third = (each.fusion for each in rig.ran[-3:])
    assert kinds(first.load) == {Centre, PlaneScale, Preactivation}
    assert (
        kinds(second.load) == kinds(third.load) == {Centre, PlaneScale, PlaneShift, Preactivation}
    )
    assert {Residual, Statistics} <= kinds(second.store)
    assert "winograd4x4s1 with the norm before it" in ours.report(model)


@pytest.mark.inductor
def test_in_training_only_the_forward_pass_is_transformed(rig):
    plain = nn.Sequential(nn.GroupNorm(4, C), nn.SiLU(), nn.Conv2d(C, C, 3, padding=1))
    model, x = compiled(plain, "winograd4x4s1"), last(2, C, 9, 10).requires_grad_()
    assert_all_near(step(model, x), step(plain, x), "bfloat16")
    winograds = [line for line in ours.report(model).splitlines() if "winograd" in line]
    assert ["forward:" in line for line in winograds] == [True]


class Causal(nn.Module):
    """As in Wan's decoder."""

    def __init__(self):
        super().__init__()
        self.gamma, self.conv = nn.Parameter(torch.rand(C, 1, 1, 1) + 0.5), nn.Conv3d(C, C, 3)

    def forward(self, x, history):
        y = F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * C**0.5 * self.gamma + 0.0)
        whole = F.pad(torch.cat([history, y], 2), (1, 1, 1, 1, 2 - history.shape[2], 0))
        return self.conv(whole) + x, y[:, :, -2:].clone()


@pytest.mark.inductor
@pytest.mark.parametrize(("frames", "earlier"), [(4, 2), (3, 1), (1, 2)])
def test_it_reads_a_history_where_it_lies(rig, frames, earlier):
    plain = Causal()
    model, inputs = (
        compiled(plain, "winograd1x4x4s1"),
        [last(2, C, n, 5, 6) for n in (frames, earlier)],
    )
    inputs[0][0, 1, 0, 0, 0] = inputs[1][1, 0, -1, -1, -1] = torch.nan
    expected = [each.nan_to_num(9) for each in exact(plain, *inputs)]
    with torch.no_grad():
        _, (code,) = run_and_get_code(model, *inputs)
        check_also_without_cudnn(
            lambda: [each.nan_to_num(9) for each in model(*inputs)], expected, "bfloat16"
        )
    (fusion,) = {each.fusion for each in rig.ran}
    assert kinds(fusion.load) == {History, PixelScale, PlaneScale, Preactivation}
    assert not re.search(rf"empty_strided_\w+\(\(2, {C}, {frames + earlier}, ", code)
