"""`accelerate`: what it reaches, what it remembers, and what it leaves working."""

import copy
import functools
import io
import pickle

import pytest
from on_torch import (
    DEVICE,
    QUICK,
    F,
    accelerated,
    assert_all_near,
    forget,
    nn,
    ours,
    random,
    step,
    torch,
    who_runs,
)

from cudnn_select import Cache
from cudnn_select.errors import ArgumentError, ArgumentTypeError
from cudnn_select.interop.torch.eager.routes import MARGIN
from cudnn_select.problem import PASSES
from cudnn_select.runtime import replay
from cudnn_select.tuning import progress
from cudnn_select.tuning.adaptive import PACER
from cudnn_select.tuning.search.timer import Timing

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]

weight_norm = nn.utils.parametrizations.weight_norm


def floats(*shape, grad=False):
    return random(*shape, dtype=torch.float32, grad=grad)


class Causal(nn.Conv3d):
    def forward(self, x):
        return super().forward(F.pad(x, (0, 0, 0, 0, 1, 0)))


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, self.stride, self.padding)


class Circular(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return F.conv2d(F.pad(x, (1, 1, 0, 0), "circular"), weight, bias)


def blur(x, window):
    return torch.conv2d(x, weight=window, padding=[1, 1], groups=x.shape[1])


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = nn.Parameter(torch.rand(4, 1, 3, 3))

    def forward(self, x):
        return blur(x, self.window)


WAYS = {
    "plain": (lambda: nn.Conv2d(4, 6, (3, 2), padding="same", padding_mode="reflect"), 2),
    "weight norm": (lambda: weight_norm(nn.Conv1d(4, 6, 3)), 1),
    "transposed": (lambda: weight_norm(nn.ConvTranspose1d(4, 6, 3, 2)), 1),
    "subclass": (lambda: Causal(4, 6, 2), 3),
    "subclass that calls the function": (lambda: Standardised(4, 6, 3), 2),
    "subclass with its own _conv_forward": (lambda: Circular(4, 6, 3), 2),
    "function in a helper": (Loss, 2),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_a_convolution_is_reached_and_undone(rig, way):
    make, rank = WAYS[way]
    model, plain = accelerated(nn.Sequential(make()))
    x, expected_type = floats(2, 4, *[5] * rank, grad=True), type(model[0])
    for _ in range(2):
        rig.ran.clear()
        assert_all_near(step(model, x), step(plain, x))
        assert len(rig.ran) == 3
    assert who_runs(model) == [("0", "ours")]
    assert type(model[0]) is expected_type
    assert list(model.state_dict()) == list(plain.state_dict())

    assert ours.restore(model) is model
    for changed, original in zip(model.modules(), plain.modules(), strict=True):
        assert vars(changed).keys() == vars(original).keys()
        assert not changed._forward_hooks
        assert not changed._forward_pre_hooks
    step(model, x)
    assert len(rig.ran) == 3


def test_lazy_layers_are_reached(rig):
    model, _ = accelerated(nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyConvTranspose2d(2, 3)))
    with torch.no_grad():
        y = model(x := floats(2, 3, 6, 6))
        assert len(rig.ran) == 2
        assert_all_near([y], [ours.restore(model)(x)])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)
        self.up, self.up_norm = nn.ConvTranspose2d(4, 4, 3), nn.BatchNorm2d(4)
        self.window = nn.Parameter(torch.rand(4, 1, 3, 3))

    def forward(self, x):
        return F.conv2d(self.up_norm(self.up(self.norm(self.conv(x)))), self.window, groups=4)


class Idle(nn.Module):
    def forward(self, x):
        return x + 1


