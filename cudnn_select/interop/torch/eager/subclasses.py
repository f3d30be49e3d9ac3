"""Tensor subclasses that only override `__torch_function__`, as MONAI's and torchvision's do.

A subclass gets the very call that it would get without us. When it passes that on to PyTorch, a
function mode takes over, so the subclass still wraps the result.
"""

from __future__ import annotations

import contextlib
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


class _Beneath(TorchFunctionMode):
    def __init__(self, function: Callable[..., Any], run: Callable[..., Tensor | None]) -> None:
        super().__init__()
        self._function, self._run = function, run
        self.made: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not self._function:
            return func(*args, **kwargs)
        if any(each is not Tensor for each in types) and private.subclasses_are_on():
            return NotImplemented  # it comes back here once they have had their say
        self.made = self._run(*map(_plain, args), **{k: _plain(v) for k, v in kwargs.items()})
        return func(*args, **kwargs) if self.made is None else self.made


def _without_the_alias(result: Tensor, made: Tensor | None) -> Tensor:
    """Our own tensor with the type and attributes of the view that a subclass has made of it.

    After an in-place activation on a view, autograd copies the gradient out of channels last.
    """
    if made is None or not is_subclass(result):
        return result
    with private.without_subclasses(), contextlib.suppress(TypeError):  # if it has slots
        if result._base is made and type(result.grad_fn).__name__ == "AliasBackward0":
            made.__class__ = type(result)
            vars(made).update(vars(result))
            return made
    return result


def through_subclasses(
    function: Callable[..., Any], run: Callable[..., Tensor | None], call: Callable[[], Tensor]
) -> Tensor:
    """What `call` gives, with `run` on plain tensors in the place of `function`."""
    with (mode := _Beneath(function, run)):
        result = call()
    return _without_the_alias(result, mode.made)
