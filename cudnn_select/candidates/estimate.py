"""Rough times of rewritten problems: enough to order them, and to skip those that cannot win."""

from __future__ import annotations

from math import prod

from ..problem import ROLES, Problem, ceil_div, round_up
from .candidate import Builder, Chain
from .rewrites.recipe import Recipe, Solve

_LAUNCH = 2.5e-6  # seconds that even the smallest kernel adds
_OF_PEAK = 0.65  # of the arithmetic rate, for a good engine on a good shape


def _moving(size: float, builder: Builder) -> float:
    return size / (0.9 * builder.hardware.bandwidth)


def _occupied(channels: int, small_tile: int, large_tile: int) -> float:
    """Channels as the engines pay for them. Only the slower ones have the small tile."""
    return (round_up(channels, small_tile) + round_up(channels, large_tile)) / 2


def solving(problem: Problem, builder: Builder, plain_share: float = _OF_PEAK / 2) -> float:
    """A hopeful time for the best engine on the problem as it stands."""
    p, hardware = problem, builder.hardware
    c, k = p.c // p.groups, p.k // p.groups
    summed = 32 // p.itemsize, 128 // p.itemsize
    pairs = _occupied(c, *(summed if p.written != "x" else (32, 64)))
    pairs *= _occupied(k, *(summed if p.written == "x" else (32, 64)))
    pixels = p.n * prod(p.out_size)
    work = 2 * pixels * prod(p.kernel) * p.groups * pairs
    if p.written != "w":  # too few tiles leave processors idle
        tiles = ceil_div(pixels, 64) * p.groups * ceil_div(c if p.written == "x" else k, 64)
        work *= max(1, hardware.processors / tiles) ** 0.5
    arithmetic = work / (_OF_PEAK * hardware.rate(p.dtype, builder.policy.allow_tf32))
    if not p.number.narrow:  # some engines without tensor cores pay only for the channels there are
        arithmetic = min(arithmetic, p.flops / (plain_share * hardware.rate(p.dtype, False)))
    memory = _moving(p.traffic, builder)
    if p.written == "x" and max(p.stride) > 1:  # it runs as one small product for each phase
        penalty = 1 + min(32, prod(p.stride)) / 8
        arithmetic, memory = penalty * arithmetic, penalty * memory
    return _LAUNCH + max(arithmetic, memory) + 0.2 * min(arithmetic, memory)


def directly(p: Problem, builder: Builder) -> float:
    """A hopeful time for whatever multiplies every tap, our single-channel kernels included."""
    plain = p.flops / (_OF_PEAK * builder.hardware.rate(p.number.sums, False))
    return min(solving(p, builder), _LAUNCH + max(plain, _moving(p.traffic, builder)))


def as_ranked(p: Problem, builder: Builder) -> float:
    """The likely time of cuDNN's first choice, which is far from the best on thin layers."""
    seconds, channels = solving(p, builder, _OF_PEAK / 8), (p.c // p.groups, p.k // p.groups)
    if not p.channels_last and max(p.kernel) > 1 and min(channels) >= 16:
        seconds += 2 * _moving(p.traffic, builder)  # it transposes
    if p.channels_last and min(channels) > 32 and any(each * p.itemsize % 16 for each in channels):
        seconds *= 4
    return seconds * (2.5 if p.written == "w" and min(channels) < 64 and p.groups == 1 else 1)


def _copying(recipe: Recipe, outer: Problem, builder: Builder) -> float:
    # A subsampled tensor is read only in part.
    sizes = [
        size + min(outer.nbytes(role), 2 * size)
        for role in ROLES
        if (size := recipe.temporaries.get(f"{role}'"))
    ]
    return sum(_LAUNCH + _moving(size, builder) for size in sizes)


def rewritten(rewrites: Chain, problem: Problem, builder: Builder) -> tuple[float, Problem]:
    """A hopeful time for a chain, and its inner problem. Raises UnsupportedError if it fails."""
    if not rewrites:
        return solving(problem, builder), problem
    recipe = rewrites[0].apply(problem)
    parts = sum(isinstance(step, Solve) for step in recipe.steps)
    seconds, inner = rewritten(rewrites[1:], recipe.inner, builder)
    seconds = _copying(recipe, problem, builder) + parts * seconds
    if recipe.spreads_nan and builder.policy.strict_nan:  # the repair step reads the result
        seconds += _LAUNCH + _moving(problem.nbytes(problem.written), builder)
    return seconds, inner
