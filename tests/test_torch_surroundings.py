"""What surrounds a convolution, through Inductor itself."""

import copy
import re

import pytest
from on_graphs import Graph, tensors
from on_torch import DEVICE, QUICK, F, assert_all_near, forget, nn, ours, random, step, torch
from reference import flags
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from cudnn_select import Cache
from cudnn_select.fusion import Pitch
from cudnn_select.interop.torch.compiler.rules import (
    borders,
    concatenation,
    norms,
    padding,
    reflections,
    taps,
    upsampling,
)

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]

ORDERS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Module(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def compiled(plain, policy=None, **options):
    back_end = ours.backend(**QUICK | (policy or {}))
    return torch.compile(copy.deepcopy(plain.to(DEVICE)), backend=back_end, **options)


def last(*shape, grad=False):
    x = random(*shape, dtype=torch.float32, grad=False)
    return x.contiguous(memory_format=ORDERS[x.dim()]).requires_grad_(grad)


def rules_of(model):
    return [row.remark for row in ours.decisions(model) if row.runs == "rule" for _ in row.layers]


def decoder():
    return nn.Sequential(
        nn.Upsample(scale_factor=2.0),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.GroupNorm(4, 16),
        nn.SiLU(),
        nn.ZeroPad2d(1),
        nn.Conv2d(16, 8, 3),
    ).to(memory_format=torch.channels_last)


@pytest.mark.inductor
@pytest.mark.parametrize("wins", [True, False])
def test_a_decoder_trains_and_is_served_from_inductors_cache(rig, tmp_path, wins):
    plain, x, rig.wins = decoder(), last(2, 8, 5, 6, grad=True), lambda p: wins
    for hits in (0, 1):
        forget()
        counters.clear()
        rig.ran.clear()
        model = compiled(plain, {"cache": Cache(tmp_path)})
        results = [step(each, x, autocast=torch.bfloat16) for each in (model, plain)]
        assert_all_near(*results, "bfloat16")
        assert results[0][0].stride() == results[1][0].stride()
        assert rules_of(model) == [upsampling.NAME, norms.NAME, padding.NAME]
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
        assert [p.kernel for p in rig.ran[:2]] == ([(4, 4), (3, 3)] if wins else [])


@pytest.mark.inductor
def test_a_relu_does_not_hide_what_summed_taps_make_of_an_inf():
    plain, x = nn.Sequential(*decoder()[:2], nn.ReLU()), last(1, 8, 5, 6)
    x[0, 3, 2, 2] = torch.inf
    model = compiled(plain)
    with torch.no_grad():
        actual, expected = model(x), plain.cpu().double()(x.cpu().double())
    torch.testing.assert_close(actual.cpu(), expected.float(), equal_nan=True)
    assert rules_of(model) == [upsampling.NAME]


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("function", "pad"),
    [
        (lambda x, conv: F.silu(conv(x)[..., : x.shape[-1]]), 3),
        (lambda x, conv: F.silu(conv(F.pad(x, (3, 0)))), 0),
    ],
    ids=["sliced", "padded"],
)
def test_a_causal_layer_is_one_launch_at_every_length(rig, function, pad):
    plain = Module(function, nn.Conv1d(4, 4, 4, padding=pad, groups=4))
    model = compiled(plain, dynamic=True)
    for length in (16, 23):
        rig.ran.clear()
        x = random(2, 4, length, dtype=torch.float32, grad=False)
        with torch.no_grad():
            assert_all_near(step(model, x), step(plain, x))
        assert [(p.padding, flags(p).activation) for p in rig.ran] == [(((3, 0),), "silu")]
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        assert_all_near(step(model, x), step(plain, x))
    assert rules_of(model) == [borders.NAME]


def padded_and_kept(x, w):
    padded = F.pad(x, (1, 0))
    return F.conv2d(padded, w).sum() + padded.sum()


def sliced_and_kept(x, w):
    y = F.conv2d(x, w, padding=2)
    return y[..., :-1].sum() + y.sum()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: F.conv2d(F.pad(x, (0, 1, 0, 1)), w, stride=2), ((0, 1), (0, 1))),
        (lambda x, w: F.conv2d(x, w, padding=2)[..., 1:, :-2], ((1, 2), (2, 0))),
        (lambda x, w: F.conv2d(x, w, stride=2, padding=2)[..., 1:], ((2, 2), (0, 2))),
        (lambda x, w: F.conv2d(F.pad(x, (2, 0)), w, padding=1)[..., :-1], ((1, 1), (3, 0))),
        (lambda x, w: F.conv2d(x, w, padding=1)[..., :-2], (1, 1)),  # it cuts off pixels
        (lambda x, w: F.conv2d(x, w, padding=2)[..., ::2], (2, 2)),
        (lambda x, w: F.conv2d(x, w, padding=2)[:, 1:], (2, 2)),
        (lambda x, w: F.conv2d(F.pad(x, (1, 0), value=2), w), (0, 0)),
        (lambda x, w: F.conv2d(F.pad(x, (1, -1)), w), (0, 0)),
        (lambda x, w: F.conv_transpose2d(x, w, padding=1)[..., :-1], (1, 1)),
        (padded_and_kept, (0, 0)),
        (sliced_and_kept, (2, 2)),
    ],
)
def test_which_borders_join(function, expected):
    inputs = tensors((2, 4, 6, 7), (4, 4, 3, 3))
    graph = Graph(function, inputs)
    assert [task.spec.padding for task in graph.tasks] == [expected]
    torch.testing.assert_close(graph(*inputs), function(*inputs))


