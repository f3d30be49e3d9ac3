"""The bias as a step after a pass, its gradient, and the passes of an empty batch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..problem import Problem, Shape
from ..runtime.context import Context
from . import sums
from .base import Builder, Launch


def with_bias(launch: Launch, problem: Problem, alpha: float) -> Launch:
    """`launch`, which knows nothing of a bias, followed by adding it if the problem has one."""
    if not problem.bias:
        return launch
    shape, convolve = problem.shape(problem.written), launch.run
    kernel = sums.add_bias(problem.dtype, shape, problem.channels_last, problem.alignment)
    add = kernel.bind(bias_scale=alpha)

    def run(context: Context, a: int, b: int, out: int, bias: int, workspace: int) -> None:
        convolve(context, a, b, out, 0, workspace)
        add(context.stream, 0, 0, out, bias)

    return replace(launch, run=run)


def bias_gradient(
    dtype: str, shape: Shape, channels_last: bool, alpha: float, beta: float
) -> Launch:
    """Sums its first input over all axes but the channels, with the same bits on every run."""
    kernel = sums.sum_channels(dtype, shape, channels_last)
    channels, parts = shape[1], kernel.grid[1]
    begin = kernel.bind()
    finish = sums.sum_partials(dtype, channels, parts).bind(alpha=alpha, beta=beta)

    def run(context: Context, dy: int, _: int, out: int, bias: int, workspace: int) -> None:
        begin(context.stream, dy, 0, workspace, 0)
        finish(context.stream, workspace, 0, out, 0)

    return Launch(run, channels * parts * sums.sum_size(dtype))


@dataclass(frozen=True)
class EmptyBatch:
    """With no samples only the filter gradient has elements, and its sums are zero."""

    name = "empty"

    def prepare(self, problem: Problem, builder: Builder, alpha: float, beta: float) -> Launch:
        if problem.written != "w":
            return Launch(lambda *_: None)
        scale = sums.sum_partials(problem.dtype, problem.elements("w"), 0).bind(beta=beta)
        return Launch(lambda context, a, b, out, *_: scale(context.stream, 0, 0, out, 0))
