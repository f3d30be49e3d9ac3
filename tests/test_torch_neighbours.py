"""The back end hands a pass the work of the layers around it, and leaves what only looks like that.

Without a GPU no kernel absorbs these ops, so there they run in kernels of their own.
"""

import pytest
from on_graphs import Graph, tensors
from on_torch import F, assert_all_near, nn, step, torch
from test_torch_surroundings import Module, compiled, last, rules_of
from torch._inductor.utils import run_and_get_code

from cudnn_select.fusion import Gain, Gate, OutputPitch, Pitch, Residual, Shortcut, Statistics
from cudnn_select.interop.torch.compiler import epilogues, plan
from cudnn_select.interop.torch.compiler.rules import concatenation

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]


@pytest.fixture(autouse=True)
def extras_win(monkeypatch):
    def saving(decision, plain=plan._saving):
        return decision.site.extra in tuple(decision.task.fusion), *plain(decision)

    monkeypatch.setattr(epilogues, "is_absorbed", lambda site, op: True)
    monkeypatch.setattr(plan, "_saving", saving)


def conv(c=8, k=8, **options):
    return nn.Conv2d(c, k, 3, padding=1, **options).to(memory_format=torch.channels_last)


def having(rig, kind):
    return [p.fusion.get(kind) for p in rig.ran if kind in p.fusion]


def check_also_without_cudnn(run, expected, precision):
    """PyTorch's operators then run inside ours."""
    assert_all_near(run(), expected, precision)
    with torch.backends.cudnn.flags(enabled=False):
        assert_all_near(run(), expected, precision)


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("norm", "pooled"),
    [(nn.GroupNorm(2, 8), False), (nn.InstanceNorm2d(8), False), (nn.BatchNorm2d(8), True)],
    ids=["group", "instance", "batch"],
)
def test_a_norm_takes_its_statistics_from_the_pass(rig, norm, pooled):
    plain = nn.Sequential(conv(), norm, nn.SiLU(), conv())
    model, x = compiled(plain), last(2, 8, 9, 10, grad=True)
    actual, codes = run_and_get_code(step, model, x, autocast=torch.bfloat16)
    assert_all_near(actual[:3], step(plain, x, autocast=torch.bfloat16)[:3], "bfloat16")
    assert_all_near(list(model.buffers()), list(plain.buffers()), "bfloat16")
    assert having(rig, Statistics) == [Statistics(pooled)]
    assert not pooled or "welford" not in codes[0].lower()


@pytest.mark.inductor
def test_statistics_hold_under_an_offset_at_any_batch(rig):
    def block(x, layer, norm):
        y = layer(x) + x
        return norm(y), y

    plain = Module(block, conv(), nn.GroupNorm(4, 8)).half()
    plain.layers[0].bias.data += 500
    model = compiled(plain)
    for batch in (2, 3):
        x = last(batch, 8, 9, 10).half()
        with torch.no_grad():
            _, y = model(x)
            due = F.group_norm(y.double(), 4).half(), y
            check_also_without_cudnn(lambda x=x: model(x)[1:], due[1:], "float16")
            assert_all_near(model(x), due, "float16")
    assert len(having(rig, Statistics)) == 6


