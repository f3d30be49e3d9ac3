"""cuDNN's engines, through the graph interface."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from ...dtypes import DTYPES
from ...errors import CudnnError, WrongResultError, require
from ...fusion import Accumulate, Bias, Blended, Op, Residual, Scale, Unrounded
from ...lowlevel import (
    BehaviorNote,
    ConvolutionMode,
    Engine,
    EngineConfig,
    Graph,
    HeuristicMode,
    KnobType,
    NumericalNote,
    Plan,
    TensorSpec,
    version,
)
from ...problem import ROLES, Problem, dense_strides
from ...program.steps import TRANSFORMS, Cudnn, Flaw, Program
from ...runtime import once
from .. import estimate
from ..builder import Builder, PlanKey
from ..direct import mma
from ..kind import Candidate, Solver, Trait, innermost
from ..rewrites.fold import BlockFold
from . import barred

NOT_REPEATABLE = "its sums vary from run to run, and deterministic is True"
_PLAIN_SHARE = 0.15  # of the float32 rate, for an engine without tensor cores
_TRANSFORMS = {NumericalNote.FFT, NumericalNote.WINOGRAD}


def as_cudnn_sees(problem: Problem) -> Problem:
    """cuDNN has no 1-D convolution, so that becomes a 2-D one of height 1."""
    p = problem
    if p.rank > 1:
        return p
    axes = {name: (1, *getattr(p, name)) for name in ("size", "kernel", "stride", "dilation")}
    return p.replace(padding=((0, 0), *p.padding), **axes)


def convolution_mode(problem: Problem) -> ConvolutionMode:
    return ConvolutionMode.CONVOLUTION if problem.mirrored else ConvolutionMode.CROSS_CORRELATION


def fuses(p: Problem) -> bool:
    """Whether a graph of cuDNN's may take all the blended ops.

    The check looks behind a fused activation by raising the bias, so that must be unbounded.
    """
    fusion, is_unbounded = p.fusion, p.fusion.activation.name in ("", "relu", "silu", "gelu")
    plain = not (Scale in fusion or Accumulate in fusion or p.number.double)
    return plain and Bias in fusion and is_unbounded


def graph_of(problem: Problem, builder: Builder, fused: bool = False) -> Graph:
    require(not problem.number.complex, "cuDNN has no complex numbers")
    problem = problem.core if fused else problem.bare
    if problem not in builder.graphs:
        p, added = as_cudnn_sees(problem), dict[str, Any]()
        require(all(after >= 0 for _, after in p.padding), "cuDNN takes no negative padding")
        specs = {r: TensorSpec(p.shape(r), p.dtype, p.strides(r), p.alignment) for r in ROLES}
        if fused:
            require(fuses(p), "it needs a bias, no alpha or beta, and at most relu, silu or gelu")
            shape = 1, p.shape(p.written)[1], *[1] * p.rank
            added["bias"] = TensorSpec(shape, p.bias_dtype, dense_strides(shape, p.channels_last))
            added["residual"] = specs[p.written] if Residual in p.fusion else None
            added["activation"] = p.fusion.activation.name or None
        builder.graphs[problem] = Graph(
            builder.target,
            p.pass_,
            *specs.values(),
            padding=p.padding,
            stride=p.stride,
            dilation=p.dilation,
            mode=convolution_mode(p),
            alpha=p.fusion.alpha,
            beta=p.fusion.beta,
            **added,
        )
    return builder.graphs[problem]


def _notes(engine: Engine, p: Problem, fused: bool) -> set[str]:
    notes = set(map(str, engine.numerical_notes))
    return notes | {"WINOGRAD"} if not fused and barred.is_winograd(p, engine.index) else notes


def vet(engine: Engine, p: Problem, builder: Builder, fused: bool = False) -> Flaw | None:
    """Raises UnsupportedError if the engine must not run this problem; else what is suspect."""
    notes, policy = engine.numerical_notes, builder.policy
    if TRANSFORMS & _notes(engine, p, fused):
        policy.require_transforms()
    reasons = {
        NumericalNote.DOWN_CONVERT_INPUTS: "it rounds its inputs to a narrower type",
        NumericalNote.REDUCED_PRECISION_REDUCTION: p.number.narrow and f"it sums in {p.dtype}",
        NumericalNote.TENSOR_CORE: p.number.has_tf32
        and not policy.allow_tf32
        and "it computes in TF32, and allow_tf32 is False",
        NumericalNote.NONDETERMINISTIC: policy.deterministic and NOT_REPEATABLE,
    }
    for note, reason in reasons.items():
        require(not (reason and note in notes), str(reason))
    if notes & _TRANSFORMS and not p.evenly_padded:
        raise WrongResultError("such engines are known to give wrong results with uneven padding")
    if fused:
        return barred.of_fused(p, engine.index) if policy.strict_nan else None
    return barred.suspicion(p, engine.index, version(), builder.hardware.capability)


def is_compiled(engine: Engine) -> bool:
    return BehaviorNote.RUNTIME_COMPILATION in engine.behavior_notes


class CudnnSolver(Solver):
    """What cuDNN's engines and its classic algorithms share."""

    traits = Trait.LIBRARY
    absorbed: ClassVar[tuple[type[Op], ...]] = Scale, Accumulate

    def estimate(self, p: Problem, builder: Builder) -> float:
        return estimate.as_ranked(p, builder)

    def stand_in(self, p: Problem, builder: Builder) -> Candidate | None:
        if Unrounded not in p.fusion:
            return None
        chain = () if mma.applies(p) else (BlockFold((1,) * p.rank),)
        return Candidate(chain, mma.fitted(innermost(chain, p), builder))


