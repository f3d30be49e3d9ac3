"""What torch.compile calls."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ....candidates import registry
from ....errors import UnsupportedError, warn_once
from ....fusion import (
    Activation,
    Bias,
    Gate,
    History,
    PixelScale,
    PlaneScale,
    Residual,
    Scale,
    Shortcut,
    Statistics,
)
from ....lowlevel import version
from ....problem import crossed
from ....tuning import algo as algos
from ....tuning.algo import AlgoArgument
from ....tuning.cache import Cache, labelled
from ....tuning.store.log import digest
from .. import private
from ..budget import Budget
from ..task import Settings
from . import batches, inductor, operator, rules
from .lowerings import operators
from .nodes import has_fixed_strides, layer_of, sizes, value
from .plan import Decision, Planner
from .records import Decisions, Row, row_of_rule
from .rewrite import rewrite
from .sites import SWITCHED_OFF, Site, sites_of

logger = logging.getLogger("cudnn_select")


@functools.cache
def _release() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest(
        [path.read_bytes() for path in sources], sorted(registry.kinds()), torch.__version__
    )


def _circumstances(module: GraphModule, inputs: Sequence[Any]) -> Iterator[object]:
    """All that sways a graph's decisions, but for the verdicts themselves."""
    yield _release(), private.flags(), torch.backends.cudnn.benchmark, torch.backends.cudnn.enabled
    yield module.code, torch.is_grad_enabled(), torch.is_autocast_enabled(private.DEVICE)
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    yield [(each.shape, each.dtype, each.requires_grad) for each in tensors]
    for device in sorted({each.device.index for each in tensors if each.is_cuda}):
        gpu = torch.cuda.get_device_properties(device)
        yield device, gpu.name, gpu.multi_processor_count, version()


def _row(site: Site, decision: Decision | None) -> Row:
    shape = crossed(sizes(value(site.x))) if value(site.x) is not None else "-"
    if decision is None:
        return Row(layer_of(site.node), shape, "Inductor", 0, 0, f"{site.pass_}: {site.reason}")
    task, verdict, why = decision.task, decision.verdict, decision.reason
    if decision.taken:
        scales = decision.fused and site.tail and site.tail.scales
        fusion = task.fusion
        parts = {"the norm before it": bool(fusion.only(PixelScale, PlaneScale).load)}
        parts |= {"history": History in fusion, "scale": bool(scales) or Scale in fusion}
        parts["bias"] = Bias in fusion
        parts |= {"residual": Residual in fusion, fusion.activation.name: Activation in fusion}
        parts["shortcut"] = Shortcut in fusion
        parts |= {"the activation's gradient": Gate in fusion, "statistics": Statistics in fusion}
        said = ", ".join(name for name, present in parts.items() if present)
        name = "our estimate's pick" if verdict.is_untried else verdict.remark
        why = f"{name} with {said}" if said else name
        if task.spec.channels_last != site.channels_last:
            why += ", channels last" if task.spec.channels_last else ", channels first"
    if verdict.origin in ("borrowed", "estimated", "disturbed"):
        why += f" ({verdict.origin})"
    theirs, ours = (0 if verdict.origin == "estimated" else each.device for each in verdict[:2])
    runs = "ours" if decision.taken else "Inductor"
    return Row(layer_of(site.node), shape, runs, theirs, ours, f"{site.pass_}: {why}")


class Backend:
    __name__ = "cudnn_select"

    def __init__(self, settings: Settings, cache: Cache | None, model_budget: float | None) -> None:
        self._budget = Budget(model_budget, settings.algo)
        self._stated = settings, model_budget
        self._settings, self._cache = settings, cache  # its label does not keep it alive
        self._inductors: list[Any] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and self._stated == other._stated

    def __hash__(self) -> int:
        return hash(self._stated)

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        if inductor.is_ahead_of_time():
            raise UnsupportedError(
                "aot_compile cannot hold the back end's kernels; ship `cudnn-select cache export` "
                "with torch.compiler.save_cache_artifacts() instead, or use Inductor for it"
            )
        if (theirs := inductor.own_backend(mode, options)) not in self._inductors:
            self._inductors.append(theirs)
        patches = theirs.config
        if any(inductor.setting(each, patches) for each in ("cpp_wrapper", "fx_wrapper")):
            return theirs(module, inputs)  # such code cannot call ours
        operators()
        operator.expose(module)
        batches.leave_to_fixed_graphs(module, (self._settings, torch.is_grad_enabled()))
        restated = list(rules.apply(module, self._settings))
        replayed = bool(inductor.setting("triton.cudagraphs", patches))
        subject = digest(*_circumstances(module, inputs), self._settings, replayed, sorted(patches))
        record = Decisions(labelled(self._settings.cache).log, subject, inputs)
        record.rows["rules"] = restated
        patches = rules.settings_for(restated) | patches
        change = functools.partial(self._change, record, replayed, bool(restated))
        return record.noting_calls(
            inductor.compile_with(module, inputs, patches, change, record.token, rules.FUNCTIONS)
        )

    def _change(
        self,
        record: Decisions,
        replayed: bool,
        restated: bool,
        graph: Graph,
        kind: str,
        layout_opt: bool,
        first_saved: int | None,
    ) -> bool:
        planner = Planner(replayed, self._budget, first_saved)
        sites = sites_of(graph, layout_opt, self._settings)
        for reason in SWITCHED_OFF & {site.reason for site in sites}:
            warn_once(reason, f"Inductor runs all of this model, since {reason}")
        # A backward graph takes saved tensors in another order only if their strides are fixed.
        may_reorder = kind == "inference" or all(
            has_fixed_strides(value(site.x)) for site in sites if site.task
        )
        given = record.orders if kind == "backward" else {}
        with inductor.on_real_tensors(), self._budget.only(1 / 3 if kind == "forward" else 1):
            decisions = {each.site: each for each in planner.plan(graph, sites, may_reorder, given)}
        rows = [_row(site, decisions.get(site)) for site in sites]
        taken = [each for each in decisions.values() if each.taken]
        # Inductor itself would give up channels last for a dynamic batch.
        keeps_order = layout_opt and any(site.is_symbolic for site in decisions)
        if changes := bool(decisions and (taken or restated or keeps_order)):
            for site, name in rewrite(graph, list(decisions.values()), first_saved):
                rows.append(row_of_rule(site.node, sizes(value(site.x)), name))
        lasting = self._settings.algo in ("instant", "adaptive") or all(
            site.is_symbolic for site in decisions
        )
        passing = {"failed", "disturbed"} | (
            set() if self._settings.algo == "instant" else {"left"}
        )
        lasting &= passing.isdisjoint(each.verdict.origin for each in decisions.values())
        record.orders = planner.orders if kind == "forward" else record.orders
        record.add(kind, rows, (case.subject for case in planner.provisional), lasting)
        logger.info("%d of the %d passes of a %s graph are ours", len(taken), len(sites), kind)
        return changes

    def reset(self) -> None:
        for each in self._inductors:
            each.reset()


def backend(
    *,
    algo: AlgoArgument = algos.DEFAULT,
    time_budget: float = 1.0,
    cache: Cache | None = None,
    strict_nan: bool = True,
    allow_transforms: bool | None = None,
    model_budget: float | None = None,
) -> Backend:
    """A back end for torch.compile, with the policy arguments of `accelerate`.

    ``backend="cudnn_select"`` is this with its defaults. `mode` and `options` reach Inductor.
    """
    settings = Settings.of(algo, time_budget, cache, strict_nan, False, allow_transforms)
    return Backend(settings, cache, model_budget)


DEFAULT = backend()
