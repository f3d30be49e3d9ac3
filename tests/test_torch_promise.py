"""In PyTorch we give what it gives: no less exactly, in its order, and without a crash."""

import copy
import gc
import threading
import weakref

import numpy as np
import pytest
from on_torch import (
    DEVICE,
    QUICK,
    F,
    accelerated,
    assert_all_near,
    assert_near,
    forget,
    nn,
    ours,
    random,
    step,
    torch,
)

from cudnn_select import Cache

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]


def floats(*shape, grad=False):
    return random(*shape, dtype=torch.float32, grad=grad)


def compiled(plain, **options):
    back_end = ours.backend(**QUICK)
    return torch.compile(copy.deepcopy(plain.to(DEVICE)), backend=back_end, **options)


class Direct(nn.Module):
    def __init__(self, *shape, **geometry):
        super().__init__()
        self.weight, self.geometry = nn.Parameter(torch.rand(shape)), geometry

    def forward(self, x):
        return F.conv2d(x, self.weight, **self.geometry)


class Then(nn.Module):
    def __init__(self, conv, tail):
        super().__init__()
        self.conv, self.tail = conv, tail

    def forward(self, x):
        return self.tail(self.conv(x))


@pytest.fixture
def tf32(monkeypatch):
    """PyTorch takes TF32 on the passes in `taken`. We `asked` about some, and `had` it on some."""
    from types import SimpleNamespace

    from cudnn_select.interop.torch import precision, runner

    state, choose = SimpleNamespace(taken=(), asked=[], had={}), runner.Runner._choose

    def shows(theirs):
        state.asked.append(theirs.task.pass_)
        return theirs.task.pass_ in state.taken

    def noted(self, binding):
        state.had[self.task.pass_] = binding.tuner.policy.allow_tf32
        return choose(self, binding)

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(precision, "shows_tf32", shows)
    monkeypatch.setattr(runner.Runner, "_choose", noted)
    return state


def by_the_functions(plain):
    return Then(nn.Identity(), lambda x: ours.conv2d(x, plain.to(DEVICE).weight, **QUICK))


@pytest.mark.parametrize(
    "way",
    [
        lambda plain: accelerated(plain)[0],
        by_the_functions,
        pytest.param(compiled, marks=pytest.mark.inductor),
    ],
    ids=["accelerate", "functions", "back end"],
)
def test_tf32_is_taken_only_on_the_passes_where_pytorch_takes_it(tf32, way):
    tf32.taken = ("backward_data",)
    way(nn.Conv2d(4, 4, 3))(floats(2, 4, 6, 6, grad=True)).sum().backward()
    assert tf32.had == {"forward": False, "backward_data": True, "backward_filter": False}


@pytest.mark.parametrize(("channels", "expected"), [(3, False), (32, True)])
def test_with_no_measurement_few_channels_get_no_tf32(tf32, channels, expected):
    with torch.no_grad():
        accelerated(nn.Conv1d(channels, 32, 3), algo="instant")[0](floats(2, channels, 6))
    assert (tf32.asked, tf32.had) == ([], {"forward": expected})


@pytest.mark.parametrize(("channels", "asked"), [(3, 2), (32, 1)])
def test_what_pytorch_showed_is_stored_and_a_thin_layer_asks_at_each_size(
    tf32, tmp_path, channels, asked
):
    tf32.taken = ("forward",)
    for _ in range(2):
        forget()
        model, _ = accelerated(nn.Conv1d(channels, 32, 3), cache=Cache(tmp_path))
        with torch.no_grad():
            model(floats(2, channels, 6)), model(floats(2, channels, 7))
    assert (len(tf32.asked), tf32.had) == (asked, {"forward": True})


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("pass_", ["forward", "backward_data", "backward_filter"])
def test_a_lost_bit_shows_tf32(monkeypatch, pass_, rounds):
    from cudnn_select.interop.torch import precision, runner, task

    spec = task.Spec((2, 3, 9), (4, 3, 3), (2,), (1,), (1,), (0,), 1, False, False)
    device = floats(1).get_device()
    theirs = runner.Runner(task.Task(pass_, spec, "float32", device, True, False, task.Settings()))
    exact = theirs.theirs
    if rounds:
        monkeypatch.setattr(theirs, "theirs", lambda a, *rest: exact(a.half().float(), *rest))
    assert precision.shows_tf32(theirs) == rounds