def test_only_modules_that_call_the_functions_stay_watched(rig):
    model, _ = accelerated(nn.Sequential(Mixed(), Idle()))
    rig.wins = lambda p: p.groups > 1
    model(floats(2, 4, 6, 6))
    assert [bool(each._forward_hooks) for each in (model, *model, model[0].conv)] == [0, 1, 0, 0]
    assert who_runs(model) == [("0", "ours"), ("0.conv", "PyTorch"), ("0.up", "PyTorch")]
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_a_watched_module_leaves_no_mode_behind(error):
    def fail(*_):
        raise error

    model, _ = accelerated(Mixed())
    with model.norm.register_forward_pre_hook(fail), pytest.raises(error):
        model(x := floats(2, 4, 6, 6))
    if error is KeyboardInterrupt:  # PyTorch runs no hook after one
        model(x)
    assert not torch.overrides.has_torch_function((x,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_pytorchs_tools_keep_working(rig):
    from torch.ao.quantization import fuse_modules
    from torch.fx.experimental.optimization import fuse

    model, plain = accelerated(Mixed().eval())
    x, file = floats(2, 4, 6, 6), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    folded = fuse_modules(model, [["conv", "norm"], ["up", "up_norm"]])
    assert isinstance(folded.norm, nn.Identity)
    assert "norm" not in [node.target for node in fuse(model).graph.nodes]
    with torch.no_grad():
        expected, scripted = step(plain, x), []
        if hasattr(torch.jit, "script"):  # the newest releases have dropped it
            scripted = [torch.jit.script(model), torch.jit.trace(model, x)]
        for each, launches in (
            *[(each, 0) for each in scripted],
            (torch.export.export(model, (x,)).module(), 0),
            (torch.export.export(model, (x,), strict=True).module(), 0),
            (fuse(model), 2),
            (folded, 3),
            (copy.deepcopy(model), 3),
            (torch.load(file, weights_only=False), 3),
            (model, 3),
        ):
            rig.ran.clear()
            assert_all_near(step(each, x), expected)
            assert len(rig.ran) == launches


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_shallow_copy_follows_its_own_geometry(rig, kind, saved):
    (model, plain), x = accelerated(kind(4, 4, 3)), floats(2, 4, 9, 9)
    model = pickle.loads(pickle.dumps(model)) if saved else model
    twin, plain_twin = copy.copy(model), copy.copy(plain)
    twin.dilation = plain_twin.dilation = (2, 2)
    assert twin.weight is model.weight
    for each in (twin, copy.deepcopy(twin), torch.compile(twin, backend="eager")):
        assert_all_near([each(x)], [plain_twin(x)])
    assert not rig.ran
    assert_all_near([model(x)], [plain(x)])
    assert rig.ran


def test_a_replica_uses_its_own_weights(rig):
    model, plain = accelerated(nn.Conv2d(4, 4, 3, bias=False))
    replica, x = model._replicate_for_data_parallel(), floats(2, 4, 6, 6)
    replica.weight, replica.bias = -model.weight.detach(), None
    assert_all_near([replica(x)], [-plain(x)])
    assert rig.ran


@pytest.mark.parametrize("breaks", [False, True])
def test_plain_torch_compile_sees_the_plain_model(rig, breaks):
    class Model(Mixed):
        def forward(self, x):
            y = super().forward(x)
            if breaks:
                torch._dynamo.graph_break()
            return self.conv(y)

    def noted(module, _):
        graphs[-1].append(
            [node.target for node in module.graph.nodes if node.op == "call_function"]
        )
        return module

    x, graphs = floats(2, 4, 8, 8), []
    for each in accelerated(Model()):
        graphs.append([])
        torch.compiler.reset()
        compiled = torch.compile(each, backend=noted, fullgraph=not breaks)
        for _ in range(2):
            compiled(x)
    assert graphs[0] == graphs[1]
    assert not rig.ran


def test_equal_layers_and_later_processes_share_one_verdict(rig, tmp_path):
    plain, x = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(5))), floats(2, 4, 6, 6)
    for races in (1, 0):
        rig.races.clear()
        rig.ran.clear()
        forget()
        model, _ = accelerated(plain, cache=Cache(tmp_path))
        with torch.no_grad():
            model(x)
        assert (len(rig.races), len(rig.ran)) == (races, 5)
        assert {who for _, who in who_runs(model)} == {"ours"}
        rig.wins = lambda p: False


