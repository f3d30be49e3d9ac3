"""How an accelerated module's convolutions get to us, with its class left as it is.

PyTorch's ordinary layers pass theirs through `_conv_forward`, which we set on the instance. Any
other module may call the functions itself, so hooks put a function mode around its forward. They
are taken off again if its first call makes no such call.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ...bounded import Bounded
from . import private
from .calls import PYTORCHS, Arguments, Convolver, kind_of
from .functional import NO_KIND, hashable
from .routes import Route, is_first, keep, route_for
from .task import Settings, Tensor

ATTRIBUTE = "_cudnn_select"

_ORDINARY = nn.Conv1d, nn.Conv2d, nn.Conv3d
#: These take another path under any function mode, with other results where they are masked.
_SHY = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention
_MOST_SHARED, _MOST_OWN = 1024, 64  # routes
_TAKEN_ON_TRUST = 256  # calls
_CROWDING = 2**25  # bytes
_FUNCTIONS = {
    function: (rank, bool(transposed))
    for transposed, functions in enumerate(PYTORCHS)
    for rank, function in enumerate(functions, 1)
}
_NAMES = {function.__name__ for function in _FUNCTIONS}


class Accelerator:
    """What the modules of one model share. A copy has only the arguments."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments, self.settings = arguments, Settings.of(*arguments)
        self.routes: dict[object, Route] = {}
        #: Whether steps are left to PyTorch, by whether gradients are on, as `trial` has found.
        self.rests: dict[bool, bool] = {}
        #: During a trial: the side that is being timed, and the kinds of step that have run.
        self.forced: bool | None = None
        self.tried: set[bool] = set()
        #: Of a model that release 0.2 saved at rest, when it had taken its hooks off.
        self.unhooked: list[Reach] = []

    def is_resting(self) -> bool:
        if self.forced is not None:
            self.tried.add(torch.is_grad_enabled())
            return self.forced
        # A graph's replay costs the host nothing.
        return self.rests.get(torch.is_grad_enabled(), False) and not private.is_capturing()

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerator, self._arguments


def _ordinary_call(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: Any = 1,
) -> tuple[Any, ...]:  # fmt: skip
    return input, weight, bias, stride, padding, dilation, groups, 0


def _transposed_call(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: Any = 1, dilation: Any = 1,
) -> tuple[Any, ...]:  # fmt: skip
    return input, weight, bias, stride, padding, dilation, groups, output_padding


def _wants_the_mode(reach: Reach | None) -> bool:
    return reach is not None and not isinstance(reach.module, _SHY)


