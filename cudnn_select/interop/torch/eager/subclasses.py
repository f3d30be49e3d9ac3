"""Tensor subclasses that only override `__torch_function__`, as MONAI's and torchvision's do.

A subclass gets the very call that it would get without us. When it passes that on to PyTorch, a
function mode takes over, so the subclass still wraps the result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from .. import private
from ..task import Tensor


def is_subclass(value: object) -> bool:
    """Whether it is of such a kind, with a plain tensor's memory."""
    kind: Any = type(value)
    if kind is Tensor or kind is nn.Parameter or not isinstance(value, Tensor):
        return False
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(value)


def _plain(value: Any) -> Any:
    return Tensor.as_subclass(value, Tensor) if is_subclass(value) else value


def beneath_subclasses(run: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    """For a mode's handler: what `run` gives for plain tensors, once it is our turn."""
    if any(each is not Tensor for each in types) and private.subclasses_are_on():
        return NotImplemented
    return run(*map(_plain, args), **{name: _plain(each) for name, each in kwargs.items()})


class Beneath(TorchFunctionMode):
    """Within it `run` stands in for `function`, unless it gives None."""

    def __init__(self, function: object, run: Callable[..., Tensor | None]) -> None:
        super().__init__()
        self._function, self._run = function, run

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        y = beneath_subclasses(self._run, types, args, kwargs) if func is self._function else None
        return func(*args, **kwargs) if y is None else y
