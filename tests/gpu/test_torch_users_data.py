"""Default settings in PyTorch, with real comparisons, on data as users have it."""

import pytest
from on_torch import F, forget, nn, ours, torch

from cudnn_select import Conv1d, CudnnSelectError
from cudnn_select.interop import ndimage, signal

pytestmark = pytest.mark.gpu


class Twice(nn.Module):
    """PyTorch runs an accelerated model's first call."""

    def __init__(self, model):
        super().__init__()
        self.model = ours.accelerate(model, time_budget=0.2, model_budget=None)

    def forward(self, *inputs):
        self.model(*inputs)
        return self.model(*inputs)


WAYS = {
    "accelerate": Twice,
    "back end": lambda model: torch.compile(model, backend=ours.backend(time_budget=0.2)),
}
each_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture(autouse=True)
def defaults(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    forget()
    with torch.no_grad():
        yield


class Filter(nn.Module):
    def __init__(self, window, **geometry):
        super().__init__()
        self.register_buffer("window", window.cuda())
        self.geometry = geometry

    def forward(self, x):
        return F.conv2d(x, self.window, **self.geometry)


def is_ours(model):
    return any(
        row.runs == "ours" and "next call" not in row.remark for row in ours.decisions(model)
    )


@each_way
def test_one_lit_pixel_lights_its_window(way):
    x = torch.zeros(1, 1, 512, 512, device="cuda")
    x[0, 0, 200, 300] = 1
    model = WAYS[way](Filter(torch.ones(1, 1, 35, 35), padding=17))
    assert int((model(x) > 0).sum()) == 1225
    assert is_ours(model)


@each_way
def test_a_nan_in_the_future_spoils_nothing_of_a_causal_filter(way):
    x = torch.randn(1, 1, 100_000, device="cuda")
    x[..., 90_000:] = torch.nan
    model = WAYS[way](nn.Sequential(nn.ConstantPad1d((4096, 0), 0), nn.Conv1d(1, 1, 4097)).cuda())
    assert torch.equal(model(x).isnan(), x.isnan())
    assert is_ours(model)


class Ssim(Filter):
    def forward(self, x, y):
        mx, my, xx, yy, xy = map(super().forward, (x, y, x * x, y * y, x * y))
        above = (2 * mx * my + 1e-4) * (2 * (xy - mx * my) + 9e-4)
        return above / ((mx * mx + my * my + 1e-4) * (xx - mx * mx + yy - my * my + 9e-4))


@each_way
def test_ssim_is_as_exact_as_pytorchs(way):
    line = torch.softmax(-((torch.arange(11.0) - 5) ** 2) / 4.5, 0)
    window = torch.outer(line, line).repeat(3, 1, 1, 1)
    x = F.interpolate(torch.rand(8, 3, 8, 8, device="cuda"), 512, mode="bicubic")
    x = x.contiguous(memory_format=torch.channels_last)
    y = x + 0.01 * torch.randn_like(x)
    exact = Ssim(window.double(), padding=5, groups=3)(x.double(), y.double())
    plain, model = (Ssim(window, padding=5, groups=3) for _ in range(2))
    model = WAYS[way](model)
    for _ in range(2):
        assert (model(x, y) - exact).abs().max() < 4 * (plain(x, y) - exact).abs().max()
    assert is_ours(model)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv3d(1, 1, 9), (1, 1, 64, 64, 64)),
        (nn.Conv2d(3, 64, 3), (8, 3, 224, 224)),
        (nn.Conv2d(128, 128, 3), (32, 128, 28, 28)),
    ],
    ids=str,
)
def test_we_are_about_as_exact_as_pytorch_with_tf32_allowed(layer, shape):
    x, w = torch.rand(shape, device="cuda"), layer.weight.cuda()
    name = f"conv{x.dim() - 2}d"
    exact = getattr(F, name)(x.double(), w.double())
    theirs = (getattr(F, name)(x, w) - exact).norm()
    assert (getattr(ours, name)(x, w, time_budget=0.2) - exact).norm() < 10 * theirs


def test_the_filters_resolve_a_conjugate_and_a_launch_refuses_it():
    x, h = (torch.randn(size, dtype=torch.complex64, device="cuda") for size in (50, 5))
    expected = torch.from_dlpack(signal.convolve(x, h.conj().resolve_conj()))
    for weights in (h.conj(), h.cpu().conj()):
        torch.testing.assert_close(torch.from_dlpack(signal.convolve(x, weights)), expected)
    run = Conv1d(algo="heuristic").prepare("forward", (1, 1, 50), (1, 1, 5), "complex64")
    room = torch.empty(run.workspace, dtype=torch.uint8, device="cuda")
    with pytest.raises(CudnnSelectError, match="resolve_conj"):
        run.launch(x, h.conj(), torch.empty_like(x), workspace=room)


@pytest.mark.parametrize(
    "call", [lambda x: signal.convolve(x, [1.0]), lambda x: ndimage.gaussian_filter(x, 0.2)]
)
def test_the_filters_wait_for_a_side_stream(call):
    call(x := torch.zeros(1000, device="cuda"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert float(call(x.fill_(1)).min()) == pytest.approx(1)