class _Mode(TorchFunctionMode):
    """Hands direct calls to the innermost of this thread's watched modules."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: list[Reach | None] = []
        self.entered = False
        #: Contests that wait until the outermost of them has returned.
        self.postponed: list[Callable[[], None]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_compiling() and func in _FUNCTIONS and self.watched and self.watched[-1]:
            reach, (rank, transposed) = self.watched[-1], _FUNCTIONS[func]
            reach.calls_directly = True
            x, w, bias, *rest = (_transposed_call if transposed else _ordinary_call)(
                *args, **kwargs
            )
            if run := reach.find(x, w, bias, hashable((rank, transposed, *rest))):
                return run(x, w, bias)
        return func(*args, **kwargs)

    def follow(self) -> None:
        """Be on while the innermost module is watched, as far as other modes allow."""
        wanted = bool(self.watched) and _wants_the_mode(self.watched[-1])
        if wanted and not self.entered:
            self.__enter__()  # type: ignore[no-untyped-call]
            self.entered = True
        elif self.entered and not wanted and private.top_function_mode() is self:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self.entered = False


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.mode = _Mode()


_thread = _ThisThread()
_hooking = threading.Lock()


class Reach(private.Watcher):
    """Our hold on one module. That owns it, so a model is freed as soon as it is dropped."""

    def __init__(self, module: nn.Module, accelerator: Accelerator) -> None:
        self.accelerator, self.calls_directly = accelerator, False
        self.rank = next((i for i, each in enumerate(_ORDINARY, 1) if isinstance(module, each)), 0)
        self._geometry = private.geometry_of(module) if self.rank else None
        self._start(module)

    def _start(self, module: nn.Module) -> None:
        self._module: Callable[[], Any] = weakref.ref(module)
        self.routes: dict[object, Route] = {}
        self._seen: Bounded[object, bool] = Bounded(1024)
        self._left: dict[object, int] = {}
        self._inside: set[int] | None = set()  # threads; None once the hooks are off

    @property
    def module(self) -> Any:
        return self._module()

    def __getstate__(self) -> dict[str, Any]:
        names = "module", "accelerator", "calls_directly", "rank", "_geometry"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state.pop("module"))
        parked = state.pop("parked", False)
        vars(self).update({"_geometry": None} | state)
        if parked:
            self.accelerator.unhooked.append(self)

    def attach(self, root: bool = False) -> None:
        module, own, kind = self.module, vars(self.module), type(self.module)
        own[ATTRIBUTE] = self
        own.setdefault("__prepare_scriptable__", self.unaccelerated)
        own.setdefault("__getstate__", self.state)
        watches = (root and bool(private.children(module))) or "forward" in own
        watches |= not (kind.forward.__module__ or "").startswith("torch.nn.")
        if self.rank and kind._conv_forward is _ORDINARY[self.rank - 1]._conv_forward:
            watches |= own.setdefault("_conv_forward", self.conv_forward) != self.conv_forward
        else:
            watches |= isinstance(module, (private.CONV_LAYER, *_SHY))
        if watches and private.uncompiled(module) is module:
            self._hook()

    def _hook(self) -> None:
        private.drop_hooks(self.module)
        private.add_hooks(self.module, self.before, self.after)

    def state(self) -> Any:
        kind: Any = type(self.module)
        state = kind.__getstate__(self.module)
        return _State(state) if type(state) is dict else state

    def unaccelerated(self) -> Any:
        """What torch.jit.script compiles: a plain model with the same tensors."""
        copies: dict[int, Any] = {}

        def plain(module: Any) -> Any:
            if module is None or isinstance(module, private.SCRIPTED):
                return module
            if id(module) not in copies:
                detach(copy := copies.setdefault(id(module), private.shallow_copy(module)))
                children = private.children(copy)
                children.update({name: plain(child) for name, child in children.items()})
            return copies[id(module)]

        model = plain(self.module)
        return getattr(model, "__prepare_scriptable__", lambda: model)()

    def conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (layer := self._module()) is None:  # a clone of its __dict__ has outlived it
            layer = self._geometry
        if private.is_being_compiled():
            plain: Callable[..., Tensor] = _ORDINARY[self.rank - 1]._conv_forward
            return plain(layer, input, weight, bias)
        if (mode := _thread.mode).entered and mode.watched[-1:] != [None]:
            mode.watched.append(None)
            mode.follow()
            try:
                return self.conv_forward(input, weight, bias)
            finally:
                mode.watched.pop()
                mode.follow()
        padding = layer.padding
        if layer.padding_mode != "zeros":
            input, padding = F.pad(input, private.side_padding(layer), layer.padding_mode), 0
        stride, dilation, groups = layer.stride, layer.dilation, layer.groups
        if not (self.accelerator.is_resting() or self._leaves(input)):
            given = self.rank, False, stride, padding, dilation, groups, 0
            if run := self.find(input, weight, bias, given):
                return run(input, weight, bias)
        return PYTORCHS[0][self.rank - 1](input, weight, bias, stride, padding, dilation, groups)

    def _leaves(self, x: Any) -> bool:
        """Whether such a call was PyTorch's lately. That is always right, so a rough key does."""
        if (
            self._left
            and type(x) is Tensor
            and not x.is_nested
            and self._left.get(kind := _rough(x))
        ):
            self._left[kind] -= 1
            return True
        return False

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if private.is_being_compiled() or private.is_tracing():
            return
        mode = _thread.mode
        # An interrupt skips the other hook, which leaves us on the list.
        if reach_of(module) is not self or self in mode.watched or self.accelerator.is_resting():
            return
        with _hooking:
            if self._inside is None:  # another thread has just taken the other hook off
                return
            self._inside.add(threading.get_ident())
        mode.watched.append(self)
        mode.follow()

    def after(self, module: Any, args: object, result: object) -> None:
        if is_compiling() or self not in (mode := _thread.mode).watched:
            return
        del mode.watched[mode.watched.index(self) :]
        mode.follow()
        if isinstance(module, _SHY):
            is_idle = not any(_wants_the_mode(each) for each in mode.watched)
        else:
            is_idle = not (self.calls_directly or _names_a_convolution(module.__class__))
        is_idle &= result is not None
        with _hooking:
            assert self._inside is not None
            self._inside.discard(threading.get_ident())
            if is_idle and not self._inside:
                self._inside = None
                private.drop_hooks(module)
        while mode.postponed and not mode.watched:
            contest = mode.postponed.pop(0)
            if result is not None:
                contest()

    def find(self, x: Any, w: Any, bias: Any, given: tuple[Any, ...]) -> Convolver | None:
        """What runs this call, if it is ours. `given` holds the `Arguments`."""
        try:
            route = self.routes.get(kind_of(x, w, bias, given))
        except NO_KIND:
            route = None
        if route is None or not route.uses_left:
            route = self._route(x, w, bias, hashable(given))
            if route is None:
                return None
        route.uses_left -= 1
        if route.run is None and route.uses_left < 0 and not route.reason:
            keep(self._left, _rough(x), _TAKEN_ON_TRUST, _MOST_OWN)
        return route.run

    def _route(self, x: Any, w: Any, bias: Any, given: tuple[Any, ...]) -> Route | None:
        accelerator, key = self.accelerator, None
        with contextlib.suppress(*NO_KIND):
            route, key = accelerator.routes.get(kind := kind_of(x, w, bias, given)), kind
        if key is None:
            return None
        if route is None or (not route.uses_left and route.review()):
            arguments, settings = Arguments(*given), accelerator.settings
            later = _thread.mode.postponed if _thread.mode.watched and _crowds(x) else None
            route = route_for((x, w, bias), arguments, settings, self._seen, True, later)
            if route is None:
                return None
            keep(accelerator.routes, key, route, _MOST_SHARED)
        for task in route.tasks:  # an equal layer may have made it
            is_first(task, self._seen)
        while accelerator.unhooked:
            if (other := accelerator.unhooked.pop()).module is not None:
                other._hook()
        return keep(self.routes, key, route, _MOST_OWN)  # type: ignore[no-any-return]


