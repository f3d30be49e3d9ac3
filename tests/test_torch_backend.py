"""The back end, through Inductor itself."""

import copy
import tomllib
from collections import Counter
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from on_torch import (
    DEVICE,
    QUICK,
    F,
    assert_all_near,
    forget,
    nn,
    ours,
    random,
    step,
    torch,
    who_runs,
)
from reference import flags

from cudnn_select import Cache
from cudnn_select.errors import ArgumentError
from cudnn_select.tuning.cache import shared_cache

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig"), pytest.mark.inductor]

AS_GIVEN = {"layout_optimization": False}


def compiled(plain, policy=None, **options):
    back_end = ours.backend(**QUICK | (policy or {}))
    return torch.compile(copy.deepcopy(plain.to(DEVICE)), backend=back_end, **options)


def floats(*shape, grad=False):
    return random(*shape, dtype=torch.float32, grad=grad)


def epilogues(problems):
    return [(flags(p).bias, flags(p).residual, flags(p).activation) for p in problems]


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.second, self.skip = (
            nn.Sequential(
                nn.Conv2d(width, width, r, padding=r // 2, bias=r > 1), nn.BatchNorm2d(width)
            )
            for r in (3, 3, 1)
        )
        for name, tensor in self.state_dict().items():
            if ".1." in name and tensor.dim():
                tensor.uniform_(0.5, 2)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_batch_norms_are_folded_and_follow_their_tensors(rig, autocast):
    plain, x = Block().eval(), floats(2, 8, 9, 7)
    model = compiled(plain)
    with torch.no_grad():
        for _ in range(2):
            rig.ran.clear()
            results = [step(each, x, autocast=autocast) for each in (model, plain)]
            assert_all_near(*results, "bfloat16" if autocast else "float32")
            assert results[0][0].stride() == results[1][0].stride()
            assert epilogues(rig.ran) == [
                (True, False, "relu"),
                (True, False, ""),
                (True, True, "relu"),
            ]
            for each in (model, plain):
                each.first[1].running_var.mul_(3)
                each.skip[0].weight.neg_()
    assert who_runs(model) == [("first.0", "ours"), ("second.0", "ours"), ("skip.0", "ours")]
    assert "with scale, bias, residual, relu" in ours.report(model)


def test_each_activation_is_known_however_it_is_decomposed(rig):
    known = {"relu6": nn.ReLU6(), "silu": nn.SiLU(), "gelu": nn.GELU(), "tanh": nn.Tanh()}
    known |= {"sigmoid": nn.Sigmoid(), "leaky_relu": nn.LeakyReLU(0.3)}
    others = nn.GELU("tanh"), nn.Hardtanh(0, 5), nn.Hardswish()
    layers = [part for each in (*known.values(), *others) for part in (nn.Conv1d(4, 4, 1), each)]
    plain, x = nn.Sequential(*layers), floats(2, 4, 9)
    with torch.no_grad():
        assert_all_near(step(compiled(plain), x), step(plain, x))
    # Inductor's kernel for one of the others takes the bias for nothing.
    assert epilogues(rig.ran) == [(True, False, name) for name in known] + [(False, False, "")] * 3


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1)
        )
        self.up = nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2)

    def forward(self, x):
        return self.up(x + 0.25 * self.body(x))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_training_runs_all_three_passes(rig, autocast):
    plain = Scaled()
    x = random(2, 8, 6, 5, dtype=autocast or torch.float32)
    model = compiled(plain)
    results = [step(each, x, autocast=autocast) for each in (model, plain)]
    assert_all_near(*results, "bfloat16" if autocast else "float32")
    assert [each.stride() for each in results[0][:1]] == [each.stride() for each in results[1][:1]]
    assert Counter(p.pass_ for p in rig.ran) == {
        "forward": 3,
        "backward_data": 3,
        "backward_filter": 3,
    }
    assert epilogues(rig.ran[:2]) == [(True, False, "relu"), (True, True, "")]
    assert rig.ran[1].fusion.alpha != 1
    assert {name for name, _ in who_runs(model)} == {"body.0", "body.2", "up"}


