"""Times our convolution against PyTorch's on one layer's real call, host time included."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ...errors import CudnnSelectError
from ...tuning.search import timer
from ...tuning.search.timer import Timing
from .functional import Arguments, Convolver, pytorchs, repeater, state
from .fused import fuse
from .passes import Passes, Tensor, as_host, passes_for

#: Ours must take no more than this share of PyTorch's time to count as faster.
MARGIN = 0.93
# A network starts autograd once for all its layers, so the calls that we time share that too.
_STEPS = 4


@dataclass(frozen=True)
class Verdict:
    """The outcome for one input. Times are seconds for the forward call and its backward."""

    shape: tuple[int, ...]
    ours: Convolver | None  # None leaves the call to PyTorch
    remark: str
    pytorch_time: float | None = None
    our_time: float | None = None


def _race(calls: Mapping[str, Callable[[], object]]) -> dict[str, Timing]:
    return {name: timer.median(runs) for name, runs in timer.compare(calls, 5).items()}


def is_faster(ours: Timing, theirs: Timing) -> bool:
    """Whether ours, host time included, beats PyTorch's time on the GPU.

    Host time that we seem to save does not count. Within a model our code runs from colder caches
    than in this race, and such gains turn into losses.
    """
    return ours.cost < MARGIN * theirs.device


def _share_passes(
    passes: Passes, operands: dict[str, tuple[Tensor, Tensor, Tensor | None]]
) -> list[str]:
    """Leave each pass to whoever runs it faster, and name those that are ours."""
    won = []
    for pass_, tensors in operands.items():
        sides = {"theirs": passes.run_theirs, "ours": passes.run_ours}
        times = _race(
            {side: functools.partial(run, pass_, *tensors) for side, run in sides.items()}
        )
        if is_faster(times["ours"], times["theirs"]):
            won.append(pass_)
            passes.theirs -= {pass_}
        else:
            passes.theirs |= {pass_}
    return won


def _contest(x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments) -> Verdict:
    shape, training = tuple(x.shape), torch.is_grad_enabled()
    x, w = (tensor.detach().requires_grad_(training and tensor.requires_grad) for tensor in (x, w))
    if bias is not None:
        bias = bias.detach().requires_grad_(training and bias.requires_grad)
    leaves = [t for t in (x, w, bias) if t is not None and t.requires_grad]
    with torch.no_grad():
        if (stated := state(x, w, bias, arguments)) is None:
            return Verdict(shape, None, "only PyTorch runs this call")
        passes = passes_for(stated.spec, stated.x, True)
        dy = stated.x.new_empty(passes.y_shape)
        dy = passes.dense(dy.normal_(generator=torch.Generator(x.device)))  # not the model's stream
        operands = {"forward": (stated.x, stated.w, stated.bias)}
        if x.requires_grad:
            operands["backward_data"] = dy, stated.w, None
        if w.requires_grad:
            operands["backward_filter"] = stated.x, dy, None
        won = _share_passes(passes, operands)
    if not won:
        return Verdict(shape, None, "no pass is faster")
    # Each way to run the layer, with the passes that are ours in it.
    ways: dict[str, tuple[Convolver, list[str]]] = {}
    if fused := fuse(passes, list(operands), (x, w, bias), stated, arguments):
        ways["fused"] = fused, list(operands)
    if not fused or len(won) < len(operands):
        ways["shared"] = repeater(x, w, bias, arguments), won

    def steps(convolve: Convolver) -> Callable[[], object]:
        def run() -> object:
            ys = [convolve(x, w, bias) for _ in range(_STEPS)]
            return torch.autograd.grad(ys, leaves, [dy.view_as(ys[0])] * _STEPS) if leaves else ys

        return run

    calls = {name: steps(convolve) for name, (convolve, _) in ways.items()}
    timings = _race({"theirs": steps(functools.partial(pytorchs, a=arguments)), **calls})
    theirs = timings.pop("theirs")
    best = min(timings, key=lambda name: timings[name].cost)
    ours, (convolve, taken) = timings[best], ways[best]
    times = theirs.cost / _STEPS, ours.cost / _STEPS
    if is_faster(ours, theirs):
        choices = (passes.prepared(p, operands[p][2] is not None).choice for p in taken)
        names = (f"{p}: {c.name.partition(':')[0]}" for p, c in zip(taken, choices, strict=True))
        return Verdict(shape, convolve, ", ".join(names), *times)
    cause = "the host sets the pace" if ours.host > ours.device else "the gain is too small"
    return Verdict(shape, None, cause, *times)


def judge(x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments) -> Verdict:
    """Leaves gradients, random state and activation checkpointing as they were."""
    unhooked = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)
    # Autocast would cast our copy of x once for PyTorch's side, and not on every call.
    casting = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    uncached = torch.autocast("cuda", *casting, cache_enabled=False)
    # A step wakes autograd's thread once, whatever its layers do, and that can take long.
    here = torch.autograd.set_multithreading_enabled
    try:
        with torch.cuda.device(x.device), as_host(), unhooked, uncached, here(False):
            return _contest(x, w, bias, arguments)
    except (CudnnSelectError, torch.cuda.OutOfMemoryError) as error:
        return Verdict(tuple(x.shape), None, str(error).splitlines()[0])
