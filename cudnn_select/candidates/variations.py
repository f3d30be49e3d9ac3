"""Candidates that cuDNN's heuristic does not list: other knob values, engines and batch splits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..errors import CudnnError, UnsupportedError
from ..lowlevel import EngineConfig, KnobType
from ..problem import Problem, ceil_div
from .base import Builder, Candidate, trial_scalars
from .engine import CudnnEngine, graph_of, is_compiled, objection
from .recipe import Rewrite, Rewritten, innermost, is_small, unwrap, wrap
from .rewrites.split import MOST_PARTS, Split

# How the sum is split matters most, and the tile next.
_FIRST_KNOBS = (
    KnobType.SPLIT_K_SLC,
    KnobType.SPLIT_K,
    KnobType.TILE_SIZE,
    KnobType.TILE_CGA_M,
    KnobType.TILE_CGA_N,
)
_FEW_VALUES = 32


def _knob_ranges(candidate: Candidate, problem: Problem, builder: Builder) -> dict[KnobType, range]:
    chain, leaf = unwrap(candidate)
    if not isinstance(leaf, CudnnEngine):
        return {}
    engine = leaf.engine(innermost(chain, problem), builder)
    return {} if is_compiled(engine) else engine.knobs


def knobs_of(candidate: Candidate, problem: Problem, builder: Builder) -> list[KnobType]:
    """The knobs that can be turned without compiling, likeliest to matter first."""
    knobs = _knob_ranges(candidate, problem, builder)
    return [k for k in _FIRST_KNOBS if k in knobs] + [k for k in knobs if k not in _FIRST_KNOBS]


def turned(
    candidate: Candidate, knob: KnobType, problem: Problem, builder: Builder
) -> list[Candidate]:
    """The candidate with other values of one knob: all of a few, or a spread of many."""
    chain, leaf = unwrap(candidate)
    assert isinstance(leaf, CudnnEngine)
    allowed = _knob_ranges(candidate, problem, builder)[knob]
    now = dict(leaf.config.knobs).get(knob, allowed.start)
    values = list(allowed[:_FEW_VALUES])
    if knob in (KnobType.TILE_CGA_M, KnobType.TILE_CGA_N):
        values = [1, 2, 3, 4, 8]
    elif len(allowed) > _FEW_VALUES:
        processors = builder.hardware.processors
        values = [round(now * factor) for factor in (0.25, 0.5, 0.75, 1.5, 2, 4)]
        values += [processors // 4, processors // 2, processors, 2 * processors, 4 * processors]
    wanted = [value for value in dict.fromkeys(values) if value in allowed and value != now]
    return [wrap(chain, CudnnEngine(leaf.config.with_knob(knob, value))) for value in wanted]


def unlisted(
    chain: tuple[Rewrite, ...], problem: Problem, builder: Builder, *, compiled: bool
) -> list[Candidate]:
    """The compiled engines over their kernel configurations, or the others as they come."""
    inner = innermost(chain, problem)
    configs = []
    for engine in graph_of(inner, builder, *trial_scalars(inner)).engines():
        if objection(engine, inner, builder) or is_compiled(engine) != compiled:
            continue
        bare = EngineConfig(engine.index)
        if not compiled:
            configs.append(bare)
        elif KnobType.KERNEL_CFG in engine.knobs:
            values = engine.knobs[KnobType.KERNEL_CFG]
            configs += [bare.with_knob(KnobType.KERNEL_CFG, value) for value in values]
    return [wrap(chain, CudnnEngine(config)) for config in configs]


def splits(problem: Problem) -> Iterator[Split]:
    """Ever smaller parts of the batch."""
    samples = problem.n
    while samples > 1 and ceil_div(problem.n, ceil_div(samples, 2)) <= MOST_PARTS:
        samples = ceil_div(samples, 2)
        yield Split(samples)


def split_if_huge(problem: Problem) -> tuple[Split, ...]:
    """The largest parts that 32 bits can index, if the whole is past that and such parts exist."""
    if is_small(problem):
        return ()
    return next(((s,) for s in splits(problem) if is_small(problem.replace(n=s.samples))), ())


def split_to_fit(
    candidate: Candidate, limit: int, problem: Problem, builder: Builder
) -> Candidate | None:
    """The candidate on the largest parts of the batch that need no more than `limit`."""
    previous = None
    for split in splits(problem):
        smaller = Rewritten(split, candidate)
        with contextlib.suppress(CudnnError, UnsupportedError):
            workspace = smaller.prepare(problem, builder, *trial_scalars(problem)).workspace
            if workspace <= limit:
                return smaller
            if previous is not None and workspace > 0.9 * previous:
                break  # what is left does not depend on the batch
            previous = workspace
    return None
