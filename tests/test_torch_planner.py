"""What the back end decides from a table of timings."""

import pytest
from on_graphs import Graph, tensors
from on_torch import F, torch

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("rig")]


@pytest.mark.parametrize(
    ("theirs", "ours", "replayed", "reason"),
    [
        ((100, 20), (90, 20), False, ""),
        ((100, 20), (98, 20), False, "too small"),
        ((10, 5), (9.5, 5), False, "too small"),
        ((100, 20), (120, 5), False, "too small"),
        ((20, 15), (10, 30), False, "the host"),
        ((20, 15), (10, 30), True, ""),
        ((20, 40), (10, 30), False, ""),
        ((10, 25), (10, 10), False, ""),  # a tie that spares the host
        ((10, 25), (10, 10), True, "too small"),
        ((10, 25), (11, 10), False, "too small"),
    ],
)
def test_one_site(theirs, ours, replayed, reason):
    graph = Graph(F.conv1d, tensors((2, 4, 6), (4, 4, 3)), lambda _: (theirs, ours), replayed)
    (decision,) = graph.decisions
    assert (decision.taken, reason in decision.reason) == (not reason, True)


@pytest.mark.parametrize(
    ("length", "ours_last", "reorders"),
    [
        (64, (60, 10), True),
        (64, (90, 10), False),  # Inductor's other kernels may like that order less
        (64, (60, 500), False),
        (2**21, (60, 10), False),  # copying in and out takes longer than it saves
    ],
)
def test_another_order_must_pay_for_its_copies(length, ours_last, reorders):
    def times(task):
        return (100, 10), ours_last if task.spec.channels_last else (95, 10)

    inputs = tensors((1, 16, length), (16, 16, 3), dtype=torch.bfloat16)
    (task,) = Graph(F.conv1d, inputs, times).tasks
    assert task.spec.channels_last == reorders


@pytest.mark.parametrize(("filter_time", "taken"), [(101, 2), (120, 1)])
def test_a_gradient_that_ties_goes_with_the_one_that_wins(filter_time, taken):
    def gradients(g, x, w):
        geometry = [1], [0], [1], False, [0], 1
        return torch.ops.aten.convolution_backward(g, x, w, None, *geometry, [True, True, False])[
            :2
        ]

    def times(task):
        return (100, 10), (50 if task.pass_ == "backward_data" else filter_time, 10)

    assert len(Graph(gradients, tensors((2, 4, 4), (2, 4, 6), (4, 4, 3)), times).tasks) == taken
