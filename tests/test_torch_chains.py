"""Whatever the back end makes of the work around a convolution, the graph gives the same."""

import random

import pytest
from on_graphs import Graph, tensors
from on_torch import F, torch

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]

CHANNELS = 4  # on both sides, so that a scale on the wrong axis of the weights has the right shape
#: Of the result `y`, values `g` by channel, and a tensor `z` like the result.
STEPS = {
    "y + g": lambda y, g, z: y + g,
    "y - g": lambda y, g, z: y - g,
    "g - y": lambda y, g, z: g - y,
    "y * g": lambda y, g, z: y * g,
    "g * y": lambda y, g, z: g * y,
    "y / g": lambda y, g, z: y / g,
    "g / y": lambda y, g, z: g / y,
    "y + 2 g": lambda y, g, z: torch.add(y, g, alpha=2),
    "y + z": lambda y, g, z: y + z,
    "z + y": lambda y, g, z: z + y,
    "y - z": lambda y, g, z: y - z,
    "y * z": lambda y, g, z: y * z,
    "y + y": lambda y, g, z: y + y,
    "y * number": lambda y, g, z: y * -0.5,
    "y + number": lambda y, g, z: y + 3,
    "by column": lambda y, g, z: y * g.flatten(),
}
ENDINGS = [F.relu, F.silu, F.gelu, F.relu6, F.leaky_relu, torch.tanh, F.softplus, torch.neg]


def chain(names, ending, transposed, biased):
    def function(x, w, bias, z, *gs):
        y = (F.conv_transpose1d if transposed else F.conv1d)(x, w, bias if biased else None, 1, 1)
        for name, g in zip(names, gs, strict=True):
            y = STEPS[name](y, g, z)
        return ending(y)

    like = 2, CHANNELS, CHANNELS
    shapes = like, (CHANNELS, CHANNELS, 3), (CHANNELS,), like, *[(CHANNELS, 1)] * len(names)
    inputs = tensors(*shapes)
    graph = Graph(function, inputs)
    torch.testing.assert_close(graph(*inputs), function(*inputs), msg=f"{names}, then {ending}")
    (task,) = graph.tasks
    return task


@pytest.mark.parametrize("seed", range(4))
def test_random_chains(seed):
    pick, fused = random.Random(seed), 0
    for _ in range(25):
        names = pick.choices(list(STEPS), k=pick.randint(1, 3))
        task = chain(names, pick.choice(ENDINGS), pick.random() < 0.5, pick.random() < 0.5)
        fused += bool(task.fusion.store)
    assert fused >= 3


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("names", "whole"),
    [
        (["y * g", "y - g", "y * number", "z + y"], True),
        (["y / g", "y + g"], True),
        (["g - y"], False),
        (["y + z", "y * g"], False),
        (["y + z", "y * number"], False),
        (["y + z", "y + z"], False),
        (["by column"], False),
    ],
    ids=str,
)
def test_a_chain_is_fused_whole_only_if_the_epilogue_can_say_it(names, whole, transposed):
    assert (chain(names, F.relu, transposed, True).fusion.activation.name == "relu") == whole


def after_its_input_changes(x, w, z):
    y = F.conv1d(x, w, padding=1)
    x.mul_(2)
    return F.relu(y + z)


def with_weights_that_change_between(x, w, z):
    y = F.conv1d(x, w * 2, padding=1)
    w[0].mul_(3)  # through a view, so that no edge of the graph orders the next read after it
    return F.conv1d(y, w * 5, padding=1)


@pytest.mark.parametrize("function", [after_its_input_changes, with_weights_that_change_between])
def test_no_read_is_moved_past_a_write_in_place(function):
    inputs = tensors((2, 4, 6), (4, 4, 3), (2, 4, 6))
    graph = Graph(function, inputs)
    assert graph.tasks
    results = [each(*map(torch.clone, inputs)) for each in (graph, function)]
    torch.testing.assert_close(*results)
