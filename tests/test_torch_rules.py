"""What the rules on Dynamo's graph match and refuse. The graph is then run as it is."""

import pytest
from on_torch import DEVICE, F, assert_all_near, nn, random, torch

from cudnn_select.interop.torch.compiler import rules
from cudnn_select.interop.torch.compiler.rules import norms, padding, taps, upsampling
from cudnn_select.interop.torch.task import Settings

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]

CONV = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class Restated:
    def __init__(self, function, strict_nan=True, **options):
        def back_end(module, inputs):
            self.names += [r.remark for r in rules.apply(module, Settings(strict_nan=strict_nan))]
            return module

        torch.compiler.reset()
        self.names, self.plain = [], function
        self.compiled = torch.compile(function, backend=back_end, fullgraph=True, **options)

    def check(self, *inputs, precision="float64"):
        """The result, its strides and the gradients. Gives the rules that applied."""
        sides = []
        for function in (self.compiled, self.plain):
            y, leaves = function(*inputs), [each for each in inputs if each.requires_grad]
            sides.append([y, *(torch.autograd.grad(y, leaves, y.detach().sin()) if leaves else ())])
        assert_all_near(*sides, precision)
        assert sides[0][0].stride() == sides[1][0].stride()
        return self.names


def layer(rank, size, kernel, c=8, k=8, groups=1, **options):
    size, kernel = ((each,) * rank if isinstance(each, int) else each for each in (size, kernel))
    shapes = (2, c, *size), (k, c // groups, *kernel), (k,)
    return [random(*shape, **options) for shape in shapes]


def assert_same_kinds(actual, expected):
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(actual), kind(expected))


@pytest.mark.parametrize(
    ("factors", "kernel", "pad", "mode", "groups"),
    [
        ((2,), 3, 1, "nearest", 1),
        ((4,), 7, "same", "nearest", 1),
        ((2, 2), 3, 1, "nearest-exact", 2),
        ((3, 2), (3, 5), (0, 4), "nearest", 1),
        ((1, 2, 2), 3, 1, "nearest", 1),
        ((2, 2, 2), 3, "valid", "nearest-exact", 1),
    ],
)
def test_upsampling(factors, kernel, pad, mode, groups):
    def function(x, w, bias):
        large = F.interpolate(x, scale_factor=tuple(map(float, factors)), mode=mode)
        return CONV[len(factors)](large, w, bias, padding=pad, groups=groups)

    inputs = layer(len(factors), 5, kernel, 8 * groups, 9 * groups, groups)
    assert Restated(function).check(*inputs) == [upsampling.NAME]


def doubled(x):
    return F.interpolate(x, scale_factor=2.0)


def changed_meanwhile(x, w, bias):
    x = x * 1
    large = doubled(x)
    x.mul_(2)
    return F.conv2d(large, w, bias, padding=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.conv2d(F.interpolate(x, (2 * x.shape[2], 3 * x.shape[3])), w, b),
        lambda x, w, b: F.conv2d(x.repeat_interleave(2, 2).repeat_interleave(2, dim=-1), w, b),
        lambda x, w, b: F.conv2d(F.pad(doubled(x), (1, 1, 1, 1)), w) + b[0],
        lambda x, w, b: F.conv2d(F.pad(x.repeat_interleave(3, 3), (1, 1, 2, 0)), w, b),
        lambda x, w, b: F.conv2d(doubled(x.float()).type_as(x), w, b, padding=1),
        changed_meanwhile,
    ],
)
def test_upsampling_as_models_write_it(function):
    assert Restated(function).check(*layer(2, 5, 3), precision="float32") == [upsampling.NAME]