@pytest.mark.inductor
@pytest.mark.parametrize("axes", [(2, 3), (0, -1, -2)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_statistics_that_are_returned_keep_their_shape_and_their_nan(rig, axes, keepdim):
    def moments(x, layer):
        y = layer(x)
        return y, *torch.var_mean(y.float(), axes, correction=0, keepdim=keepdim)

    x = last(3, 8, 5, 6).half()
    plain = Module(moments, conv()).half()
    plain.layers[0].bias.data[2] = torch.nan
    model = compiled(plain)
    for enabled in (True, False):
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=enabled):
            y, *actual = model(x)
        due = torch.var_mean(y.float(), axes, correction=0, keepdim=keepdim)
        torch.testing.assert_close(actual, due, equal_nan=True, atol=1e-3, rtol=1e-3)
    assert having(rig, Statistics) == [Statistics(0 in axes)]


@pytest.mark.parametrize(
    "function",
    [
        lambda y: torch.var_mean(y.float(), (2, 3), correction=1),
        lambda y: torch.var_mean(y.float(), (1, 2, 3), correction=0),
        lambda y: torch.var_mean(y.float(), (0, 3), correction=0),
        lambda y: torch.var_mean(y.double(), (2, 3), correction=0),
        lambda y: torch.var_mean(y[:1].float(), (2, 3), correction=0),
    ],
    ids=["unbiased", "over channels", "over rows", "float64", "of a part"],
)
def test_other_statistics_are_left_alone(function):
    inputs = tensors((2, 8, 6, 6), (8, 8, 3, 3), dtype=torch.bfloat16)
    inputs = [each.contiguous(memory_format=torch.channels_last) for each in inputs]
    (task,) = Graph(lambda x, w: function(F.conv2d(x, w)), inputs).tasks
    assert Statistics not in task.fusion


@pytest.mark.inductor
def test_a_batch_norm_in_float16_is_a_gain_and_leaves_the_weights_their_range(rig):
    layers = [each for _ in range(2) for each in (conv(bias=False), nn.BatchNorm2d(8), nn.SiLU())]
    plain = nn.Sequential(*layers).half().eval()
    plain[0].weight.data *= 2e4
    plain[1].weight.data *= 200
    plain[1].running_mean.normal_()
    x, model = last(2, 8, 9, 10).half() / 2e4, compiled(plain)
    with torch.no_grad():
        check_also_without_cudnn(lambda: step(model, x), step(plain, x), "float16")
    assert [(Gain in p.fusion, p.fusion.activation.name) for p in rig.ran] == [(True, "silu")] * 2


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("activation", "gate"),
    [(nn.ReLU(True), Gate()), (nn.LeakyReLU(0.2, True), Gate(True, 0.2))],
    ids=["relu", "leaky"],
)
def test_backward_data_takes_the_activations_gradient(rig, activation, gate):
    plain, x = nn.Sequential(conv(), activation, conv()), last(2, 8, 9, 10, grad=True)
    model = compiled(plain)
    assert_all_near(step(model, x), expected := step(plain, x))
    assert having(rig, Gate) == [gate]
    check_also_without_cudnn(lambda: step(model, x), expected, "float32")


@pytest.mark.parametrize(
    ("function", "is_taken"),
    [
        (lambda g, y: torch.where(y <= 0, g.new_zeros(()), g), True),
        (lambda g, y: torch.where(y > 0, g, g * 0.1), True),
        (lambda g, y: torch.where(y < 0, g.new_zeros(()), g), False),
        (lambda g, y: torch.where(y <= 1, g.new_zeros(()), g), False),
        (lambda g, y: torch.where(y <= 0, g.new_ones(()), g), False),
        (lambda g, y: torch.where(y > 0, g * 0.1, g), False),
        (lambda g, y: torch.where(y > 0, g, g * y), False),
        (lambda g, y: torch.where(y[:1] > 0, g, g * 0.1), False),
        (lambda g, y: torch.where(g > 0, g, g * 0.1), False),
        (lambda g, y: (torch.where(y > 0, g, g * 0.1), g), False),
    ],
)
def test_only_a_relus_gradient_is_a_gate(function, is_taken):
    def backward(dy, y, w):
        geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
        found = torch.ops.aten.convolution_backward(dy, y, w, None, *geometry, [True, False, False])
        return function(found[0], y)

    inputs = tensors((2, 8, 6, 6), (2, 8, 6, 6), (8, 8, 3, 3))
    inputs = [each.contiguous(memory_format=torch.channels_last) for each in inputs]
    (task,) = Graph(backward, inputs).tasks
    assert (Gate in task.fusion) == is_taken


@pytest.mark.inductor
def test_a_chain_of_blocks_hands_on_its_residuals_and_statistics(rig):
    def blocks(x, norm, *layers):
        x = x * 2
        for layer in layers:
            x = (x + layer(F.silu(norm(x)))) / 1.0
        return norm(x)

    plain = Module(blocks, nn.GroupNorm(2, 8), conv(), conv(), conv()).bfloat16()
    x = last(2, 8, 9, 10).bfloat16()
    with torch.no_grad():
        assert_all_near(step(compiled(plain), x), step(plain, x), "bfloat16")
    fused = [Residual in p.fusion and Statistics in p.fusion for p in rig.ran]
    assert fused == [False, True, True]


