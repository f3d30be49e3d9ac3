"""Candidates that cuDNN's heuristic does not list: other knob values, engines and batch splits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from math import prod

from ..errors import CudnnError, UnsupportedError
from ..lowlevel import Engine, EngineConfig, KnobType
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
_TILE = 128  # the usual side of a tile of the result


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


def _allowed(problem: Problem, builder: Builder) -> list[Engine]:
    with contextlib.suppress(CudnnError, UnsupportedError):
        engines = graph_of(problem, builder, *trial_scalars(problem)).engines()
        return [engine for engine in engines if not objection(engine, problem, builder)]
    return []


def unlisted(chain: tuple[Rewrite, ...], problem: Problem, builder: Builder) -> list[Candidate]:
    """Every precompiled engine that takes the chain's inner problem, with its default knobs."""
    engines = _allowed(innermost(chain, problem), builder)
    return [wrap(chain, CudnnEngine(EngineConfig(e.index))) for e in engines if not is_compiled(e)]


def _kernel_configurations(engine: Engine) -> range:
    values = engine.knobs.get(KnobType.KERNEL_CFG, range(0))
    return values if is_compiled(engine) and len(values) > 1 else range(0)


def has_configurations(candidate: Candidate, problem: Problem, builder: Builder) -> bool:
    chain, leaf = unwrap(candidate)
    assert isinstance(leaf, CudnnEngine)
    return bool(_kernel_configurations(leaf.engine(innermost(chain, problem), builder)))


def _filling_split(p: Problem, builder: Builder) -> int:
    """The parts into which to cut a filter gradient's sums, so that its tiles fill the GPU."""
    if p.written != "w" or p.itemsize < 4:  # compiled engines round each part to the tensors' dtype
        return 1
    _, *columns = p.shape("w")
    tiles = p.groups * ceil_div(p.k // p.groups, _TILE) * ceil_div(prod(columns), _TILE)
    return max(1, builder.hardware.processors // tiles)


def configurations(
    chain: tuple[Rewrite, ...], problem: Problem, builder: Builder
) -> list[list[Candidate]]:
    """For each compiled engine, the latest first, its kernel configurations."""
    inner, found = innermost(chain, problem), []
    for engine in reversed(_allowed(inner, builder)):
        config, allowed = EngineConfig(engine.index), engine.knobs.get(KnobType.SPLIT_K_SLC, [1])
        if (parts := min(_filling_split(inner, builder), allowed[-1])) > 1:
            config = config.with_knob(KnobType.SPLIT_K_SLC, parts)
        configs = (config.with_knob(KnobType.KERNEL_CFG, v) for v in _kernel_configurations(engine))
        found.append([wrap(chain, CudnnEngine(each)) for each in configs])
    return [each for each in found if each]


def other_splits(candidate: Candidate) -> list[Candidate]:
    """A configuration that cuts its sums into parts, with half and twice as many."""
    chain, leaf = unwrap(candidate)
    assert isinstance(leaf, CudnnEngine)
    parts = dict(leaf.config.knobs).get(KnobType.SPLIT_K_SLC)
    values = (parts // 2, 2 * parts) if parts else ()
    return [
        wrap(chain, CudnnEngine(leaf.config.with_knob(KnobType.SPLIT_K_SLC, v))) for v in values
    ]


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