def dense_block(x, *convs):
    parts = [x]
    for conv in convs:
        parts.append(F.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
    return parts[-1] * 0.2 + x, parts[1] + 1


def nested_block(x, *convs):
    for conv in convs:
        x = torch.cat([x, conv(x).relu()], 1)
    return (x.mean(1),)


def growing(function):
    widths = (8, 8), (16, 8), (24, 8), (32, 8)
    convs = (nn.Conv2d(c, k, 3, padding=1) for c, k in widths)
    return Module(function, *convs).to(memory_format=torch.channels_last)


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("function", "loses", "pitches"),
    [
        (dense_block, 0, [None, 32, 32, None]),
        (dense_block, 16, [None, 32, None]),
        (nested_block, 0, [None, 40, 40, 40]),
    ],
)
def test_a_dense_block_shares_one_buffer(rig, function, loses, pitches):
    plain, rig.wins = growing(function), lambda p: p.c != loses
    model = compiled(plain, dynamic=bool(loses))
    for shape in ((2, 8, 6, 5), (3, 8, 7, 9))[: 2 if loses else 1]:
        rig.ran.clear()
        with torch.no_grad():
            assert_all_near(model(last(*shape)), plain(last(*shape)))
        assert [getattr(p.fusion.get(Pitch), "channels", None) for p in rig.ran] == pitches
    assert rules_of(model) == [concatenation.SHARED] * sum(map(bool, pitches))


@pytest.mark.inductor
def test_a_layer_that_loses_on_a_slice_reads_its_own_concatenation(rig):
    plain, rig.wins = growing(dense_block), lambda p: Pitch not in p.fusion
    model, x = compiled(plain), last(2, 8, 6, 5)
    with torch.no_grad():
        assert_all_near(model(x), plain(x))
    assert [Pitch in p.fusion for p in rig.ran] == [False] * 4
    assert not rules_of(model)


@pytest.mark.inductor
def test_a_concatenation_that_is_saved_for_the_backward_pass_is_not_shared(rig):
    plain, x = growing(lambda *given: dense_block(*given)[0]), last(2, 8, 6, 5, grad=True)
    assert_all_near(step(compiled(plain), x), step(plain, x))
    assert len(rig.ran) == 12
    assert not any(Pitch in p.fusion for p in rig.ran)


def video_block(x, history, first, second):
    x = F.silu(F.normalize(first(F.pad(x[:, :, :1], (1, 1, 1, 1, 2, 0))) + x, dim=1))
    kept = x[:, :, -2:].clone()
    return second(F.pad(torch.cat([history, x], 2), (1, 1, 1, 1))), kept


@pytest.mark.inductor
@pytest.mark.parametrize("wins", [True, False])
def test_frames_are_written_behind_their_history(rig, wins):
    plain = Module(video_block, nn.Conv3d(8, 8, 3), nn.Conv3d(8, 4, 3))
    model, rig.wins = compiled(plain.to(memory_format=ORDERS[5])), lambda p: wins
    inputs = last(1, 8, 3, 5, 4), last(1, 8, 2, 5, 4)
    with torch.no_grad():
        actual, expected = model(*inputs), plain(*inputs)
    assert_all_near(actual, expected)
    assert [each.stride()[1:] for each in actual] == [each.stride()[1:] for each in expected]
    assert [p.kernel for p in rig.ran] == ([(3, 3), (3, 3, 3)] if wins else [])
    assert rules_of(model) == [taps.NAME, padding.NAME, concatenation.HISTORY]


def between_two_layers(function, rank=3):
    layer = (nn.Conv2d, nn.Conv3d)[rank - 2]
    plain = Module(lambda x, a, b: b(function(a(x))), layer(16, 16, 1), layer(16, 4, 3))
    return plain.to(memory_format=ORDERS[rank + 2])


def allocated(code, channels=16):
    """The sizes of the whole tensors that Inductor's code makes."""
    shapes = re.findall(rf"empty_strided_\w+\(\(1, {channels}, ([\d, ]+)\)", code)
    sizes = [tuple(map(int, each.split(", "))) for each in shapes]
    return [each for each in sizes if min(each) > 1]


