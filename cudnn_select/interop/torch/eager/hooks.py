"""How an accelerated module's convolutions get to us, with its class left as it is.

PyTorch's ordinary layers pass theirs through `_conv_forward`, which we set on the instance. Any
other module may call the functions itself, so hooks put a function mode around its forward. They
are taken off again if its first call makes no such call, and has no norm or padding that we run.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ....errors import warn_once
from ....problem import Shape
from ....table import Table
from ....tuning.plan import Countdown
from .. import private
from ..budget import Budget
from ..calls import PYTORCHS, Arguments, Convolver, kind_of, refusal
from ..task import Settings, Tensor
from . import norms, patches
from .functional import NO_KIND, hashable
from .mode import SHY, convolve, names_a_convolution, per_thread, wants_the_mode
from .routes import Route, Terms, is_first, measure, route_for
from .subclasses import is_subclass, through_subclasses

ATTRIBUTE = "_cudnn_select"
MODEL_BUDGET = 10.0  # seconds

_ORDINARY = nn.Conv1d, nn.Conv2d, nn.Conv3d
_MOST_SHARED, _MOST_OWN = 1024, 64  # routes
_TAKEN_ON_TRUST = 256  # calls


class Accelerator:
    """What the modules of one model share. A copy has only the arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.settings = settings = Settings.of(*arguments[:6])
        (seconds,) = arguments[6:] or (MODEL_BUDGET,)
        self.budget = Budget(seconds, settings.algo)
        if settings.every_size:
            self.budget = Budget(None)
        #: Whether any call has been ours to judge.
        self.has_met_a_call = False
        #: What a saved model has in its place, once for all its modules.
        self.saved = {"arguments": arguments}
        self.routes: Table[object, Route] = Table(_MOST_SHARED)
        #: Whether steps are left to PyTorch, by whether gradients are on, as `trial` has found.
        self.rests: dict[bool, bool] = {}
        #: During a trial: the side that is being timed, and the kinds of step that have run.
        self.forced: bool | None = None
        self.tried: set[bool] = set()

    def is_resting(self) -> bool:
        if self.forced is not None:
            self.tried.add(torch.is_grad_enabled())
            return self.forced
        # A graph's replay costs the host nothing.
        return self.rests.get(torch.is_grad_enabled(), False) and not private.is_capturing()

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerator, self.saved["arguments"]


_hooking = threading.Lock()