@pytest.mark.parametrize(
    "text",
    [b"\xff\x00{", b"[1]\n3", b'{"size": [0], "padding": 1}', b"[" * 10**5],
    ids=["binary", "no objects", "wrong fields", "nested"],
)
def test_a_damaged_log_costs_only_a_comparison(rig, tmp_path, text):
    for _ in range(2):
        model, _ = accelerated(nn.Conv1d(4, 4, 3), cache=Cache(tmp_path))
        with torch.no_grad():
            model(floats(2, 4, 6))
        for path in (tmp_path / "log").iterdir():
            path.write_bytes(text)
    assert len(rig.races) == len(rig.ran) == 2


def test_later_sizes_borrow_until_they_have_recurred(rig, monkeypatch):

    model, plain = accelerated(nn.Conv1d(4, 4, 3))
    with torch.no_grad():
        for size in range(5, 30):
            assert_all_near(step(model, x := floats(2, 4, size)), step(plain, x))
        assert (len(rig.races), len(rig.ran)) == (1, 25)
        assert ours.report(model).count("(borrowed)") == 24
        monkeypatch.setattr(PACER, "grant", lambda *_: 0.02)
        rig.wins = lambda p: False
        for _ in range(70):
            model(x)
    assert len(rig.races) == 2
    assert who_runs(model)[-1] == ("(model)", "PyTorch")


@pytest.mark.parametrize(
    ("options", "races"), [({"every_size": True}, 3), ({"algo": "instant"}, 0)]
)
def test_the_policy_says_what_is_timed(rig, options, races):
    model, _ = accelerated(nn.Conv1d(40, 40, 3), **options)
    with torch.no_grad():
        for size in (5, 6, 7):
            model(floats(2, 40, size))
    assert len(rig.races) == races


@pytest.mark.parametrize("lost", PASSES)
def test_a_pass_that_loses_is_left_to_pytorch(rig, lost):
    rig.wins = lambda p: p.pass_ != lost
    model, plain = accelerated(nn.Conv2d(4, 6, 3))
    x = floats(2, 4, 6, 6, grad=True)
    assert_all_near(
        *(step(each, x, autocast=torch.bfloat16) for each in (model, plain)), "bfloat16"
    )
    assert [p.pass_ for p in rig.ran] == [each for each in PASSES if each != lost]


def test_a_layer_that_lost_still_measures_other_inputs(rig):
    rig.wins = lambda p: p.pass_ != "forward"
    model, _ = accelerated(nn.Conv2d(4, 6, 3))
    with torch.no_grad():
        for _ in range(3):
            model(x := floats(2, 4, 6, 6))
    assert not rig.ran
    step(model, x)
    assert [p.pass_ for p in rig.ran] == ["backward_filter"]


def test_a_large_input_is_measured_once_the_activations_are_gone(rig, monkeypatch):
    monkeypatch.setattr("cudnn_select.interop.torch.eager.routes._is_better_later", lambda *_: True)
    model, _ = accelerated(nn.Sequential(nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1), nn.Tanh()))
    during = []
    model[2].register_forward_hook(lambda *_: during.append(len(rig.races)))
    with torch.no_grad():
        first = model(x := floats(2, 4, 6))
        assert (during, len(rig.races), len(rig.ran)) == ([0], 1, 0)
        assert who_runs(model) == [("0", "ours"), ("1", "ours")]
        assert_all_near([model(x)], [first])
    assert (len(rig.races), len(rig.ran)) == (1, 2)


@pytest.mark.parametrize(
    ("device", "host", "taken"),
    [(50, 300, True), (99, 100, True), (99, 150, False), (120, 10, False)],
)
def test_a_layer_is_taken_for_the_gpus_time_or_for_the_hosts(device, host, taken):
    from cudnn_select.interop.torch.verdicts import Verdict

    verdict = Verdict(Timing(100, 200), Timing(device, host), "timed", "")
    assert bool(MARGIN.objection([verdict])) is not taken


