"""Rough times of rewritten problems: enough to order them, and to skip those that cannot win."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from ..fusion import Op
from ..problem import OPERANDS, ROLES, Problem, ceil_div, round_up
from .builder import Builder
from .kind import Candidate, Chain, Transform, repeats
from .rewrites.recipe import Recipe, Solve

_LAUNCH = 2.5e-6  # seconds that even the smallest kernel adds
_OUTPUTS_A_PROCESSOR, _MOST_SPLITS = 512, 32
_OF_PEAK = 0.65  # of the arithmetic rate, for a good engine on a good shape


def _moving(size: float, builder: Builder) -> float:
    return size / (0.9 * builder.hardware.bandwidth)


def of_a_pass(size: float, builder: Builder) -> float:
    """A kernel that moves this many bytes."""
    return _LAUNCH + _moving(size, builder)


def limit(p: Problem, builder: Builder) -> float:
    """What no direct sum beats. The best matrix products reach 0.8 of the peak."""
    rate = 0.8 * builder.hardware.rate(p.dtype, builder.policy.allow_tf32)
    return max(p.flops / rate, _moving(p.traffic, builder))


def at_rate(p: Problem, share: float, builder: Builder) -> float:
    """A kernel without tensor cores that reaches this share of the peak."""
    arithmetic = p.flops / (share * builder.hardware.rate(p.number.sums, False))
    return _LAUNCH + max(arithmetic, _moving(p.traffic, builder))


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
    if p.written != "w":  # an engine splits a long sum only so far
        arithmetic /= min(1, _MOST_SPLITS * filled_share(p, builder))
    if p.written == "x" and max(p.stride) > 1:  # it runs as one small product for each phase
        penalty = 1 + min(32, prod(p.stride)) / 8
        arithmetic, memory = penalty * arithmetic, penalty * memory
    return _LAUNCH + max(arithmetic, memory) + 0.2 * min(arithmetic, memory)


def directly(p: Problem, builder: Builder) -> float:
    """A hopeful time for whatever multiplies every tap, our single-channel kernels included."""
    return min(solving(p, builder), at_rate(p, _OF_PEAK * filled_share(p, builder), builder))


def filled_share(p: Problem, builder: Builder) -> float:
    """Of the GPU, by a kernel whose threads each sum a few whole outputs."""
    return min(1, p.elements(p.written) / (_OUTPUTS_A_PROCESSOR * builder.hardware.processors))


def as_ranked(p: Problem, builder: Builder) -> float:
    """The likely time of cuDNN's first choice, which is far from the best on thin layers."""
    seconds, channels = solving(p, builder, _OF_PEAK / 8), (p.c // p.groups, p.k // p.groups)
    if not p.channels_last and max(p.kernel) > 1 and min(channels) >= 16:
        seconds += 2 * _moving(p.traffic, builder)  # it transposes
    if p.channels_last and min(channels) > 32 and any(each * p.itemsize % 16 for each in channels):
        seconds *= 4
    if p.groups == p.c == p.k:
        seconds *= 2
    if p.written != "w" or p.groups > 1 or min(channels) > 64:
        return seconds
    is_dense = p.number.narrow and p.channels_last and max(p.kernel) > 1
    return seconds * (2.5 if min(channels) < 64 else 1.4 if is_dense else 1)


def _copying(recipe: Recipe, outer: Problem, builder: Builder) -> float:
    # A subsampled tensor is read only in part.
    sizes = [
        size + min(outer.nbytes(role), 2 * size)
        for role in ROLES
        if (size := recipe.temporaries.get(f"{role}'"))
    ]
    return sum(of_a_pass(size, builder) for size in sizes)


def _unabsorbed(p: Problem, absorbs: Callable[[Op], bool], builder: Builder) -> float:
    """The kernels that lowering puts before and after."""
    read, _, written = OPERANDS[p.pass_]
    sides = (p.fusion.load, read), (p.fusion.store, written)
    roles = (role for ops, role in sides if not all(map(absorbs, ops)))
    return sum(of_a_pass(2 * p.nbytes(role), builder) for role in roles)


def by_a_library(p: Problem, builder: Builder) -> float:
    """That of cuDNN's first choice, with a kernel on either side for any ops."""
    return as_ranked(p, builder) + _unabsorbed(p, lambda op: op in tuple(p.bare.fusion), builder)


def rewritten(rewrites: Chain, problem: Problem, builder: Builder) -> tuple[float, Problem]:
    """A hopeful time for a chain, and its inner problem. Raises UnsupportedError if it fails."""
    if not rewrites:
        return solving(problem, builder), problem
    given = rewrites[0].given(problem)
    recipe = rewrites[0].apply(given)
    parts = sum(isinstance(step, Solve) for step in recipe.steps)
    seconds, inner = rewritten(rewrites[1:], recipe.inner, builder)
    seconds = _copying(recipe, problem, builder) + parts * seconds
    if isinstance(rewrites[0], Transform):
        seconds += rewrites[0].overhead(given, builder)
    seconds += _unabsorbed(problem, lambda op: op in tuple(given.fusion), builder)
    if recipe.spreads_nan and builder.policy.strict_nan:  # the repair step reads the result
        seconds += of_a_pass(problem.nbytes(problem.written), builder)
    return seconds, inner


def of(candidate: Candidate, p: Problem, builder: Builder) -> float:
    """A likely time. Raises UnsupportedError or CudnnError for some that cannot run."""
    chain, solver = candidate
    if not chain:
        return solver.estimate(p, builder) + _unabsorbed(p, solver.absorbs, builder)
    seconds, inner = rewritten(chain, p, builder)
    beyond_hope = solver.estimate(inner, builder) - solving(inner, builder)
    return seconds + repeats(chain, p) * beyond_hope