@pytest.mark.parametrize("rank", [1, 3])
def test_a_network_for_tensor_cores_goes_to_channels_last(rig, rank):
    rig.wins = lambda p: rank > 1 or len(rig.races) <= 3  # gradients follow even if they lose
    conv, up = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose"))
    plain = nn.Sequential(conv(8, 8, 3), nn.Tanh(), up(8, 16, 2, 2), nn.Softplus(), conv(16, 8, 1))
    x = floats(2, 8, *[5] * rank, grad=True)
    results = [step(each, x, autocast=torch.bfloat16) for each in (compiled(plain), plain)]
    assert_all_near(*results, "bfloat16")
    assert results[0][0].is_contiguous()
    assert [p.channels_last for p in rig.ran] == [True] * 9


def test_what_we_lose_is_left_to_inductor(rig):
    rig.wins = lambda p: p.pass_ == "backward_filter" and p.k == 6
    plain, x = (
        nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 5, 3)),
        floats(2, 3, 8, 8, grad=True),
    )
    model = compiled(plain)
    assert_all_near(step(model, x), step(plain, x))
    assert [(p.pass_, p.k) for p in rig.ran] == [("backward_filter", 6)]
    assert Counter(who for _, who in who_runs(model)) == {"ours": 1, "Inductor": 5}
    assert ours.report(model).count("the gain is too small") == 5


def test_a_model_that_we_cannot_help_gets_inductors_own_code(rig):
    from torch._inductor.utils import run_and_get_code

    rig.wins = lambda p: False
    plain, x = Block().eval().to(DEVICE), floats(2, 8, 9, 7)
    with torch.no_grad():
        codes = [
            run_and_get_code(each, x)[1][0] for each in (compiled(plain), torch.compile(plain))
        ]
    ours_, theirs = (code[code.index("def call(") : code.index("def benchmark")] for code in codes)
    assert ours_ == theirs
    assert len(rig.races) >= 3