@pytest.mark.parametrize("slower", ["ours", "theirs"])
def test_only_a_trial_puts_a_model_to_rest(rig, monkeypatch, slower):
    from types import SimpleNamespace

    from cudnn_select.interop.torch.eager import models

    model, _ = accelerated(nn.Sequential(nn.Conv1d(4, 4, 1), nn.ConvTranspose1d(4, 4, 1)))
    x, now = floats(2, 4, 6), [0.0]

    def one_step():
        rig.ran.clear()
        with torch.no_grad():
            model(x)
        now[0] += 1.05 if bool(rig.ran) == (slower == "ours") else 1

    for _ in range(60):
        one_step()
        assert len(rig.ran) == 2
    monkeypatch.setattr(models, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    times = ours.trial(model, one_step)
    assert sorted(times) == pytest.approx([1, 1.05])
    assert (times.pytorch < times.accelerated) == (slower == "ours")
    one_step()
    assert len(rig.ran) == (0 if slower == "ours" else 2)
    assert ("the host sets its pace" in ours.report(model)) == (slower == "ours")
    rig.ran.clear()
    model(x)  # the trial says nothing of steps with gradients
    assert len(rig.ran) == 2


def test_a_checkpoint_survives_a_change_of_side(rig):
    from torch.utils.checkpoint import checkpoint

    model, plain = accelerated(nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 1)))
    x, accelerator = floats(2, 4, 6, 6, grad=True), model._cudnn_select.accelerator
    for rests in (False, True):
        accelerator.forced = rests
        rig.ran.clear()
        with torch.autocast(DEVICE, torch.bfloat16):
            y = checkpoint(model, x, use_reentrant=False)
        accelerator.forced = not rests
        found = torch.autograd.grad(y, [x, *model.parameters()], y.detach().sin())
        assert "forward" in {problem.pass_ for problem in rig.ran}
        assert_all_near((y, *found), step(plain, x, autocast=torch.bfloat16), "bfloat16")


def test_the_functions_take_a_policy(rig, tmp_path):
    x, w = floats(2, 4, 6), floats(4, 4, 3)
    assert_all_near([ours.conv1d(x, w, cache=Cache(tmp_path), **QUICK)], [F.conv1d(x, w)])
    assert len(rig.ran) == 1
    assert any((tmp_path / "checks").iterdir())
    with pytest.raises(ArgumentError, match="time_budget"):
        ours.conv1d(x, w, time_budget=-1)
    with pytest.raises(ArgumentTypeError, match="must be a Cache"):
        ours.accelerate(nn.ReLU(), cache=str(tmp_path))


def test_long_tuning_says_so(capsys, monkeypatch):

    monkeypatch.setattr(progress, "_QUIET_FOR", 0)
    monkeypatch.setattr(progress, "display", progress.Display())
    accelerated(nn.Conv1d(4, 4, 3))[0](floats(2, 4, 6))
    assert capsys.readouterr().err.startswith(
        "cudnn_select: tuning pass 1 of at most 2, after 0 s: forward of x 2x4x6"
    )


def test_a_layers_steps_are_replayed_as_one_and_follow_the_weights(monkeypatch):
    from cudnn_select.interop.torch import private

    model, plain = accelerated(nn.Conv2d(4, 8, 3))
    x, g = random(2, 4, 6, 6, dtype=torch.bfloat16), random(2, 8, 4, 4, dtype=torch.bfloat16)

    def gradients(layer):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = layer(x)
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], g)

    gradients(model)
    # The same addresses each time, as a pool gives them.
    empty, room = functools.cache(private.empty), torch.empty(2**22, device=DEVICE)
    monkeypatch.setattr(private, "empty", lambda *form: empty(*form).detach())
    monkeypatch.setattr(private, "reserve", lambda *_: room.data_ptr() + -room.data_ptr() % 256)
    monkeypatch.setattr(private, "free", bool)
    monkeypatch.setattr(replay, "may_capture", lambda: True)
    monkeypatch.setattr(replay, "_recorded", replay.deque())
    for _ in range(6):
        with torch.no_grad():
            for each in (*model.parameters(), *plain.parameters()):
                each.mul_(-1.5)
        assert_all_near(gradients(model), gradients(plain), "bfloat16")
    assert len(replay._recorded) == 2
    for owner, _ in replay._recorded:  # the CPU machine's clean-up does not see this list
        owner().graphs.clear()
