"""The classes that models saved by release 0.1 name."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from ...tuning.algo import DEFAULT
from .eager.hooks import Accelerator, Hook


@functools.cache
def _for_old_models() -> Accelerator:
    return Accelerator(DEFAULT, 1.0, None)


class _Saved(nn.Module):
    """Each loads as PyTorch's own, accelerated."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = type(self).__bases__[1]
        self.__setstate__(
            {k: v for k, v in state.items() if k not in ("_verdicts", "_gains", "_left")}
        )
        Hook(self, _for_old_models()).attach()


class Conv1d(_Saved, nn.Conv1d): ...


class Conv2d(_Saved, nn.Conv2d): ...


class Conv3d(_Saved, nn.Conv3d): ...


class ConvTranspose1d(_Saved, nn.ConvTranspose1d): ...


class ConvTranspose2d(_Saved, nn.ConvTranspose2d): ...


class ConvTranspose3d(_Saved, nn.ConvTranspose3d): ...
