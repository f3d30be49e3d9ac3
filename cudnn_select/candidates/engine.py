"""cuDNN's engines, through the graph interface."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import CudnnError
from ..lowlevel import (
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
from ..problem import ROLES, Pass, Problem
from ..runtime import once
from .barred import is_barred
from .base import Builder, Launch, Run, require, trial_scalars
from .bias import with_bias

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


def graph_of(problem: Problem, builder: Builder, alpha: float, beta: float) -> Graph:
    if (problem, alpha, beta) not in builder.graphs:
        p = as_cudnn_sees(problem)
        require(all(after >= 0 for _, after in p.padding), "cuDNN takes no negative padding")
        x, w, y = (TensorSpec(p.shape(r), p.dtype, p.strides(r), p.alignment) for r in ROLES)
        builder.graphs[problem, alpha, beta] = Graph(
            *(builder.target, p.pass_, x, w, y),
            padding=p.padding,
            stride=p.stride,
            dilation=p.dilation,
            mode=convolution_mode(p),
            alpha=alpha,
            beta=beta,
        )
    return builder.graphs[problem, alpha, beta]


def objection(engine: Engine, problem: Problem, builder: Builder) -> str | None:
    """Why the engine must not run this problem, if it must not."""
    notes, policy = engine.numerical_notes, builder.policy
    if is_barred(problem, engine.index, version(), builder.hardware.capability):
        return "this engine is known to give wrong results"
    if notes & _TRANSFORMS and not problem.evenly_padded:
        return "such engines are known to give wrong results with uneven padding"
    if NumericalNote.DOWN_CONVERT_INPUTS in notes:
        return "it rounds its inputs to a narrower type"
    if NumericalNote.REDUCED_PRECISION_REDUCTION in notes and problem.itemsize < 4:
        return f"it sums in {problem.dtype}"
    if NumericalNote.TENSOR_CORE in notes and problem.dtype == "float32" and not policy.allow_tf32:
        return "it computes in TF32, and allow_tf32 is False"
    if NumericalNote.NONDETERMINISTIC in notes and policy.deterministic:
        return "its sums vary from run to run, and deterministic is True"
    if notes & _TRANSFORMS and policy.strict_nan:
        return "it spreads Inf and NaN, and strict_nan is True"
    return None


def is_compiled(engine: Engine) -> bool:
    return BehaviorNote.RUNTIME_COMPILATION in engine.behavior_notes


def _runner(plan: Plan, pass_: Pass) -> Run:
    launch = plan.launch
    if pass_ == "forward":
        return lambda c, x, w, y, _, workspace: launch(c.handle_pointer, (x, w, y, workspace))
    if pass_ == "backward_data":
        return lambda c, y, w, x, _, workspace: launch(c.handle_pointer, (x, w, y, workspace))
    return lambda c, x, y, w, _, workspace: launch(c.handle_pointer, (x, w, y, workspace))


@dataclass(frozen=True)
class CudnnEngine:
    config: EngineConfig

    @property
    def name(self) -> str:
        return str(self.config)

    def engine(self, problem: Problem, builder: Builder) -> Engine:
        return graph_of(problem, builder, *trial_scalars(problem)).engine(self.config.engine)

    def plan_key(self, problem: Problem, builder: Builder, alpha: float, beta: float) -> str:
        bare = problem.replace(bias=False)
        return repr((builder.hardware.name, version(), bare, self.name, alpha, beta))

    def prepare(self, problem: Problem, builder: Builder, alpha: float, beta: float) -> Launch:
        graph = graph_of(problem, builder, alpha, beta)
        engine = graph.engine(self.config.engine)
        reason = objection(engine, problem, builder)
        require(not reason, reason or "")
        if is_compiled(engine):
            plan = self._compiled(graph, problem, builder, alpha, beta)
        else:
            plan = Plan(graph, self.config)
        notes = sorted(map(str, engine.numerical_notes)) + ["COMPILED"] * is_compiled(engine)
        launch = Launch(_runner(plan, problem.pass_), plan.workspace_size, tuple(notes))
        return with_bias(launch, problem, alpha)

    def _compiled(
        self, graph: Graph, problem: Problem, builder: Builder, alpha: float, beta: float
    ) -> Plan:
        # A rewrite passes an unused scalar as an int, and its plans are on disk under that key.
        file = self.plan_key(problem, builder, alpha, beta)
        key = self.plan_key(problem, builder, float(alpha), float(beta))
        stored = builder.plans.load(file) if builder.plans else None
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
            builder.plans.save(file, builder.compiled[key])
        return plan


def ranked_engines(problem: Problem, builder: Builder) -> Iterator[CudnnEngine]:
    """Heuristic A's list, then the fallback list. Later places are fetched only if asked for."""
    graph, seen = graph_of(problem, builder, *trial_scalars(problem)), set()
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