class Hook(patches.Watcher):
    """Our hold on one module. That owns it, so a model is freed as soon as it is dropped."""

    def __init__(self, module: nn.Module, accelerator: Accelerator) -> None:
        self.accelerator, self.calls_directly = accelerator, False
        self.rank = next((i for i, each in enumerate(_ORDINARY, 1) if isinstance(module, each)), 0)
        self._geometry = patches.geometry_of(module) if self.rank else None
        self._start(module)

    def _start(self, module: nn.Module) -> None:
        self._module: Callable[[], Any] = weakref.ref(module)
        self.routes: Table[object, Route] = Table(_MOST_OWN)
        #: Why its latest call was not ours to judge.
        self.refusal = ""
        #: Each norm and padding that we have run for it: the result's shape, and the rule's name.
        self.rules: Table[object, tuple[Shape, str]] = Table(_MOST_OWN)
        self._seen: Table[object, bool] = Table(1024)
        self._left: Table[object, Countdown] = Table(_MOST_OWN)
        #: By kind, the elements of the latest new size, and the calls that it must wait.
        self._waits: dict[object, tuple[int, int]] = {}
        self._inside: set[int] | None = set()  # threads; None once the hooks are off

    @property
    def module(self) -> Any:
        return self._module()

    def __getstate__(self) -> dict[str, Any]:
        names = "module", "accelerator", "calls_directly", "rank", "_geometry"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state.pop("module"))
        if state.pop("parked", False):  # release 0.2 saved it at rest, without its hooks
            patches.once_loaded(self.module, self._hook)
        vars(self).update({"_geometry": None} | state)

    def attach(self, root: bool = False) -> None:
        module, own, kind = self.module, vars(self.module), type(self.module)
        own[ATTRIBUTE] = self
        own.setdefault("__prepare_scriptable__", self.unaccelerated)
        own.setdefault("__getstate__", self.state)
        watches = (root and bool(patches.children(module))) or "forward" in own
        watches |= not (kind.forward.__module__ or "").startswith("torch.nn.")
        if self.rank and kind._conv_forward is _ORDINARY[self.rank - 1]._conv_forward:
            watches |= own.setdefault("_conv_forward", self.conv_forward) != self.conv_forward
        else:
            watches |= isinstance(module, (patches.CONV_LAYER, *SHY, *norms.LAYERS))
        if watches and private.uncompiled(module) is module:
            self._hook()

    def _hook(self) -> None:
        patches.drop_hooks(self.module)
        patches.add_hooks(self.module, self.before, self.after)

    def state(self) -> Any:
        kind: Any = type(self.module)
        state = kind.__getstate__(self.module)
        return _State(state, self) if type(state) is dict else state

    def unaccelerated(self) -> Any:
        """What torch.jit.script compiles: a plain model with the same tensors."""
        copies: dict[int, Any] = {}

        def plain(module: Any) -> Any:
            if module is None or isinstance(module, patches.SCRIPTED):
                return module
            if id(module) not in copies:
                detach(copy := copies.setdefault(id(module), patches.shallow_copy(module)))
                children = patches.children(copy)
                children.update({name: plain(child) for name, child in children.items()})
            return copies[id(module)]

        model = plain(self.module)
        return getattr(model, "__prepare_scriptable__", lambda: model)()

    def conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (layer := self._module()) is None:  # a clone of its __dict__ has outlived it
            layer = self._geometry
        if is_dynamo_compiling() or private.dynamo_is_watching():
            plain: Callable[..., Tensor] = _ORDINARY[self.rank - 1]._conv_forward
            return plain(layer, input, weight, bias)
        if (mode := per_thread.mode).entered and mode.watched[-1:] != [None]:
            mode.watched.append(None)
            mode.follow()
            try:
                return self.conv_forward(input, weight, bias)
            finally:
                mode.watched.pop()
                mode.follow()
        padding = layer.padding
        if layer.padding_mode != "zeros":
            input, padding = F.pad(input, patches.side_padding(layer), layer.padding_mode), 0
        stride, dilation, groups = layer.stride, layer.dilation, layer.groups
        function = PYTORCHS[0][self.rank - 1]
        # A layer that is left to PyTorch gains nothing to pay with, so it asks the least.
        if not (self._leaves(input) or is_compiling() or self.accelerator.is_resting()):
            if type(input) is not Tensor and is_subclass(input):
                call = functools.partial(
                    function, input, weight, bias, stride, padding, dilation, groups
                )
                return through_subclasses(
                    function, functools.partial(convolve, self, function), call
                )
            given = self.rank, False, stride, padding, dilation, groups, 0
            if run := self.find(input, weight, bias, given):
                return run(input, weight, bias)
        return function(input, weight, bias, stride, padding, dilation, groups)

    def _leaves(self, x: Any) -> bool:
        """Whether such a call was PyTorch's lately. That is always right, so a rough key does."""
        if not self._left or type(x) is not Tensor or x.is_nested:
            return False
        trust = self._left.get(_rough(x))
        if trust is None or not trust.uses_left:
            return False
        trust.uses_left -= 1
        return True

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if private.is_being_compiled() or private.is_tracing():
            return
        mode = per_thread.mode
        # An interrupt skips the other hook, which leaves us on the list.
        if hook_of(module) is not self or self in mode.watched or self.accelerator.is_resting():
            return
        with _hooking:
            if self._inside is None:  # another thread has just unhooked it
                return
            self._inside.add(threading.get_ident())
        mode.watched.append(self)
        mode.follow()

    def after(self, module: Any, args: object, result: object) -> None:
        if is_compiling() or self not in (mode := per_thread.mode).watched:
            return
        del mode.watched[mode.watched.index(self) :]
        mode.follow()
        if isinstance(module, SHY):
            is_idle = not any(wants_the_mode(each) for each in mode.watched)
        else:
            is_busy = self.calls_directly or bool(self.rules)
            is_idle = not (is_busy or names_a_convolution(module.__class__))
        is_idle &= result is not None
        with _hooking:
            assert self._inside is not None
            self._inside.discard(threading.get_ident())
            if is_idle and not self._inside:
                self._inside = None
                patches.drop_hooks(module)
        if not mode.watched and (mode.postponed or mode.refused):
            postponed, refused, mode.postponed, mode.refused = (
                mode.postponed,
                mode.refused,
                [],
                None,
            )
            measure(postponed, completed=result is not None or sys.exception() is None)
            if refused:
                refused._warn()

    def _warn(self) -> None:
        if not self.accelerator.has_met_a_call:
            warn_once(self.refusal, f"PyTorch runs all of this model, since {self.refusal}")

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        if reason and per_thread.mode.watched:
            per_thread.mode.refused = self
        elif reason:
            self._warn()

    def find(self, x: Any, w: Any, bias: Any, given: tuple[Any, ...]) -> Convolver | None:
        """What runs this call, if it is ours. `given` holds the `Arguments`."""
        try:
            route = self.routes.get(key := kind_of(x, w, bias, given))
        except NO_KIND:
            try:
                route = self.routes.get(key := kind_of(x, w, bias, given := hashable(given)))
            except NO_KIND:
                return None
        if route and route.waits_to_repay and private.is_capturing():  # a graph is run often
            route.uses_left = 0
        if route is None or not route.uses_left:
            route = self._route(key, x, w, bias, given)
            if route is None:
                return None
        route.uses_left -= 1
        if route.run is None and route.uses_left < 0 and not (route.reason or route.postponed):
            self._left.put(_rough(x), Countdown().lasting(_TAKEN_ON_TRUST))
        return route.run

    def _likely_wait(self, x: Any, w: Any) -> int:
        """That of a similar size. Working it out costs a tenth of PyTorch's own set-up."""
        if not self._waits or type(x) is not Tensor or private.is_capturing():
            return 0
        elements, calls = self._waits.get((w.shape, *_rough(x)[1:]), (0, 0))
        return calls if elements / 2 < x.numel() < 2 * elements else 0

    def _route(
        self, key: object, x: Any, w: Any, bias: Any, given: tuple[Any, ...]
    ) -> Route | None:
        accelerator = self.accelerator
        route = accelerator.routes.get(key)
        if route is None and (calls := self._likely_wait(x, w)):
            route = accelerator.routes.put(key, Route(tuple(x.shape)).waiting(calls))
        elif route is None or (not route.uses_left and route.review()):
            arguments, settings = Arguments(*given), accelerator.settings
            later = per_thread.mode.postponed if per_thread.mode.watched else None
            terms = Terms(accelerator.budget, later, is_new=route is None)
            route = route_for((x, w, bias), arguments, settings, self._seen, terms)
            if route is None:
                self._refuse(refusal(x, w, bias))
                return None
            if private.DETERMINISM in route.reason:
                self._refuse(private.DETERMINISM)
            if route.waits_to_repay:
                self._waits[w.shape, *_rough(x)[1:]] = x.numel(), route.uses
            accelerator.routes.put(key, route)
        accelerator.has_met_a_call |= bool(route.tasks)
        for task in () if route.postponed else route.tasks:  # an equal layer may have made it
            is_first(task, self._seen)
        return self.routes.put(key, route)


