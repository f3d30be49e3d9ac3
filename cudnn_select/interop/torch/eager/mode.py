"""A function mode, for modules that call the convolution functions themselves, and for norms."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ..calls import PYTORCHS
from ..group_norm import FUNCTIONS as NORMS
from . import norms, patches
from .functional import hashable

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


def ordinary_call(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: Any = 1,
) -> tuple[Any, ...]:  # fmt: skip
    return input, weight, bias, stride, padding, dilation, groups, 0


def _transposed_call(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: Any = 1, dilation: Any = 1,
) -> tuple[Any, ...]:  # fmt: skip
    return input, weight, bias, stride, padding, dilation, groups, output_padding


def wants_the_mode(hook: Hook | None) -> bool:
    return hook is not None and not isinstance(hook.module, SHY)


class _Mode(TorchFunctionMode):
    """Hands direct calls to the innermost of this thread's watched modules."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: list[Hook | None] = []
        self.entered = False
        #: Comparisons that wait until the outermost of them has returned.
        self.postponed: list[Callable[[], None]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        hook = None if is_compiling() or not self.watched else self.watched[-1]
        if hook and func in NORMS and (y := norms.run(func, args, kwargs)) is not None:
            hook.normalises.put(y.shape, y.shape)
            return y
        if hook and func in _FUNCTIONS:
            rank, transposed = _FUNCTIONS[func]
            hook.calls_directly = True
            x, w, bias, *rest = (_transposed_call if transposed else ordinary_call)(*args, **kwargs)
            if run := hook.find(x, w, bias, hashable((rank, transposed, *rest))):
                return run(x, w, bias)
        return func(*args, **kwargs)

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
