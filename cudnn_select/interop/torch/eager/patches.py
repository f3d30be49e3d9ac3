"""What we use and change of a module's private attributes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ..private import _C

CONV_LAYER = torch.nn.modules.conv._ConvNd

SCRIPTED: Any = getattr(torch.jit, "ScriptModule", ())  # TorchScript is on its way out

top_function_mode: Callable[[], object] = torch.overrides._get_current_function_mode


def side_padding(layer: Any) -> Sequence[int]:
    return layer._reversed_padding_repeated_twice  # type: ignore[no-any-return]


def geometry_of(layer: Any) -> Any:
    """All that `_conv_forward` reads of its layer."""
    names = "stride", "padding", "dilation", "groups", "padding_mode"
    found = {name: getattr(layer, name) for name in names}
    return SimpleNamespace(**found, _reversed_padding_repeated_twice=side_padding(layer))


def shallow_copy(module: Any) -> Any:
    """The same tensors, but hooks and children that can be changed apart from the original's."""
    copy = object.__new__(type(module))
    vars(copy).update({k: v.copy() if isinstance(v, dict) else v for k, v in vars(module).items()})
    return copy


def children(module: Any) -> dict[str, Any]:
    return module._modules  # type: ignore[no-any-return]


_HOOKS = "_forward_pre_hooks", "_forward_hooks"


class Watcher:
    """Its methods may be hooks that change no value."""


def _watches(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), Watcher)


class Hooks(OrderedDict[int, Any]):
    """A module's hooks, with a length that leaves out a `Watcher`'s.

    PyTorch counts hooks to see whether they might change a result, and `make_graphed_callables`
    refuses a module that has any.
    """

    def __len__(self) -> int:
        return sum(not _watches(hook) for hook in self.values())

    def __bool__(self) -> bool:
        return bool(OrderedDict.__len__(self))


def add_hooks(module: Any, before: Callable[..., None], after: Callable[..., None]) -> None:
    for name in _HOOKS:
        if not getattr(module, name):  # else the user's handles point to it
            vars(module)[name] = Hooks()
    module.register_forward_pre_hook(before)
    module.register_forward_hook(after, always_call=True)


def drop_hooks(module: Any) -> None:
    """Those of a `Watcher`. Copying and fusing tools lose their handles."""
    for name in _HOOKS:
        hooks = getattr(module, name)
        for key in [key for key, hook in hooks.items() if _watches(hook)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
        if isinstance(hooks, Hooks) and not hooks:
            vars(module)[name] = OrderedDict()


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo still traces through it. As a graph of its own, a hook breaks 2.8's strict export."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, skip)


def is_watched(module: Any) -> bool:
    return any(map(_watches, module._forward_hooks.values()))


def without_hooks(state: dict[str, Any]) -> dict[str, Any]:
    """Of a `Watcher`. Beside a user's they stay, since the user's handles point to that dict."""
    names = [name for name in _HOOKS if all(map(_watches, state.get(name, {}).values()))]
    if "_forward_hooks" in names:
        names.append("_forward_hooks_always_called")
    return state | {name: OrderedDict() for name in names if name in state}


def once_loaded(module: Any, action: Callable[[], None]) -> None:
    """For a module that is being unpickled or copied, and has yet to be given its state."""

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        action()

    vars(module)["__setstate__"] = set_state
