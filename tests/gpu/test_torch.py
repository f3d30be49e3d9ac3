import copy
import io

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from on_gpu import in_new_process
from on_torch import F, assert_near, launches, nn, ours, random, torch
from strategies import problems

from cudnn_select.conv import LAYERS
from cudnn_select.errors import require

pytestmark = pytest.mark.gpu


def with_gradients(function, *tensors, **options):
    y = function(*tensors, **options)
    return y, *torch.autograd.grad(y, tensors, random(*y.shape, dtype=y.dtype, grad=False))


@settings(max_examples=40)
@given(problems(dtypes=("float64",)), st.data())
def test_transposed_layers_match_pytorch(p, data):
    extra = tuple(
        data.draw(st.integers(0, max(pair) - 1)) for pair in zip(p.stride, p.dilation, strict=True)
    )
    padding = tuple(before for before, _ in p.padding)
    options = {"stride": p.stride, "padding": padding, "dilation": p.dilation, "groups": p.groups}
    axes = zip(p.out_size, p.stride, p.span, padding, extra, strict=True)
    assume(all((size - 1) * s + span - 2 * pad + e > 0 for size, s, span, pad, e in axes))
    tensors = [random(*shape).cpu() for shape in (p.shape("y"), p.shape("w"), (p.c,))]
    function = getattr(F, f"conv_transpose{p.rank}d")
    y = function(*tensors, output_padding=extra, **options)
    dy = random(*y.shape, grad=False).cpu()
    try:
        expected = y, *torch.autograd.grad(y, tensors, dy)
    except RuntimeError:  # PyTorch lacks some gradients with output padding past the stride
        expected = (y,)
    layout = "NHWC" if p.channels_last else "NCHW"

    def moved(tensor):
        return (
            tensor.movedim(1, -1).contiguous() if p.channels_last and tensor.dim() > 1 else tensor
        )

    conv = LAYERS[p.rank, True](output_padding=extra, layout=layout, time_budget=0.02, **options)
    x, w, bias, dy = (moved(tensor.detach()).cuda() for tensor in (*tensors, dy))
    results = (
        conv(x, w, bias),
        conv.backward_data(dy, w, x.shape),
        conv.backward_filter(x, dy, w.shape),
    )
    for result, right in zip((*results, conv.backward_bias(dy)), expected, strict=False):
        assert_near(torch.from_dlpack(result).cpu(), moved(right), "float64")


