"""The back end with what needs a real GPU: CUDA graphs, and the times themselves."""

import copy

import pytest
from on_gpu import in_new_process
from on_torch import QUICK, assert_all_near, nn, ours, random, step, torch

pytestmark = [pytest.mark.gpu, pytest.mark.inductor]


def network():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.SiLU()
    return nn.Sequential(*layers, nn.ConvTranspose2d(16, 8, 2, 2)).cuda()


@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead_captures_our_launches(rig, dynamic):
    from torch._dynamo.utils import counters

    counters.clear()
    plain = network()
    options = {"mode": "reduce-overhead", "dynamic": dynamic}
    model = torch.compile(copy.deepcopy(plain), backend=ours.backend(**QUICK), **options)
    for size in (12, 17)[: 1 + dynamic]:
        launches = []
        for factor in range(1, 5):
            rig.ran.clear()
            x = (
                factor * random(4, 3, size, size, dtype=torch.float32, grad=False)
            ).requires_grad_()
            torch.compiler.cudagraph_mark_step_begin()
            assert_all_near(step(model, x), step(plain, x))
            launches.append(len(rig.ran))
        assert launches == [9, 9, 0, 0]  # warmed up, captured, and then replayed
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_real_comparison_takes_a_layer_where_pytorch_is_far_behind():
    code = """
        import torch
        from cudnn_select.interop.torch import backend, report

        plain = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 15, padding=7), torch.nn.ReLU()).cuda()
        model, x = torch.compile(plain, backend=backend()), torch.randn(8, 1, 1024, 1024).cuda()
        with torch.no_grad():
            near = torch.allclose(model(x), plain(x), atol=1e-2)
        print(near, report(model).splitlines()[1].split()[:3])
    """
    assert in_new_process(code) == "True ['0', '8x1x1024x1024', 'ours']"