def read_twice(x, w, bias):
    large = doubled(x)
    return F.conv2d(large, w, bias, padding=1) + large


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.conv2d(F.interpolate(x, scale_factor=2.0, mode="bilinear"), w, b),
        lambda x, w, b: F.conv2d(F.interpolate(x, scale_factor=2.1), w, b),  # also 10 pixels
        lambda x, w, b: F.conv2d(F.interpolate(x, size=(11, 10)), w, b),
        lambda x, w, b: F.conv2d(doubled(x), w, b, stride=2),
        lambda x, w, b: F.conv2d(doubled(x), w, b, dilation=2),
        lambda x, w, b: F.conv2d(doubled(x), w, b, padding=3),
        lambda x, w, b: F.conv2d(doubled(x), w[..., :1, :1], b),
        lambda x, w, b: F.conv2d(doubled(x), w[:3], b[:3]),
        lambda x, w, b: F.conv2d(doubled(x).relu_(), w, b),
        lambda x, w, b: F.conv2d(F.pad(doubled(x), (1, 0, 1, 0)), w, b),
        lambda x, w, b: F.conv2d(F.pad(doubled(x), (1, 1, 1, 1), "reflect"), w, b),
        lambda x, w, b: F.conv2d(x[:, :4].repeat_interleave(2, 1), w, b),
        lambda x, w, b: F.conv_transpose2d(doubled(x), w, b),
        lambda x, w, b: torch.vmap(lambda one: F.conv2d(doubled(one[None]), w, b))(x),
        read_twice,
    ],
)
def test_what_upsampling_refuses(function):
    assert Restated(function).check(*layer(2, 5, 3)) == []


def upsampled(x, w, bias):
    return F.conv2d(doubled(x), w, bias, padding=1, groups=x.shape[1] // w.shape[1])


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_summed_taps_keep_each_nan_and_inf_as_it_is(groups, order):
    x, w, bias = layer(2, 7, 3, 16, 16, groups, grad=False)
    x[0, 1, 0, 0], x[0, 9, 4, 5], x[1, 3, 6, 2] = torch.inf, -torch.inf, torch.nan
    x[1, 12, 2, 2] = x[1, 13, 2, 3] = torch.inf
    w[0], w[1, 1, 1] = w[0].abs(), 0
    x = x.contiguous(memory_format=order)
    with torch.backends.cudnn.flags(enabled=False):
        expected = upsampled(x, w, bias)
    assert_same_kinds(Restated(upsampled).compiled(x, w, bias), expected)
    careless = Restated(upsampled, strict_nan=False).compiled(x, w, bias)
    assert careless.isnan().sum() < expected.isnan().sum()


def test_summed_taps_do_not_leave_float16():
    x, w, bias = layer(2, 4, 3, grad=False)
    x, w[0] = x * 1e-3, 5e4
    restated = Restated(upsampled)
    actual = restated.compiled(x.half(), w.half(), bias.half())
    assert_all_near([actual.double()], [upsampled(x, w, bias)], "float16")
    assert restated.names == [upsampling.NAME]


def test_a_thin_layer_is_not_restated_while_tf32_is_on(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    inputs = layer(2, 4, 3, dtype=torch.float32)
    assert Restated(upsampled).check(*inputs, precision="tf32") == []


@pytest.mark.parametrize(
    ("amounts", "options", "applies"),
    [
        ((1, 1, 2, 2), {}, True),
        ((1, 2), {"value": 0.0}, True),
        ((1, 1, 2, 0, 0, 0), {}, True),
        ((1, 0, 1, 0), {}, False),  # borders.py takes that
        ((1, 1, 1, 1), {"value": 1.0}, False),
        ((1, 1, 1, 1), {"mode": "replicate"}, False),
        ((1, 1, -1, 1), {}, False),
        ((1, 1, 1, 1, 1, -1), {}, False),
    ],
)
def test_padding(amounts, options, applies):
    def function(x, w, bias):
        return F.conv2d(F.pad(x, amounts, **options), w, bias, (1, 2), (1, 0), (2, 1))

    assert Restated(function).check(*layer(2, 7, 3)) == [padding.NAME] * applies


def causal(x, w, bias):
    return F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0)), w, bias)