NOT_ACTIVATIONS = {
    "an epsilon": lambda y: y.relu() + 2.2e-16,
    "a floor": lambda y: y.clamp(min=1e-20),
    "a truth value": lambda y: y.relu().bool().float(),
    "a negated mask": lambda y: -(y > 0).float(),
    "a choice that drops NaN": lambda y: torch.where(y > 0, y, y * 0 + 1e-30),
    "an epsilon after a sigmoid": lambda y: (y * 50).sigmoid() + 1e-16,
}


@pytest.mark.inductor
@pytest.mark.parametrize("name", NOT_ACTIVATIONS)
def test_the_back_end_takes_nothing_else_for_an_activation(rig, name):
    plain, x = Then(nn.Conv1d(4, 4, 1), NOT_ACTIVATIONS[name]), floats(2, 4, 50)
    with torch.no_grad():
        torch.testing.assert_close(compiled(plain)(x), plain(x), rtol=1e-2, atol=0)
    assert len(rig.ran) == 1


@pytest.mark.inductor
@pytest.mark.parametrize(("scale", "size"), [(1e-6, 1e3), (1e6, 1e-3)])
def test_a_scale_is_not_folded_into_float16_weights(rig, scale, size):
    scales = torch.full((8, 1), scale, device=DEVICE)
    plain = Then(nn.Conv1d(8, 8, 3, bias=False), lambda y: (y * scales).half().relu())
    x = (size * floats(2, 8, 20)).half()
    with torch.no_grad():
        assert_near(compiled(plain.half())(x), plain(x), "float16")
    assert len(rig.ran) == 1


@torch.compiler.nested_compile_region
def region(conv, x):
    return conv(x).tanh() + x


class Regions(nn.ModuleList):
    def forward(self, x):
        return region(self[2], region(self[1], self[0](x)))


@pytest.mark.inductor
def test_a_nested_region_may_hand_back_its_input(rig):
    plain, x = (
        Regions(nn.Conv1d(16, 16, 3, padding=1) for _ in range(3)),
        floats(2, 16, 20, grad=True),
    )
    results = [step(each, x, autocast=torch.bfloat16) for each in (compiled(plain), plain)]
    assert_all_near(*results, "bfloat16")
    assert len(rig.ran) == 9


@pytest.mark.inductor
@pytest.mark.parametrize("trains", [False, True])
def test_a_branch_gets_its_input_in_the_order_it_was_traced_in(rig, trains):
    plain = Then(
        nn.Conv1d(16, 16, 3), lambda y: torch.cond(y[0, 0, 0] > 9, torch.sin, torch.cos, (y,))
    )
    x = floats(2, 16, 40, grad=True)
    with torch.set_grad_enabled(trains):
        results = [step(each, x, autocast=torch.bfloat16) for each in (compiled(plain), plain)]
    assert_all_near(*results, "bfloat16")
    assert rig.ran[0].channels_last


#: The first runs as one node, and the second pass by pass.
LAYERS = [lambda: nn.Conv2d(4, 4, 3), lambda: nn.Conv2d(4, 4, 2, padding="same")]
each_layer = pytest.mark.parametrize("make", LAYERS, ids=["fused", "stepwise"])
pytestmark.append(pytest.mark.filterwarnings("ignore:Using padding='same'"))


@each_layer
def test_autograds_zero_tensor_has_no_memory_to_read(rig, make):
    model, _ = accelerated(make())
    model(x := floats(2, 4, 6, 6, grad=True)).sgn().sum().backward()
    assert not x.grad.any()
    assert not model.weight.grad.any()
    assert not model(torch._efficientzerotensor(x.shape, device=x.device)).std(0).any()
    assert rig.ran


@each_layer
@pytest.mark.parametrize("change", [torch.Tensor.double, lambda w: w[:2].clone()])
def test_a_saved_tensor_that_has_changed_is_refused_as_pytorch_refuses_it(rig, make, change):
    model, _ = accelerated(make())
    y = model(floats(2, 4, 6, 6, grad=True))
    assert rig.ran
    model.weight.data = change(model.weight.data)
    with pytest.raises(RuntimeError):
        y.sum().backward()


def test_numpys_integers_are_integers(rig):
    one, two = np.int64(1), np.int32(2)
    model, plain = accelerated(nn.Conv2d(4, 4, 3, two, one, one, two))
    assert_all_near(step(model, x := floats(2, 4, 6, 6, grad=True)), step(plain, x))
    w = plain.weight
    assert_all_near(
        [ours.conv2d(x, w, None, two, one, groups=two, **QUICK)], [F.conv2d(x, w, None, 2, 1, 1, 2)]
    )
    assert len(rig.ran) == 4


