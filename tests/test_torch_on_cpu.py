"""On the CPU an accelerated model is PyTorch's own."""

import copy
import functools
import io
import subprocess
import sys
import textwrap

import pytest

from cudnn_select.problem import PASSES

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cudnn_select.interop.torch")
nn = torch.nn


class Custom(nn.Conv2d):
    pass


def test_a_converted_model_keeps_its_parameters_and_results():
    plain = nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), padding="same", padding_mode="circular"),
        nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1),
        Custom(2, 2, 1),
    )
    model, x = copy.deepcopy(plain), torch.randn(2, 2, 6, 5)
    parameters = list(model.parameters())
    assert ours.accelerate(ours.accelerate(model)) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(plain.state_dict())
    assert [row.layers for row in ours.decisions(model)] == [("0", "1", "2")]

    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for each in (model, copy.deepcopy(model), torch.load(file, weights_only=False), compiled):
        assert torch.equal(each(x), plain(x))
    assert model[1](torch.ones(4, 3, 3), output_size=(7, 8)).shape == (2, 7, 8)


def test_a_layer_saved_with_only_its_verdicts_and_gains_still_runs():
    from cudnn_select.interop.torch import modules

    layer, loaded = nn.Conv2d(2, 2, 1), object.__new__(modules.Conv2d)
    loaded.__setstate__(layer.__getstate__() | {"_verdicts": {}, "_gains": False})
    assert type(loaded) is nn.Conv2d
    assert "not measured" in ours.report(loaded)
    assert torch.equal(loaded(x := torch.randn(2, 3, 3)), layer(x))


def test_the_functions_take_pytorchs_arguments():
    x, w = torch.randn(1, 4, 9), torch.randn(4, 2, 3)
    for name, arguments in (
        ("conv1d", (None, 2, 1, 2, 2)),
        ("conv_transpose1d", (None, 2, 1, 1, 2, 3)),
    ):
        expected = getattr(nn.functional, name)(x, w, *arguments)
        assert torch.equal(getattr(ours, name)(x, w, *arguments), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_each_pass_has_the_other_two_as_its_gradients(transposed):
    from cudnn_select.interop.torch import autograd
    from cudnn_select.interop.torch.task import Settings, Spec, Task

    shapes = (2, 2, 5), (2, 2, 3)
    spec = Spec(*shapes, (2,), (1,), (1,), (0,), 1, transposed, False)
    task = Task("forward", spec, "float64", -1, False, False, Settings())
    three = autograd.Passes(task, theirs=frozenset(PASSES))
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in (*shapes, 2)
    ]
    convolve = functools.partial(autograd.eager, three, "forward")
    assert torch.autograd.gradcheck(convolve, tensors)
    assert torch.autograd.gradgradcheck(convolve, tensors)


def test_dispatch_modes_and_a_switched_off_cudnn_are_noticed():
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    from cudnn_select.interop.torch.private import is_pytorchs_to_run

    seen = [is_pytorchs_to_run()]
    for pre_dispatch in (False, True):
        make_fx(lambda x: seen.append(is_pytorchs_to_run()), pre_dispatch=pre_dispatch)(
            torch.ones(1)
        )
    for setting in (FlopCounterMode(display=False), torch.backends.cudnn.flags(enabled=False)):
        with setting:
            seen.append(is_pytorchs_to_run())
    with torch.device("cpu"):  # a function mode
        seen.append(is_pytorchs_to_run())
    assert seen == [False, True, True, True, True, False]


def test_we_are_alone_beside_a_progress_bar_but_beside_no_other_thread():
    code = """
        import threading
        from cudnn_select.runtime.threads import is_alone

        def idle(module):
            scope = {"__name__": module, "forever": threading.Event()}
            exec("def run(): forever.wait()", scope)
            threading.Thread(target=scope["run"], daemon=True).start()

        for module in ("tqdm._monitor", "users_own"):
            idle(module)
            print(is_alone())
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True
    )
    assert done.stdout.split() == ["True", "False"]


def test_we_are_alone_beside_inductors_thread_pool_but_beside_no_other_pool():
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        import cudnn_select.interop.torch
        from cudnn_select.runtime.threads import is_alone

        print(threading.active_count(), is_alone())
        from torch._inductor import async_compile, config

        config.compile_threads = 2
        async_compile.AsyncCompile.submit(int).result()  # as for each C++ kernel
        print(threading.active_count() > 1, is_alone())
        (users_own := ThreadPoolExecutor()).submit(int).result()
        print(is_alone())
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True
    )
    assert done.stdout.split() == ["1", "True", "True", "True", "False"], done.stderr


@pytest.mark.parametrize(("later", "disturbed"), [(5.1, False), (15, True)])
def test_a_race_keeps_the_best_times_and_notices_if_most_are_far_off(monkeypatch, later, disturbed):
    from cudnn_select.interop.torch import comparison
    from cudnn_select.tuning.search import disturbance, timer

    def runs(*times):
        return [timer.Burst(timer.Timing(each, 1), 0, 1) for each in times]

    rounds = {"ours": runs(9, 30, 9), "theirs": runs(later, 5, later)}
    monkeypatch.setattr(timer, "compare", lambda *_, **__: rounds)
    monkeypatch.setattr(disturbance, "lost_seconds", lambda: 0)
    monkeypatch.delenv(disturbance.VARIABLE)
    assert comparison.race({}) == ({"ours": (9, 1), "theirs": (5, 1)}, disturbed)