@dataclass(frozen=True)
class CudnnEngine(CudnnSolver):
    config: EngineConfig
    template = "engine"
    fused: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.template + str(self.config).removeprefix("engine")

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not name.startswith(cls.template):
            return None
        return cls(EngineConfig.parse("engine" + name.removeprefix(cls.template)))

    @property
    def untuned(self) -> CudnnEngine:
        return type(self)(EngineConfig(self.config.engine))

    def compiles(self, p: Problem, builder: Builder) -> bool:
        return is_compiled(self.engine(p, builder))

    def estimate(self, p: Problem, builder: Builder) -> float:
        """For long kernels, cuDNN's first choice may be an engine without tensor cores."""
        seconds, plain = estimate.as_ranked(p, builder), estimate.at_rate(p, _PLAIN_SHARE, builder)
        if plain < 2 * seconds or not (p.number.narrow or builder.policy.uses_tf32(p.dtype)):
            return seconds
        return (
            seconds
            if NumericalNote.TENSOR_CORE in self.engine(p, builder).numerical_notes
            else plain
        )

    def bound(self, p: Problem, notes: Collection[str], builder: Builder) -> float | None:
        """Some precompiled engines run some problems on a single thread."""
        return super().bound(p, notes, builder) if "COMPILED" in notes else None

    def with_knob(self, knob: KnobType, value: int) -> CudnnEngine:
        return replace(self, config=self.config.with_knob(knob, value))

    def engine(self, p: Problem, builder: Builder) -> Engine:
        return graph_of(p, builder, fused=self.fused).engine(self.config.engine)

    def plan_key(self, p: Problem, builder: Builder) -> PlanKey:
        return PlanKey(
            builder.hardware.name, version(), p.core if self.fused else p.bare, self.name
        )

    def lower(self, p: Problem, builder: Builder) -> Program:
        graph = graph_of(p, builder, self.fused)
        engine = graph.engine(self.config.engine)
        suspect, notes = vet(engine, p, builder, self.fused), sorted(_notes(engine, p, self.fused))
        if is_compiled(engine):
            plan = self._compiled(graph, self.plan_key(p, builder), builder)
            suspect = suspect or barred.of_split_sums(p, self.config)
            notes.append("COMPILED")
        else:
            plan = Plan(graph, self.config)
        bias_bytes = p.shape(p.written)[1] * DTYPES[p.bias_dtype].itemsize if self.fused else 0
        step = Cudnn(p.pass_, self.name, plan, bias_bytes, fusion=p.fusion)
        room = step.spare + bias_bytes if self.fused else plan.workspace_size
        return Program((step,), room, tuple(notes), suspect)

    def _compiled(self, graph: Graph, key: PlanKey, builder: Builder) -> Plan:
        stored = builder.plans.load(key) if builder.plans else None
        plan = None
        if text := stored or builder.compiled.get(key):
            with contextlib.suppress(CudnnError):
                plan = Plan.from_json(builder.target, text)
        if plan is None:
            with once.setting_up():
                plan, stored = Plan(graph, self.config), None
            with contextlib.suppress(CudnnError):  # not every engine can be written out
                builder.compiled[key] = plan.to_json()
        if builder.plans and not stored and key in builder.compiled:
            builder.plans.save(key, builder.compiled[key])
        return plan


@dataclass(frozen=True)
class FusedEngine(CudnnEngine):
    """The engines of a graph with an epilogue are numbered apart from those of the bare one."""

    kind = template = "fused"
    traits, absorbed, fused = Trait.LIBRARY | Trait.FUSED, (Blended,), True


def ranked_engines(
    problem: Problem, builder: Builder, fused: bool = False
) -> Iterator[CudnnEngine]:
    """Heuristic A's list, then the fallback list. Later places are fetched only if asked for."""
    graph, seen = graph_of(problem, builder, fused=fused), set()
    for mode, count in (
        (HeuristicMode.A, 1),
        (HeuristicMode.A, 8),
        (HeuristicMode.A, 1000),
        (HeuristicMode.FALLBACK, 1000),
    ):
        try:
            configs = graph.top(count, mode)
        except CudnnError:
            continue
        for config in configs:
            if config not in seen:
                seen.add(config)
                yield FusedEngine(config) if fused else CudnnEngine(config)
