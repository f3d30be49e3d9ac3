"""The back end's work on an FX graph, without Inductor's compile and with scripted verdicts."""

import contextlib

import pytest
from on_torch import DEVICE, F, torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx import Interpreter
from torch.fx.experimental.proxy_tensor import make_fx

from cudnn_select.fusion import Bias, Residual
from cudnn_select.interop.torch.budget import Budget
from cudnn_select.interop.torch.compiler import plan, rewrite, sites
from cudnn_select.interop.torch.runner import operator_of
from cudnn_select.interop.torch.task import Settings, Task
from cudnn_select.interop.torch.verdicts import Case, Verdict
from cudnn_select.tuning.search.timer import Timing

MICROSECOND = 1e-6


def always_won(task):
    return (1000, 10), (100, 10)


class Graph:
    """`times` gives their and our (device, host) microseconds for a task."""

    def __init__(self, function, inputs, times=always_won, replayed=False, **settings):
        def verdict(case, first, seconds=None):
            theirs, ours = (
                Timing(*(MICROSECOND * each for each in side)) for side in times(case.runner.task)
            )
            return Verdict(theirs, ours, "timed", "engine0")

        rewrite.operators()
        with contextlib.ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(Case, "verdict", verdict)
            patch.setattr(Case, "waits", lambda *_: False)
            stack.enter_context(V.set_fake_mode(mode := FakeTensorMode()))
            with mode:
                fakes = list(map(mode.from_tensor, inputs))
                self.module = make_fx(function, select_decomp_table())(*fakes)
            graph = self.module.graph
            found = sites.sites_of(graph, False, Settings(**settings))
            self.decisions = plan.Planner(replayed, Budget(None)).plan(graph, found, True, {})
            if taken := [each for each in self.decisions if each.taken]:
                rewrite.rewrite(graph, self.decisions, None)
        self.tasks = [each.task for each in taken]

    def __call__(self, *inputs):
        return _WithPytorchsOperators(self.module).run(*inputs)


class _WithPytorchsOperators(Interpreter):
    def call_function(self, target, args, kwargs):
        if target is not torch.ops.cudnn_select.site.default:
            return super().call_function(target, args, kwargs)
        (x, w, *more), task = args[0], Task.parse(args[1])
        fusion, activation = task.fusion, task.fusion.activation
        bias = more[0] if Bias in fusion else None
        y = fusion.alpha * operator_of("forward", task.spec, x, w, bias, None)()
        y = y + more[-1] if Residual in fusion else y
        if activation.name == "leaky_relu":
            return F.leaky_relu(y, activation.slope)
        return getattr(F, activation.name)(y) if activation.name else y


def tensors(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes]