private.never_compile_alone(Reach.before)
private.never_compile_alone(Reach.after)


def _rough(x: Tensor) -> object:
    return x.shape, x.dtype, torch.is_grad_enabled(), torch.is_autocast_enabled()


def _crowds(x: Any) -> bool:
    """Whether a contest's copy of it would raise the peak of a call that keeps few activations."""
    is_large = type(x) is Tensor and x.layout == torch.strided and x.nbytes > _CROWDING
    return is_large and not torch.is_grad_enabled() and 4 * x.nbytes > torch.cuda.memory_allocated()


@functools.lru_cache(maxsize=256)
def _names_a_convolution(kind: Any) -> bool:
    """Whether one of its methods may convolve on a path that the first call did not take."""
    bases = (each for each in kind.__mro__ if not each.__module__.startswith("torch.nn."))
    methods = [each for base in bases for each in vars(base).values() if inspect.isfunction(each)]
    codes = (getattr(inspect.unwrap(each), "__code__", each.__code__) for each in methods)
    return any(not _NAMES.isdisjoint(code.co_names) for code in codes)


def reach_of(module: nn.Module) -> Reach | None:
    return vars(module).get(ATTRIBUTE)


class _State(dict[str, Any]):
    """A module's state. A deep copy or a pickle of it is whole.

    `copy.copy` takes its items as they are, so those leave out what is bound to the original.
    """

    def __init__(self, whole: dict[str, Any]) -> None:
        super().__init__(whole)
        self._whole = whole
        _drop_ours(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (self._whole,)


def _drop_ours(attributes: dict[str, Any]) -> None:
    attributes.pop(ATTRIBUTE, None)
    for name in ("_conv_forward", "__prepare_scriptable__", "__getstate__"):
        if isinstance(getattr(attributes.get(name), "__self__", None), Reach):
            del attributes[name]


def detach(module: nn.Module) -> None:
    _drop_ours(vars(module))
    private.drop_hooks(module)
