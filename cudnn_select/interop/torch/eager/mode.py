"""A function mode, for direct calls of the convolution functions, and for norms and padding."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ..calls import PYTORCHS, arguments_of
from ..compiler.rules.norms import NAME as NORMS_RULE
from ..group_norm import FUNCTIONS as NORMS
from . import norms, padding, patches
from .routes import Unmeasured
from .subclasses import is_subclass, through_subclasses

if TYPE_CHECKING:
    from .hooks import Hook

#: These take another path under any function mode, with other results where they are masked.
SHY = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention

_FUNCTIONS = {
    function: (rank, bool(transposed))
    for transposed, functions in enumerate(PYTORCHS)
    for rank, function in enumerate(functions, 1)
}

_NAMES = {function.__name__ for function in _FUNCTIONS}

#: The other functions that we may run, each with its words in a report.
_RULES: dict[object, tuple[Callable[..., Any], str]] = {
    **{each: (functools.partial(norms.run, each), NORMS_RULE) for each in NORMS},
    F.pad: (padding.run, padding.NAME),
}


def wants_the_mode(hook: Hook | None) -> bool:
    return hook is not None and not isinstance(hook.module, SHY)


def _by_a_rule(hook: Hook, function: object, /, *args: Any, **kwargs: Any) -> Any:
    run, name = _RULES[function]
    if (y := run(*args, **kwargs)) is not None:
        hook.rules.put(use := (y.shape, name), use)
    return y


def convolve(hook: Hook, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """None if the call is PyTorch's."""
    x, w, bias, given = arguments_of(*_FUNCTIONS[function], args, kwargs)
    run = hook.find(x, w, bias, given)
    return run(x, w, bias) if run else None


def _convolve_directly(hook: Hook, function: object, /, *args: Any, **kwargs: Any) -> Any:
    hook.calls_directly = True
    return convolve(hook, function, *args, **kwargs)


class _Mode(TorchFunctionMode):
    """Hands direct calls to the innermost of this thread's watched modules."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: list[Hook | None] = []
        self.entered = False
        #: What waits until the outermost of them has returned.
        self.postponed: list[Unmeasured] = []
        self.refused: Hook | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        hook = None if is_compiling() or not self.watched else self.watched[-1]
        y = None
        if hook and (func in _RULES or func in _FUNCTIONS):
            way = _by_a_rule if func in _RULES else _convolve_directly
            run = functools.partial(way, hook, func)
            if any(map(is_subclass, (*args[:3], *kwargs.values()))):
                return through_subclasses(func, run, lambda: func(*args, **kwargs))
            y = run(*args, **kwargs)
        return func(*args, **kwargs) if y is None else y

    def follow(self) -> None:
        """Be on while the innermost module is watched, as far as other modes allow."""
        wanted = bool(self.watched) and wants_the_mode(self.watched[-1])
        if wanted and not self.entered:
            self.__enter__()  # type: ignore[no-untyped-call]
            self.entered = True
        elif self.entered and not wanted and patches.top_function_mode() is self:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self.entered = False


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.mode = _Mode()


per_thread = _ThisThread()


@functools.lru_cache(maxsize=256)
def names_a_convolution(kind: Any) -> bool:
    """Whether one of its methods may convolve on a path that the first call did not take."""
    bases = (each for each in kind.__mro__ if not each.__module__.startswith("torch.nn."))
    methods = [each for base in bases for each in vars(base).values() if inspect.isfunction(each)]
    codes = (getattr(inspect.unwrap(each), "__code__", each.__code__) for each in methods)
    return any(not _NAMES.isdisjoint(code.co_names) for code in codes)