@pytest.mark.inductor
def test_a_shortcut_is_added_after_the_activation(rig):
    def blocks(x, *layers):
        for layer in layers:
            x = F.silu(layer(x)) + x
        return x

    plain, x = Module(blocks, conv(), conv()), last(2, 8, 5, 6)
    model = compiled(plain)
    with torch.no_grad():
        check_also_without_cudnn(lambda: step(model, x), step(plain, x), "float32")
    assert having(rig, Shortcut) == [Shortcut()] * 2


@pytest.mark.parametrize(
    ("function", "is_taken"),
    [
        (lambda y, x: x + y, True),
        (lambda y, x: y + y, False),
        (lambda y, x: y + x[:1], False),
        (lambda y, x: y - x, False),
        (lambda y, x: torch.add(y, x, alpha=2), False),
        (lambda y, x: y + x.double(), False),
        (lambda y, x: (y + x, y), False),
    ],
)
def test_only_a_plain_addition_is_a_shortcut(function, is_taken):
    inputs = tensors((2, 8, 6, 6), (8, 8, 1, 1), dtype=torch.float32)
    inputs = [each.contiguous(memory_format=torch.channels_last) for each in inputs]
    (task,) = Graph(lambda x, w: function(F.conv2d(x, w).relu(), x), inputs).tasks
    assert (Shortcut in task.fusion) == is_taken


def dense_block(x, *layers):
    parts = [x]
    for layer in layers[:-1]:
        parts.append(F.leaky_relu(layer(torch.cat(parts, 1) if parts[1:] else x), 0.2))
    return layers[-1](torch.cat(parts, 1))


@pytest.mark.inductor
@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_dense_block_is_written_in_place(rig, shares, dynamic):
    rig.wins = lambda p: shares or Pitch not in p.fusion
    plain = Module(dense_block, conv(16), conv(24), conv(32), conv(40))
    model, x = compiled(plain, dynamic=dynamic), last(2, 16, 5, 6)
    with torch.no_grad():
        check_also_without_cudnn(lambda: step(model, x), step(plain, x), "float32")
    assert having(rig, OutputPitch) == [OutputPitch(40)] * 3
    assert rules_of(model).count(concatenation.WRITTEN) == 3


@pytest.mark.inductor
def test_two_branches_meet_with_no_kernel_of_inductors(rig):
    def joined(x, left, right, both):
        return both(torch.cat([right(x).relu(), F.silu(left(x))][::-1], 1)).relu()

    plain, x = Module(joined, conv(), conv(k=16), conv(24)), last(2, 8, 5, 6)
    with torch.no_grad():
        actual, (code,) = run_and_get_code(step, compiled(plain), x)
        assert_all_near(actual, step(plain, x))
    assert having(rig, OutputPitch) == [OutputPitch(24)] * 2
    assert "_fused_" not in code


@pytest.mark.inductor
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, both: both(torch.cat([y, x, y], 1)),
        lambda x, y, both: both(torch.cat([y, x, x], 1)) * both(torch.cat([x, x, y], 1)).sin(),
        lambda x, y, both: both(torch.cat([x, inner := torch.cat([x, y], 1)], 1)) + inner.sum(),
    ],
    ids=["twice", "in two", "nested"],
)
def test_a_part_that_is_joined_again_is_copied_from_its_first_place(rig, function):
    plain = Module(lambda x, first, both: function(x, first(x).relu(), both), conv(), conv(24))
    x = last(2, 8, 5, 6)
    with torch.no_grad():
        assert_all_near(step(compiled(plain), x), step(plain, x))
    assert OutputPitch(24) in having(rig, OutputPitch)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, x, w: (F.conv2d(torch.cat([y, x], 1), w), y),
        lambda y, x, w: torch.cat([y, x], 1),
        lambda y, x, w: F.conv2d(torch.cat([x[:, :4], y, x[:, 4:]], 1), w),
        lambda y, x, w: F.conv2d(torch.cat([y, x], 2), w[:, :8]),
    ],
    ids=["the part is kept", "the whole is kept", "unaligned", "along rows"],
)
def test_other_concatenations_are_not_written_into(function):
    inputs = tensors((2, 8, 6, 6), (8, 8, 1, 1), (8, 16, 1, 1))
    inputs = [each.contiguous(memory_format=torch.channels_last) for each in inputs]
    found = Graph(lambda x, v, w: function(F.conv2d(x, v), x, w), inputs).tasks
    assert found
    assert not any(OutputPitch in task.fusion for task in found)