@pytest.mark.inductor
@pytest.mark.parametrize(("mode", "rank"), [("reflect", 3), ("replicate", 2)])
def test_a_border_is_written_once(mode, rank):
    def bordered(x):
        return F.pad(F.silu(F.group_norm(x, 2)), (2, 1, 1, 1, 2, 0)[: 2 * rank], mode)

    plain, x = between_two_layers(bordered, rank), last(1, 16, *(5, 9, 11)[-rank:], grad=True)
    model = compiled(plain)
    with torch.no_grad():
        actual, (code,) = run_and_get_code(model, x)
        assert_all_near([actual], [plain(x)])
    assert [each for each in allocated(code) if each != x.shape[2:]] == [(7, 11, 14)[-rank:]]
    assert reflections.NAME in rules_of(model)
    if rank == 3:
        assert_all_near(step(model, x), step(plain, x))


def test_a_border_that_is_also_read_halfway_stays():
    gather = torch.ops.aten._unsafe_index.Tensor

    def halfway(x, w):
        backwards = 4 - torch.arange(5, device=DEVICE)
        rows = gather(x, [None, None, backwards])
        return F.conv2d(gather(rows, [None, None, None, backwards]), w), rows

    graph = Graph(halfway, tensors((2, 8, 5, 5), (8, 8, 3, 3)))
    assert len(graph.tasks) == 1
    assert len(graph.module.graph.find_nodes(op="call_function", target=gather)) == 2


@pytest.mark.inductor
def test_a_border_that_is_returned_keeps_its_strides_at_every_size():
    def returned(x, layer):
        padded = F.pad(x.sin(), (1, 2, 2, 1), "reflect")
        return layer(padded), padded

    plain = Module(returned, nn.Conv2d(8, 4, 3))
    model, theirs = compiled(plain, dynamic=True), torch.compile(plain, dynamic=True)
    for x in (last(2, 8, 6, 5), last(3, 8, 7, 9)):
        with torch.no_grad():
            actual, expected = model(x), theirs(x)
        assert_all_near(actual, expected)
        assert actual[1].stride() == expected[1].stride()
    assert rules_of(model) == [reflections.NAME]


@pytest.mark.inductor
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.normalize(x, dim=1),
        lambda x: F.layer_norm(x.movedim(1, -1), (16,)).movedim(-1, 1),
    ],
    ids=["rms", "layer"],
)
def test_a_norm_across_channels_is_one_kernel(norm):
    plain = between_two_layers(lambda x: F.pad(F.silu(norm(x)), (1, 1) * 3))
    x = last(1, 16, 5, 9, 11)
    with torch.no_grad():
        actual, (code,) = run_and_get_code(compiled(plain), x)
        assert_all_near([actual], [plain(x)])
    _, between, _ = code.split("extern_kernels.cudnn_select(")
    assert len(re.findall(r"^ +(cpp|triton)_\w*fused", between, re.MULTILINE)) == 1


@pytest.mark.inductor
def test_the_gradient_of_an_upsampling_is_scattered_into_channels_last(rig):
    upsample = nn.Upsample(scale_factor=2.0, mode="trilinear")
    plain = nn.Sequential(nn.Conv3d(8, 8, 1), upsample, nn.Conv3d(8, 8, 3))
    model, x = compiled(plain), random(1, 8, 3, 4, 5, dtype=torch.float32)
    actual, codes = run_and_get_code(step, model, x, autocast=torch.bfloat16)
    assert_all_near(actual, step(plain, x, autocast=torch.bfloat16), "bfloat16")
    assert all(p.channels_last for p in rig.ran)
    assert "((1, 8, 3, 4, 5), (480, 1, 160, 40, 8), torch.float32)" in codes[-1]
    assert "((1, 8, 3, 4, 5), (480, 60, 20, 5, 1), torch.float32)" not in codes[-1]


def test_a_reader_that_needs_its_own_order_is_priced():
    def unread(x, w):
        return F.conv1d(F.conv1d(x, w), w[:1])

    def read(x, w):
        y = F.conv1d(x, w)
        return F.conv1d(y, w[:1]), y.cumsum(2)

    def times(task):
        return (100, 10), (60 if task.spec.channels_last else 95, 10)

    inputs = tensors((1, 16, 2**21), (16, 16, 3), dtype=torch.bfloat16)
    graphs = [Graph(function, inputs, times) for function in (unread, read)]
    assert [graph.tasks[0].spec.channels_last for graph in graphs] == [True, False]


@pytest.mark.inductor
def test_a_short_batch_keeps_channels_last_and_leaves_the_full_one_its_graph(rig):
    plain = nn.Sequential(nn.Conv2d(8, 72, 3), nn.Softplus(), nn.Conv2d(72, 8, 1))
    model, graphs = compiled(plain), []
    for batch in (4, 3, 4, 2):
        rig.ran.clear()
        x = random(batch, 8, 7, 6, dtype=torch.float32)
        actual = step(model, x, autocast=torch.bfloat16)
        assert_all_near(actual, step(plain, x, autocast=torch.bfloat16), "bfloat16")
        assert [p.channels_last for p in rig.ran] == [True] * 6
        graphs.append(type(actual[0].grad_fn))
    assert len(rig.races) == 6
    assert graphs[0] is graphs[2] is not graphs[1] is graphs[3]
