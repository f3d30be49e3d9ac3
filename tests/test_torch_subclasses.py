"""Tensor subclasses, and the warning when nothing of a model is ours."""

import contextlib
import functools
import warnings

import pytest
from on_torch import QUICK, F, accelerated, assert_all_near, nn, ours, random, step, torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from cudnn_select import errors

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]


class Labelled(torch.Tensor):
    """As MONAI's."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            result.made_by = func
        return result


class Unwrapping(torch.Tensor):
    """As torchvision's."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class Meddling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (F.conv2d, F.conv_transpose2d):
            args = args[0], -args[1], *args[2:]
        return super().__torch_function__(func, types, args, kwargs)


def picture():
    x = random(2, 4, 6, 6, dtype=torch.float32, grad=False)
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", [Labelled, Unwrapping, Meddling])
def test_a_subclass_has_its_say_and_then_we_run(rig, kind):
    layers = nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 4, 3)
    model, plain = accelerated(nn.Sequential(*layers))
    x = picture().as_subclass(kind).requires_grad_()
    for _ in range(2):
        rig.ran.clear()
        actual, expected = step(model, x), step(plain, x)
        assert_all_near(actual, expected)
        assert (type(actual[0]), vars(actual[0])) == (type(expected[0]), vars(expected[0]))
        assert len(rig.ran) == 6
    assert "the norm stays in channels last" in ours.report(model)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("kind", [Labelled, Unwrapping, Meddling])
def test_the_functions_take_one_too(rig, kind):
    x, w = picture().as_subclass(kind), random(4, 4, 3, 3, dtype=torch.float32)
    actual, expected = ours.conv2d(x, w, **QUICK), F.conv2d(x, w)
    assert_all_near([actual], [expected])
    assert (type(actual), len(rig.ran)) == (type(expected), 1)


def test_an_activation_in_place_costs_a_subclass_no_copy_of_its_gradient():
    layers = nn.Conv2d(4, 4, 3), nn.ReLU(True), nn.InstanceNorm2d(4), nn.LeakyReLU(0.1, True)
    (model, plain), x = accelerated(nn.Sequential(*layers)), picture().as_subclass(Labelled)
    y = model(x)
    node, names = y.grad_fn, []
    while node:
        names.append(type(node).__name__)
        node = node.next_functions[0][0]
    assert len(names) > 3
    assert not any("CopySlices" in name or "AsStrided" in name for name in names)
    assert_all_near(step(model, x)[:2], step(plain, x)[:2])


def selectively(model, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    return checkpoint(model, x, use_reentrant=False, context_fn=contexts)


def under(**flags):
    def call(model, x):
        with torch.backends.cudnn.flags(**flags):
            return model(x)

    return call


REASONS = {
    "TwoTensor is a tensor subclass": lambda model, x: model(TwoTensor(x, x)),
    "determinism is asked for": under(enabled=True, deterministic=True),
    "cuDNN is switched off": under(enabled=False),
    "selective checkpointing": selectively,
}


@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.parametrize("has_run", [False, True])
def test_it_warns_once_if_nothing_at_all_is_taken(rig, reason, has_run, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    model, _ = accelerated(nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 1)))
    if has_run:
        model(picture().contiguous())
    with contextlib.ExitStack() as stack:
        said = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        for _ in range(2):
            REASONS[reason](model, picture())
    ours_said = [str(each.message) for each in said if each.category is errors.CudnnSelectWarning]
    assert [reason in each for each in ours_said] == ([] if has_run else [True])
    assert has_run or reason in ours.report(model)
