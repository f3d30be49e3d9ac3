"""Converted layers that are made to run our passes, whatever the timing says."""

import copy
import gc
import weakref

import pytest
from on_torch import QUICK, assert_near, nn, ours, random, torch

prune = pytest.importorskip("torch.nn.utils.prune")

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("rig")]


def pair(layer):
    plain = layer.cuda()
    return ours.accelerate(copy.deepcopy(plain), **QUICK), plain


def forward(layer, x, precision="float16"):
    with torch.autocast("cuda", getattr(torch, precision), enabled=precision != "float64"):
        return layer(x)


def step(layer, x, precision="float16"):
    y = forward(layer, x, precision)
    leaves = [leaf for leaf in (x, *layer.parameters()) if leaf.requires_grad]
    return y, *torch.autograd.grad(y, leaves, torch.sin(y.detach()))


def assert_all_near(results, precision="float16"):
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_near(actual, expected, precision)


def is_fused(y):
    return type(y.grad_fn).__name__ == "_NodeBackward"


@pytest.mark.parametrize(
    ("make", "shape", "precision", "channels_last"),
    [
        (lambda: nn.Conv1d(4, 6, 3, groups=2), (2, 4, 9), "float16", False),
        (
            lambda: nn.Conv2d(3, 5, 3, padding=1, padding_mode="reflect"),
            (2, 3, 8, 9),
            "bfloat16",
            True,
        ),
        (lambda: nn.Conv2d(8, 8, 1, bias=False).half(), (2, 8, 5, 5), "float16", True),
        (lambda: nn.Conv3d(2, 3, 2).double(), (2, 2, 4, 4, 4), "float64", False),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (2, 4, 5, 4), "float16", True),
    ],
)
def test_a_fused_layer_matches_pytorch(make, shape, precision, channels_last):
    order = torch.channels_last if channels_last else torch.contiguous_format
    layers = pair(make().to(memory_format=order) if channels_last else make())
    x = random(*shape, dtype=layers[1].weight.dtype).contiguous(memory_format=order)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [step(layer, x, precision) for layer in layers]
        assert is_fused(results[0][0])
        assert results[0][0].stride() == results[1][0].stride()
        assert_all_near(results, precision)
        assert_all_near([step(layer, x.detach(), precision) for layer in layers], precision)
        with torch.inference_mode():
            assert_all_near([[forward(layer, x, precision)] for layer in layers], precision)


@pytest.fixture
def layers():
    return pair(nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last))


@pytest.fixture
def x():
    return random(2, 9, 9, 4, dtype=torch.float32).permute(0, 3, 1, 2)


def test_second_gradients_and_batched_ones(layers, x):
    def gradients(layer):
        y, leaves = forward(layer, x), [x, *layer.parameters()]
        rows = random(3, *y.shape, dtype=y.dtype, grad=False)
        batched = torch.autograd.grad(y, leaves, rows, retain_graph=True, is_grads_batched=True)
        (dx,) = torch.autograd.grad(y.float().square().sum(), x, create_graph=True)
        return *batched, *torch.autograd.grad(dx.square().sum(), leaves)

    assert_all_near(map(gradients, layers))


def test_the_backward_pass_sees_the_weights_that_the_forward_pass_did(layers, x):
    def gradients(layer):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):  # which also reorders x
            y = forward(layer, x)
        with torch.no_grad():
            layer.weight.neg_()
        return *torch.autograd.grad(y.sum(), [x, layer.weight]), forward(layer, x)

    assert_all_near(map(gradients, layers))


def test_calls_that_cannot_be_fused(layers, x):
    aligned = x.half()
    shifted = torch.empty(x.numel() + 1, dtype=torch.half, device="cuda")[1:]
    shifted = shifted.as_strided(x.shape, x.stride()).copy_(aligned)
    assert is_fused(forward(layers[0], aligned))
    for other in (shifted, x[0]):
        results = [step(layer, other) for layer in layers]
        assert not is_fused(results[0][0])
        assert_all_near(results)
    assert_all_near([step(layer, x) for layer in pair(nn.Conv2d(4, 8, 3))])  # w in another order


def test_a_captured_step(layers, x):
    x, graph = x.detach().requires_grad_(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        step(layers[0], x)
    with torch.cuda.graph(graph, stream=side):
        captured = step(layers[0], x)
    assert is_fused(captured[0])
    with torch.no_grad():
        x.mul_(-2)
    graph.replay()
    assert_all_near([captured, step(layers[1], x.detach().requires_grad_())])


def test_a_pruned_layer_runs_on_its_new_weights(layers, x):
    assert is_fused(forward(layers[0], x))
    for layer in layers:
        prune.custom_from_mask(layer, "weight", layer.weight > 0)
    assert_all_near([step(layer, x) for layer in layers])
    assert is_fused(forward(layers[0], x))


def test_measuring_leaves_no_activation_for_the_garbage_collector():
    def first_step(channels):
        activation = random(2, channels, 12, 12, dtype=torch.float32) * 2
        step(pair(nn.Conv2d(channels, 8, 3))[0], activation)
        return weakref.ref(activation)

    first_step(3)  # PyTorch's own lazy imports may hold on to frames
    gc.disable()
    try:
        assert first_step(5)() is None
    finally:
        gc.enable()