@pytest.mark.parametrize(("frames", "rule"), [(1, taps), (2, padding)])
def test_a_causal_kernel_on_one_frame(frames, rule):
    assert Restated(causal).check(*layer(3, (frames, 5, 4), 3)) == [rule.NAME]


@pytest.mark.parametrize(
    ("size", "options", "applies"),
    [
        (1, {"padding": 2}, True),
        (4, {"padding": 12, "dilation": 6}, True),
        (2, {"padding": 2, "stride": 2}, True),
        (7, {"padding": 12, "dilation": 6}, False),
        (1, {"padding": 4}, False),
        (1, {"padding": 7, "stride": 8}, False),
    ],
)
def test_taps_on_small_pictures(size, options, applies):
    restated = Restated(lambda x, w, bias: F.conv1d(x, w, bias, **options))
    assert restated.check(*layer(1, size, 5)) == [taps.NAME] * applies


def test_a_dropped_tap_that_is_not_finite_still_shows():
    x, w, bias = layer(3, (1, 5, 4), 3, grad=False)
    w[2, 0, 0, 1, 1] = torch.nan
    assert_same_kinds(Restated(causal).compiled(x, w, bias), causal(x, w, bias))


def normalising(norm):
    return lambda x, w, bias: norm(CONV[x.dim() - 2](x, w, padding=1), w.flatten()[: len(w)], bias)


@pytest.mark.parametrize(
    ("shape", "norm"),
    [
        ((70,), lambda y, g, b: F.group_norm(y, 4, g, b)),
        ((9, 8), lambda y, g, b: F.group_norm(y, 1, g, eps=0.1).view(2, -1) + b[0]),
        ((4, 5, 4), lambda y, g, b: F.instance_norm(y, weight=g, bias=b).relu_()),
        ((9, 8), lambda y, g, b: F.instance_norm(y) + b[0]),
    ],
)
def test_norms(shape, norm, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    inputs = layer(len(shape), shape, 3, k=72)
    assert Restated(normalising(norm)).check(*inputs) == [norms.NAME]


def test_what_norms_refuse(monkeypatch):
    plain = normalising(lambda y, g, b: F.group_norm(y, 2, g, b))
    assert Restated(plain).check(*layer(2, 9, 3)) == []  # nothing would go to channels last
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert Restated(plain).check(*layer(2, 4, 3)) == []
    assert Restated(lambda x: F.group_norm(x, 2)).check(random(2, 4, 9, 9)) == []
    tracking = nn.InstanceNorm2d(8, track_running_stats=True).to(DEVICE, torch.float64)
    assert Restated(normalising(lambda y, g, b: tracking(y) + b[0])).check(*layer(2, 9, 3)) == []
    assert tracking.running_mean.any()


def test_a_norm_is_exact_under_a_large_offset():
    x = (random(2, 8, 9, 9, grad=False) + 1e4).float().requires_grad_()
    sides = []
    for each, norm in (
        (x, lambda t: norms.group_norm(t, None, None, 2, 1e-5, torch.float32)),
        (x.double(), lambda t: F.group_norm(t, 2)),
    ):
        y = norm(each)
        sides.append([y.double(), torch.autograd.grad(y, x, x.detach().sin().to(y))[0]])
    assert_all_near(*sides, "tf32")  # the mean itself has only three decimals


class Decoder(nn.Sequential):
    def __init__(self):
        upsample, pad = nn.Upsample(scale_factor=2.0), nn.ZeroPad2d(1)
        convs = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 4, 3)
        super().__init__(upsample, convs[0], nn.GroupNorm(2, 8), nn.SiLU(), pad, convs[1])


def test_the_rules_hold_at_every_size(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model = Decoder().to(DEVICE, torch.float64)
    restated = Restated(lambda x: model(x), dynamic=True)
    restated.check(random(2, 8, 5, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        names = restated.check(random(3, 8, 7, 9))
    assert names[-3:] == [upsampling.NAME, norms.NAME, padding.NAME]