VIEWS = {
    "reversed axes": lambda x: x.permute(0, 3, 2, 1),
    "channels last": lambda x: x.permute(0, 3, 1, 2),
    "a slice of those": lambda x: x.permute(0, 3, 1, 2)[:, :, ::2],
    "batch inside": lambda x: x.permute(1, 3, 0, 2),
    "one row": lambda x: x[:, :1].permute(0, 3, 1, 2),
    "broadcast": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.gpu)]
)
def test_a_result_has_pytorchs_strides(rig, view, dtype):
    x = VIEWS[view](random(4, 4, 4, 4, dtype=dtype))
    for layer in (nn.Conv2d(4, 6, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1, groups=4)):
        model, plain = accelerated(layer.to(dtype))
        assert model(x).stride() == plain(x).stride()
    assert len(rig.ran) == 2


def test_a_dropped_model_is_freed_at_once(rig):
    model, _ = accelerated(nn.Sequential(nn.Conv2d(4, 4, 3), Direct(4, 4, 1, 1)))
    step(model, floats(2, 4, 6, 6))
    weights = list(map(weakref.ref, model.parameters()))
    gc.disable()
    try:
        del model
        assert [each() for each in weights] == [None] * 3
    finally:
        gc.enable()
    assert rig.ran


def test_a_clone_may_outlive_the_layer_that_it_shares_its_attributes_with(rig):
    model, plain = accelerated(nn.Conv2d(4, 4, 3, 2, 1, padding_mode="reflect"))
    clone = object.__new__(nn.Conv2d)
    vars(clone).update(vars(model))
    del model
    assert_all_near([clone(x := floats(2, 4, 6, 6))], [plain(x)])
    assert rig.ran


def test_two_threads_in_a_first_call_leave_no_mode_on():
    inside, done, left_on = threading.Event(), threading.Event(), []

    def wait_in_the_other_thread(y):
        if threading.current_thread() is other:
            inside.set()
            done.wait(60)
        return y

    def call():
        model(x)
        left_on.append(torch.overrides.has_torch_function((x,)))

    model, x = ours.accelerate(Then(nn.Identity(), wait_in_the_other_thread)), floats(1)
    (other := threading.Thread(target=call)).start()
    inside.wait(60)
    call()
    done.set()
    other.join()
    assert left_on == [False, False]
    assert not model._forward_hooks


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this release has dropped it")
def test_a_model_that_has_not_run_yet_is_traced():
    model, plain = accelerated(Then(nn.Conv2d(4, 4, 3), torch.relu))
    assert_all_near([torch.jit.trace(model, x := floats(2, 4, 6, 6))(x)], [plain(x)])


def test_pytorch_counts_the_users_hooks_and_not_ours():
    model, _ = accelerated(Direct(4, 4, 1, 1))
    assert (bool(model._forward_hooks), len(model._forward_hooks)) == (True, 0)
    with model.register_forward_hook(lambda *given: -given[2]):
        assert len(model._forward_hooks) == 1
        assert (model(floats(2, 4, 3, 3).abs()) < 0).all()


@pytest.mark.gpu
def test_a_model_that_has_not_run_yet_is_made_a_graphed_callable(rig):
    model, plain = accelerated(Then(nn.Conv2d(4, 4, 3), Direct(4, 4, 1, 1)))
    x = floats(2, 4, 6, 6, grad=True)
    graphed = torch.cuda.make_graphed_callables(model, (x.detach().clone().requires_grad_(),))
    assert rig.ran
    assert_all_near(step(graphed, x), step(plain, x))


@each_layer
def test_compiled_autograd_sees_pytorchs_own_gradients(rig, make):
    (model, plain), x = accelerated(make()), floats(2, 4, 6, 6)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        model(x).sin().sum().backward()
    plain(x).sin().sum().backward()
    assert_all_near(*([each.weight.grad, each.bias.grad] for each in (model, plain)))
    assert rig.ran


class Encoder(Direct):
    def __init__(self):
        super().__init__(8, 1, 1, 1)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x):
        tokens = super().forward(x).flatten(2).mT
        mask = torch.arange(4, device=x.device) >= torch.tensor([[4], [2]], device=x.device)
        return self.encoder(tokens, src_key_padding_mask=mask)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_masked_transformer_takes_its_own_path_on_every_call(rig):
    (model, plain), x = accelerated(Encoder().eval()), floats(2, 1, 2, 2)
    with torch.no_grad():
        for _ in range(2):
            assert_all_near([model(x)], [plain(x)])
    assert len(rig.ran) == 2
