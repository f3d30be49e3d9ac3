"""cuDNN's engines, through the graph interface."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import CudnnError, UnsupportedError, WrongResultError, require
from ...lowlevel import (
    BehaviorNote,
    ConvolutionMode,
    Engine,
    EngineConfig,
    Graph,
    HeuristicMode,
    NumericalNote,
    Plan,
    TensorSpec,
    version,
)
from ...problem import ROLES, Problem
from ...program.epilogue import Epilogue
from ...program.steps import Cudnn, Flaw, Program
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


def graph_of(problem: Problem, builder: Builder, epilogue: Epilogue | None = None) -> Graph:
    alpha, beta, _ = epilogue or Epilogue.trial(problem)
    if (problem, alpha, beta) not in builder.graphs:
        p = as_cudnn_sees(problem)
        require(all(after >= 0 for _, after in p.padding), "cuDNN takes no negative padding")
        x, w, y = (TensorSpec(p.shape(r), p.dtype, p.strides(r), p.alignment) for r in ROLES)
        builder.graphs[problem, alpha, beta] = Graph(
            builder.target,
            p.pass_,
            x,
            w,
            y,
            padding=p.padding,
            stride=p.stride,
            dilation=p.dilation,
            mode=convolution_mode(p),
            alpha=alpha,
            beta=beta,
        )
    return builder.graphs[problem, alpha, beta]


def vet(engine: Engine, p: Problem, builder: Builder) -> Flaw | None:
    """Raises UnsupportedError if the engine must not run this problem; else what is suspect."""
    notes, policy = engine.numerical_notes, builder.policy
    if notes & _TRANSFORMS or barred.spreads_nan(p, engine.index):
        policy.require_lax_nan()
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
    return barred.suspicion(p, engine.index, version(), builder.hardware.capability)


def is_compiled(engine: Engine) -> bool:
    return BehaviorNote.RUNTIME_COMPILATION in engine.behavior_notes


@dataclass(frozen=True)
class CudnnEngine:
    config: EngineConfig

    @property
    def name(self) -> str:
        return str(self.config)

    def engine(self, p: Problem, builder: Builder) -> Engine:
        return graph_of(p, builder).engine(self.config.engine)

    def plan_key(self, p: Problem, epilogue: Epilogue, builder: Builder) -> PlanKey:
        bare = p.replace(bias=False)
        return PlanKey(builder.hardware.name, version(), bare, self.name, *epilogue[:2])

    def lower(self, p: Problem, epilogue: Epilogue, builder: Builder) -> Program:
        graph = graph_of(p, builder, epilogue)
        engine = graph.engine(self.config.engine)
        suspect, notes = vet(engine, p, builder), sorted(map(str, engine.numerical_notes))
        if is_compiled(engine):
            plan = self._compiled(graph, self.plan_key(p, epilogue, builder), builder)
            suspect = suspect or barred.of_split_sums(p, self.config)
            notes.append("COMPILED")
        else:
            plan = Plan(graph, self.config)
        step = Cudnn(p.pass_, plan, epilogue=epilogue._replace(bias=None))
        return Program((step,), plan.workspace_size, tuple(notes), suspect)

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


def ranked_engines(problem: Problem, builder: Builder) -> Iterator[CudnnEngine]:
    """Heuristic A's list, then the fallback list. Later places are fetched only if asked for."""
    graph, seen = graph_of(problem, builder), set()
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
                yield CudnnEngine(config)


def parse(name: str) -> CudnnEngine | None:
    return CudnnEngine(EngineConfig.parse(name)) if name.startswith("engine") else None
