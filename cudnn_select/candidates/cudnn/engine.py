"""cuDNN's engines, through the graph interface."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...dtypes import DTYPES
from ...errors import CudnnError, UnsupportedError, WrongResultError, require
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
from ...program.epilogue import Epilogue
from ...program.steps import TRANSFORMS, Cudnn, Flaw, Program
from ...runtime import once
from ..candidate import Builder, Candidate, PlanKey, innermost
from . import barred

NOT_REPEATABLE = "its sums vary from run to run, and deterministic is True"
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
    """Whether a graph of cuDNN's may take the whole epilogue.

    The check looks behind a fused activation by raising the bias, so that must be unbounded.
    """
    plain = not (p.scaled or p.accumulates or p.number.double)
    return plain and p.bias and p.activation in ("", "relu", "silu", "gelu")


def graph_of(
    problem: Problem, builder: Builder, epilogue: Epilogue | None = None, fused: bool = False
) -> Graph:
    require(not problem.number.complex, "cuDNN has no complex numbers")
    problem = problem if fused else problem.bare
    alpha, beta = (epilogue or Epilogue.trial(problem))[:2]
    if (problem, alpha, beta) not in builder.graphs:
        p, added = as_cudnn_sees(problem), dict[str, Any]()
        require(all(after >= 0 for _, after in p.padding), "cuDNN takes no negative padding")
        specs = {r: TensorSpec(p.shape(r), p.dtype, p.strides(r), p.alignment) for r in ROLES}
        if fused:
            require(fuses(p), "it needs a bias, no alpha or beta, and at most relu, silu or gelu")
            shape = 1, p.shape(p.written)[1], *[1] * p.rank
            added["bias"] = TensorSpec(shape, p.bias_dtype, dense_strides(shape, p.channels_last))
            added["residual"] = specs[p.written] if p.residual else None
            added["activation"] = p.activation or None
        builder.graphs[problem, alpha, beta] = Graph(
            builder.target,
            p.pass_,
            *specs.values(),
            padding=p.padding,
            stride=p.stride,
            dilation=p.dilation,
            mode=convolution_mode(p),
            alpha=alpha,
            beta=beta,
            **added,
        )
    return builder.graphs[problem, alpha, beta]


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


@dataclass(frozen=True)
class CudnnEngine:
    """The engines of a `fused` graph are numbered apart from those of the bare convolution."""

    config: EngineConfig
    fused: bool = False

    @property
    def name(self) -> str:
        return str(self.config).replace("engine", "fused", self.fused)

    @property
    def takes_epilogue(self) -> bool:
        return self.fused

    def with_knob(self, knob: KnobType, value: int) -> CudnnEngine:
        return replace(self, config=self.config.with_knob(knob, value))

    def engine(self, p: Problem, builder: Builder) -> Engine:
        return graph_of(p, builder, fused=self.fused).engine(self.config.engine)

    def plan_key(self, p: Problem, epilogue: Epilogue, builder: Builder) -> PlanKey:
        p = p if self.fused else p.bare
        return PlanKey(builder.hardware.name, version(), p, self.name, *epilogue[:2])

    def lower(self, p: Problem, epilogue: Epilogue, builder: Builder) -> Program:
        graph = graph_of(p, builder, epilogue, self.fused)
        engine = graph.engine(self.config.engine)
        suspect, notes = vet(engine, p, builder, self.fused), sorted(_notes(engine, p, self.fused))
        if is_compiled(engine):
            plan = self._compiled(graph, self.plan_key(p, epilogue, builder), builder)
            suspect = suspect or barred.of_split_sums(p, self.config)
            notes.append("COMPILED")
        else:
            plan = Plan(graph, self.config)
        bias_bytes = self.fused * p.shape(p.written)[1] * DTYPES[p.bias_dtype].itemsize
        step = Cudnn(p.pass_, self.name, plan, bias_bytes, epilogue=epilogue)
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


def compiles(candidate: Candidate, p: Problem, builder: Builder) -> bool:
    """Whether cuDNN must compile a kernel for it, which takes about a second."""
    if isinstance(solver := candidate.solver, CudnnEngine):
        with contextlib.suppress(CudnnError, UnsupportedError):
            return is_compiled(solver.engine(innermost(candidate.rewrites, p), builder))
    return False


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
                yield CudnnEngine(config, fused)


def parse(name: str) -> CudnnEngine | None:
    if not name.startswith(("engine", "fused")):
        return None
    fused = name.startswith("fused")
    return CudnnEngine(EngineConfig.parse(name.replace("fused", "engine", fused)), fused)
