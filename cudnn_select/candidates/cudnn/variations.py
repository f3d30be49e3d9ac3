"""Candidates that cuDNN's heuristic does not list: other knob values and engines."""

from __future__ import annotations

import contextlib
from math import prod

from ...errors import CudnnError, UnsupportedError
from ...fusion import Unrounded
from ...lowlevel import Engine, EngineConfig, KnobType
from ...problem import Problem, ceil_div
from ..builder import Builder, PlanKey
from ..kind import Candidate, Chain, innermost
from .engine import CudnnEngine, FusedEngine, fuses, graph_of, is_compiled, vet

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
    chain, leaf = candidate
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
    chain, leaf = candidate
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
    return [Candidate(chain, leaf.with_knob(knob, value)) for value in wanted]


def _allowed(problem: Problem, builder: Builder, fused: bool = False) -> list[Engine]:
    def passes(engine: Engine) -> bool:
        with contextlib.suppress(UnsupportedError):
            return not vet(engine, problem, builder, fused)
        return False

    with contextlib.suppress(CudnnError, UnsupportedError):
        engines = (
            [] if Unrounded in problem.fusion else graph_of(problem, builder, fused=fused).engines()
        )
        return list(filter(passes, engines))
    return []


def unlisted(chain: Chain, problem: Problem, builder: Builder) -> list[Candidate]:
    """Every precompiled engine that takes the chain's inner problem, with its default knobs."""
    engines = _allowed(innermost(chain, problem), builder)
    return [
        Candidate(chain, CudnnEngine(EngineConfig(e.index))) for e in engines if not is_compiled(e)
    ]


def _kernel_configurations(engine: Engine) -> range:
    values = engine.knobs.get(KnobType.KERNEL_CFG, range(0))
    return values if is_compiled(engine) and len(values) > 1 else range(0)


def has_configurations(candidate: Candidate, problem: Problem, builder: Builder) -> bool:
    chain, leaf = candidate
    assert isinstance(leaf, CudnnEngine)
    return bool(_kernel_configurations(leaf.engine(innermost(chain, problem), builder)))


def _filling_split(p: Problem, builder: Builder) -> int:
    """The parts into which to cut a filter gradient's sums, so that its tiles fill the GPU."""
    if (
        p.written != "w" or p.number.narrow
    ):  # compiled engines round each part to the tensors' dtype
        return 1
    _, *columns = p.shape("w")
    tiles = p.groups * ceil_div(p.k // p.groups, _TILE) * ceil_div(prod(columns), _TILE)
    return max(1, builder.hardware.processors // tiles)


def configurations(chain: Chain, problem: Problem, builder: Builder) -> list[list[Candidate]]:
    """For each compiled engine, the latest first, its configurations; fused if they can be."""
    inner, found = innermost(chain, problem), []
    fused = fuses(inner) and any(map(_kernel_configurations, _allowed(inner, builder, True)))
    for engine in reversed(_allowed(inner, builder, fused)):
        config, allowed = EngineConfig(engine.index), engine.knobs.get(KnobType.SPLIT_K_SLC, [1])
        if (parts := min(_filling_split(inner, builder), allowed[-1])) > 1:
            config = config.with_knob(KnobType.SPLIT_K_SLC, parts)
        configs = (config.with_knob(KnobType.KERNEL_CFG, v) for v in _kernel_configurations(engine))
        found.append(
            [Candidate(chain, (FusedEngine if fused else CudnnEngine)(each)) for each in configs]
        )
    return [each for each in found if each]


def other_splits(candidate: Candidate) -> list[Candidate]:
    """A configuration that cuts its sums into parts, with half and twice as many."""
    chain, leaf = candidate
    assert isinstance(leaf, CudnnEngine)
    parts = dict(leaf.config.knobs).get(KnobType.SPLIT_K_SLC)
    values = (parts // 2, 2 * parts) if parts else ()
    return [Candidate(chain, leaf.with_knob(KnobType.SPLIT_K_SLC, v)) for v in values]


def plan_key(candidate: Candidate, problem: Problem, builder: Builder) -> PlanKey:
    chain, leaf = candidate
    assert isinstance(leaf, CudnnEngine)
    return leaf.plan_key(innermost(chain, problem), builder)