@pytest.mark.parametrize(
    ("name", "x_shape", "w_shape", "options"),
    [
        ("conv1d", (2, 4, 9), (6, 2, 3), {"groups": 2, "stride": 2}),
        ("conv2d", (4, 9, 8), (6, 4, 2, 3), {"padding": "same", "dilation": (1, 2)}),
        ("conv3d", (2, 2, 4, 5, 6), (6, 2, 2, 2, 2), {"padding": [1]}),
        ("conv_transpose1d", (2, 4, 5), (4, 3, 3), {"groups": 2}),
        ("conv_transpose2d", (2, 4, 5, 4), (4, 6, 3, 3), {"stride": 2, "output_padding": (1, 0)}),
        ("conv_transpose3d", (1, 2, 3, 3, 3), (2, 6, 2, 2, 2), {"padding": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_functions_and_their_first_and_second_gradients(name, x_shape, w_shape, options):
    tensors = random(*x_shape), random(*w_shape), random(6)
    both = (with_gradients(getattr(module, name), *tensors, **options) for module in (ours, F))
    for actual, expected in zip(*both, strict=True):
        assert_near(actual, expected, "float64")
    assert torch.autograd.gradgradcheck(
        lambda *t: getattr(ours, name)(*t, **options), tensors, fast_mode=True, nondet_tol=1e-9
    )


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_autocast_and_channels_last_on_a_side_stream(precision):
    x = random(4, 3, 20, 20, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
    tensors = x, random(16, 3, 3, 3, dtype=torch.float32), random(16, dtype=torch.float32)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", getattr(torch, precision)):
        both = (with_gradients(module.conv2d, *tensors) for module in (ours, F))
        for actual, expected in zip(*both, strict=True):
            assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
            assert_near(actual, expected, precision)


def test_pytorchs_flags_are_followed():
    from cudnn_select.interop.torch.private import flags

    x, w = (random(*shape, dtype=torch.float32) for shape in ((8, 64, 16, 16), (64, 64, 3, 3)))
    assert flags() == (True, False)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        assert flags() == (False, True)
        first, second = (with_gradients(ours.conv2d, x, w) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_near(first[0], F.conv2d(x.double(), w.double()), "float32")


def test_bad_calls_get_pytorchs_errors_and_transforms_work():
    x, w = random(2, 3, 8, 8), random(4, 3, 3, 3)
    with pytest.raises(RuntimeError, match="channels"):
        ours.conv2d(x[:, :2], w)
    assert_near(torch.vmap(lambda each: ours.conv2d(each, w))(x), F.conv2d(x, w), "float64")
    assert ours.conv2d(x[:0], w).shape == (0, 4, 6, 6)


@pytest.fixture
def models():
    torch.manual_seed(0)
    first = nn.Conv2d(1, 1, 15, padding=7, padding_mode="reflect")  # where PyTorch is far behind
    plain = nn.Sequential(first, nn.Tanh(), nn.AvgPool2d(64), nn.ConvTranspose2d(1, 8, 2)).cuda()
    return (
        plain,
        ours.accelerate(copy.deepcopy(plain)),
        random(4, 1, 1024, 1024, dtype=torch.float32),
    )


def assert_same_step(model, plain, x):
    results = []
    for each in (model, plain):
        y = each(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *each.parameters()])])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, "float16")


def test_an_accelerated_model_trains_copies_saves_and_compiles(models):
    plain, model, x = models
    from torch.utils.checkpoint import checkpoint

    state = torch.cuda.get_rng_state()
    checkpointed = checkpoint(model, x, use_reentrant=False)
    assert all(parameter.grad is None for parameter in model.parameters())
    checkpointed.sum().backward()
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert [row.layers for row in ours.decisions(model)] == [("0",), ("3",)]
    assert "not measured" not in ours.report(model)

    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for each in (model, copy.deepcopy(model), torch.load(file, weights_only=False), compiled):
        assert_same_step(each, plain, x)
    with torch.inference_mode():
        assert_near(model(x), plain(x), "float16")


def test_determinism_keeps_pytorchs_convolution(models):
    plain, model, x = models
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert torch.equal(model(x), plain(x))
    assert ours.report(model).count("not measured") == 2


@pytest.fixture
def our_launches(monkeypatch):
    return launches(monkeypatch)


@pytest.mark.parametrize("through", ["conv2d", "accelerate"])
def test_dispatch_modes_see_the_convolution(through, our_launches, monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    monkeypatch.setattr("cudnn_select.interop.torch.verdicts.Margin.objection", lambda *_: "")
    monkeypatch.setattr("cudnn_select.interop.torch.verdicts.Margin.ties", lambda *_: True)
    layer, x = nn.Conv2d(3, 4, 3, bias=False).cuda().double(), random(2, 3, 8, 8)
    model = (
        ours.accelerate(layer, model_budget=None)
        if through == "accelerate"
        else lambda x: ours.conv2d(x, layer.weight)
    )
    y, counter = model(x), FlopCounterMode(display=False)
    assert our_launches
    our_launches.clear()
    assert_near(make_fx(model)(x)(2 * x), 2 * y, "float64")
    with counter:
        model(x)
        y.sum().backward()
    assert counter.get_total_flops() == 3 * 2 * y.numel() * 27
    assert not our_launches


def test_with_cudnn_switched_off_pytorch_runs_it(our_launches):
    x, w = (random(*shape, dtype=torch.float32) for shape in ((8, 64, 16, 16), (64, 64, 3, 3)))
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert_near(ours.conv2d(x, w), F.conv2d(x.double(), w.double()), "float32")
    assert not our_launches


def test_what_no_engine_takes_goes_to_pytorch(our_launches, monkeypatch):
    """As on a GPU without bfloat16."""
    monkeypatch.setattr(
        "cudnn_select.tuning.selector.lower_within_limit", lambda *_: require(False, "no")
    )
    tensors = random(3, 5, 7, 7, dtype=torch.bfloat16), random(6, 5, 3, 3, dtype=torch.bfloat16)
    both = (with_gradients(module.conv2d, *tensors) for module in (ours, F))
    for actual, expected in zip(*both, strict=True):
        assert_near(actual, expected, "bfloat16")
    assert not our_launches


def test_under_a_memory_fraction_one_search_serves_later_calls():
    code = """
        import warnings, torch
        from cudnn_select.interop.torch import conv2d
        from cudnn_select.tuning.search.strategy import Strategy
        from cudnn_select.interop.torch.runner import Runner

        warnings.simplefilter("ignore")
        seen, run = [], Strategy.run
        Strategy.run = lambda self: (seen.append("search"), run(self))
        Runner.run_theirs = lambda *_: seen.append("theirs")
        x, w = torch.randn(64, 64, 56, 56, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
        expected = torch.nn.functional.conv2d(x[:1].double(), w.double(), padding=1)
        room = torch.cuda.memory_reserved() + 400 * 2**20
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        for _ in range(2500):
            error = (conv2d(x, w, padding=1)[:1] - expected).norm() / expected.norm()
        print(seen.count("search"), seen.count("theirs"), bool(error < 3e-3))
    """
    assert in_new_process(code) == "1 0 True"


def test_the_backward_pass_is_replayed_while_its_caller_waits():
    code = """
        import time, torch
        from cudnn_select.interop.torch import conv2d
        from cudnn_select.runtime import replay

        x, w = (torch.randn(8, 8, 3, 3, device="cuda", requires_grad=True) for _ in range(2))
        g = torch.ones(8, 8, 1, 1, device="cuda")
        for _ in range(10):
            torch.autograd.grad(conv2d(x, w, algo="heuristic"), [x, w], g)
        time.sleep(0.5)  # autograd's thread aborts a process that ends while it still tidies up
        print(len({id(replays()) for replays, _ in replay._recorded}))
    """
    assert in_new_process(code) == "2"