def test_changing_sizes_compile_once_and_wait_for_no_comparison(rig):
    plain = nn.Sequential(nn.Conv2d(4, 6, 3, stride=2), nn.ReLU(), nn.Conv2d(6, 5, 3, padding=1))
    model = compiled(plain, dynamic=True)
    for size in (9, 12, 17):
        rig.ran.clear()
        x = floats(size // 4, 4, size, size + 2, grad=True)
        with torch.compiler.set_stance("default" if size == 9 else "fail_on_recompile"):
            assert_all_near(step(model, x), step(plain, x))
        assert len(rig.ran) == len(rig.races) == 6


class Broken(nn.Module):
    """With a graph break, calls of both libraries' functions, and a view that needs its strides."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(8, 8, 3, 3) / 8)

    def forward(self, x):
        y = F.conv2d(x, self.w, padding="same").relu()
        torch._dynamo.graph_break()
        y = ours.conv2d(y, self.w, padding=1).relu()
        return y.as_strided((5, 7), (11, 3)) + y[:, 1:4, ::2].sum()


def test_graph_breaks_functions_and_strides(rig):
    plain, x = Broken(), floats(2, 8, 6, 5)
    with torch.no_grad():
        actual = step(compiled(plain, options=AS_GIVEN), x, autocast=torch.bfloat16)
        assert [(flags(p).activation, p.channels_last) for p in rig.ran] == [("relu", True)] * 2
        with torch.backends.cudnn.flags(enabled=False):
            assert_all_near(actual, step(plain, x, autocast=torch.bfloat16), "bfloat16")


class Wide(nn.Sequential):
    def forward(self, x):  # Dynamo leaves PyTorch's own alone under DDP
        return super().forward(x)


def test_ddp_splits_the_graph_and_each_part_is_ours(rig, tmp_path):
    from cudnn_select.interop.torch.compiler import records

    plain = Wide(*(nn.Conv1d(512, 512, 1) for _ in range(3))).to(DEVICE)  # a bucket each
    x, store = floats(2, 512, 4), torch.distributed.FileStore(str(tmp_path / "store"), 1)
    kind = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(kind, store=store, rank=0, world_size=1)
    try:
        shared = nn.parallel.DistributedDataParallel(copy.deepcopy(plain), bucket_cap_mb=1)
        model = torch.compile(shared, backend=ours.backend(**QUICK))
        for each in (model, plain, model, plain):
            each(x).square().mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_all_near(*([p.grad for p in each.parameters()] for each in (model, plain)))
    assert len(records._records) > 1
    assert len(rig.ran) == 2 * 8
    assert [who for _, who in who_runs(model)] == ["ours"] * 8


def test_inductors_cache_serves_a_second_process_and_never_a_stale_graph(rig, tmp_path):
    from torch._dynamo.utils import counters

    plain, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), floats(2, 3, 8, 8)

    def process():
        forget()
        for each in (rig.ran, rig.races, counters):
            each.clear()
        model = compiled(plain, {"cache": Cache(tmp_path)})
        assert_all_near(step(model, x), step(plain, x))
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        return hits, bool(rig.races), len(rig.ran), [who for _, who in who_runs(model)]

    assert process() == (0, True, 2, ["ours"] * 2)
    rig.wins = lambda p: False
    assert process() == (1, False, 2, ["ours"] * 2)
    Cache(tmp_path).clear()
    assert process() == (0, True, 0, ["Inductor"] * 2)


def test_pytorchs_cache_artifacts_ship_with_an_export(rig, tmp_path, monkeypatch):
    from torch._dynamo.utils import counters
    from torch._inductor.utils import fresh_cache

    plain, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), floats(2, 3, 8, 8)
    monkeypatch.setenv("CUDNN_SELECT_CACHE", str(tmp_path / "here"))
    with fresh_cache():
        step(compiled(plain), x)
        artifacts, _ = torch.compiler.save_cache_artifacts()
    (file := tmp_path / "all.json").write_text(shared_cache().export_text())

    monkeypatch.setenv("CUDNN_SELECT_CACHE", str(tmp_path / "there"))
    forget()
    for each in (rig.ran, rig.races, counters):
        each.clear()
    with fresh_cache():
        shared_cache().merge(file)
        torch.compiler.load_cache_artifacts(artifacts)
        assert_all_near(step(compiled(plain), x), step(plain, x))
    assert (counters["aot_autograd"]["autograd_cache_hit"], rig.races, len(rig.ran)) == (1, [], 2)


def test_flags_that_change_after_compiling_are_followed(rig):
    plain, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU()), floats(2, 3, 8, 8)
    model = compiled(plain)
    with torch.no_grad():
        expected = step(model, x)
        for switches in ({"enabled": False}, {"enabled": True, "deterministic": True}):
            with torch.backends.cudnn.flags(allow_tf32=False, **switches):
                assert_all_near(step(model, x), expected)
    assert len(rig.ran) == 1


def test_a_pass_of_the_users_own_still_runs(rig):
    seen = []
    options = {"post_grad_custom_post_pass": lambda graph: seen.append(graph)}
    with torch.no_grad():
        compiled(nn.Conv1d(2, 2, 1), options=options)(floats(1, 2, 4))
    assert len(seen) == len(rig.ran) == 1


def test_our_functions_run_our_code_under_plain_inductor(rig):
    tensors = floats(2, 8, 9, 9, grad=True), floats(8, 8, 3, 3, grad=True), floats(8, grad=True)
    results = []
    for function in (
        torch.compile(lambda *t: ours.conv2d(*t, padding=[1, 1], **QUICK) * 2, fullgraph=True),
        lambda *t: F.conv2d(*t, padding=1) * 2,
    ):
        y = function(*tensors)
        results.append([y, *torch.autograd.grad(y.square().sum(), tensors)])
    assert_all_near(*results)
    assert len(rig.ran) == 3


def test_the_name_is_an_entry_point():
    declared = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    ((name, value),) = declared["project"]["entry-points"]["torch_dynamo_backends"].items()
    assert name == "cudnn_select"
    assert EntryPoint(name, value, "").load() == ours.backend()


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ArgumentError, match="Did you mean 'instant'"):
        ours.backend(algo="instnat")