patches.never_compile_alone(Hook.before)
patches.never_compile_alone(Hook.after)


def _rough(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.dtype, torch.is_grad_enabled(), torch.is_autocast_enabled()


def hook_of(module: nn.Module) -> Hook | None:
    return vars(module).get(ATTRIBUTE)


class _State(dict[str, Any]):
    """A module's state, less what is bound to that module, since `copy.copy` takes it as it is.

    A deep copy or a pickle of it has a call of `load` instead.
    """

    def __init__(self, whole: dict[str, Any], hook: Hook) -> None:
        super().__init__(whole)
        self._saved = _Saved((hook.module, hook.accelerator.saved, patches.is_watched(hook.module)))
        _drop_ours(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (patches.without_hooks(self) | {ATTRIBUTE: self._saved},)


class _Saved(tuple[Any, ...]):
    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return load, tuple(self)


def load(module: nn.Module, shared: dict[str, Any], watched: bool) -> None:
    """Saved models name this, and nothing else of ours but a `Cache`."""
    if "accelerator" not in shared:
        shared["accelerator"] = Accelerator(*shared["arguments"])

    def accelerate() -> None:
        detach(module)
        Hook(module, shared["accelerator"]).attach(root=watched)

    patches.once_loaded(module, accelerate)


def _drop_ours(attributes: dict[str, Any]) -> None:
    attributes.pop(ATTRIBUTE, None)
    for name in ("_conv_forward", "__prepare_scriptable__", "__getstate__"):
        if isinstance(getattr(attributes.get(name), "__self__", None), Hook):
            del attributes[name]


def detach(module: nn.Module) -> None:
    _drop_ours(vars(module))
    patches.drop_hooks(module)
