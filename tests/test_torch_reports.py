"""`report` and `decisions` tell what has run, for the model that they are given."""

import copy

import pytest
from on_torch import DEVICE, QUICK, accelerated, nn, ours, random, torch, who_runs

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]


def floats(*shape):
    return random(*shape, dtype=torch.float32, grad=False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=1).to(DEVICE).requires_grad_(False)

    def forward(self, x):
        return self.conv(x).tanh()

    def decode(self, x):
        return self.conv(x)


def test_equal_rows_are_one_and_it_ends_with_our_share_and_the_gain(rig):
    rig.wins = lambda p: p.kernel == (3,)
    model, _ = accelerated(nn.Sequential(Block(), Block(), Block(), nn.Conv1d(4, 4, 1)))
    with torch.no_grad():
        model(floats(2, 4, 6))
    won, lost = ours.decisions(model)
    assert won[:3] == (("0.conv", "1.conv", "2.conv"), "2x4x6", "ours")
    assert (won.pytorch, won.ours) == pytest.approx((1e-3, 1e-4))
    assert (lost.layers, lost.runs) == (("3",), "PyTorch")
    _, first, _, last = ours.report(model).splitlines()
    assert first.startswith("0.conv(+2)")
    assert last.endswith("we run 75%. Together they gain 3.08x.")


@pytest.mark.inductor
def test_a_compiled_model_has_only_the_graphs_that_ran_for_it(rig):
    first, second, unused = (torch.compile(Block(), backend=ours.backend(**QUICK)) for _ in "abc")
    for each in (first, second, unused.decode):
        each(floats(2, 4, 6))
    assert len(rig.ran) == 2
    assert who_runs(first) == who_runs(second) == [("conv", "ours")]
    assert who_runs(unused) == [("conv", "PyTorch")]
    assert "only calls of forward" in ours.report(unused)


@pytest.mark.inductor
def test_tiles_of_several_sizes_are_reported(rig):
    model = nn.ModuleDict({"decoder": torch.compile(Block(), backend=ours.backend(**QUICK))})
    for size in (8, 8, 5, 3):
        model.decoder(floats(2, 4, 8)[..., :size])
    assert (len(rig.ran), {who for _, who in who_runs(model)}) == (4, {"ours"})


@pytest.mark.inductor
@pytest.mark.parametrize("sharded", [False, True])
def test_blocks_that_are_compiled_one_by_one_all_count(rig, sharded, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, x = nn.Sequential(Block(), Block(), Block()), floats(2, 4, 6)
    expected = copy.deepcopy(model)(x)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    kind = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(kind, store=store, rank=0, world_size=1)
    try:
        for block in model:
            block.compile(backend=ours.backend(**QUICK))
        for each in (*model, model) if sharded else ():
            fully_shard(each, mesh=init_device_mesh(DEVICE, (1,)))
        torch.testing.assert_close(model(x), expected)
    finally:
        torch.distributed.destroy_process_group()
    assert [who for _, who in who_runs(model)] == ["ours"] * len(rig.ran) == ["ours"] * 3


@torch._dynamo.config.patch(enable_aot_compile=True)
def test_aot_compile_is_refused_with_a_way_out():
    compiled = torch.compile(lambda x: x + 1, backend=ours.backend(), fullgraph=True)
    with pytest.raises(Exception, match=r"aot_compile cannot hold .* cache export"):
        compiled.aot_compile(((floats(2),), {}))
