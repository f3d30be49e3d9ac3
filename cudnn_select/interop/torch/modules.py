"""Converts a model's convolution layers in place, and reports on what they gained."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import is_autocast_enabled, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from ...errors import ArgumentTypeError
from ...text import aligned, format_time
from .contest import Verdict, judge
from .functional import Arguments, Convolver, convolve, is_plain, pytorchs
from .passes import Tensor, flags

Model = TypeVar("Model", bound=nn.Module)

#: Kinds of input that one layer tunes for. Later ones run PyTorch's convolution.
MOST_INPUTS = 16


def _kind(x: Tensor) -> object:
    """What is quick to learn about a call."""
    return x.shape, x.dtype, is_grad_enabled(), is_autocast_enabled()


class _Selecting(nn.modules.conv._ConvNd):
    """Runs each kind of input with whichever convolution proved faster on it."""

    # Kinds that go straight to PyTorch. That is always right, so a rough key will do.
    _left: frozenset[object] = frozenset()

    def _forget(self) -> None:
        self._verdicts: dict[tuple[object, ...], Verdict] = {}
        self._gains, self._left = False, frozenset()

    def __getstate__(self) -> dict[str, Any]:
        # A verdict holds for one GPU, so a copy measures again, helped by the stored choices.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_verdicts": {}, "_gains": False, "_left": frozenset()}

    def _convolve(self, x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments) -> Tensor:
        if torch.compiler.is_compiling():
            if self._gains and not torch.are_deterministic_algorithms_enabled():
                return convolve(x, w, bias, arguments, True)
        elif ours := self._faster(x, w, bias, arguments):
            return ours(x, w, bias)
        return pytorchs(x, w, bias, arguments)

    def _faster(
        self, x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments
    ) -> Convolver | None:
        if type(x) not in (Tensor, nn.Parameter) or not x.is_cuda or x.is_nested:
            return None
        if (kind := _kind(x)) in self._left:
            return None
        tf32, deterministic = flags()
        if deterministic:
            return None
        # All that our launch takes for granted; pruning can replace a layer's parameters.
        key = (
            kind, x.stride(), x.device, x.requires_grad,
            w.shape, w.stride(), w.dtype, w.device, w.requires_grad, type(w),
            bias is not None and (bias.shape, bias.dtype, bias.device, type(bias)),
            arguments, torch.get_autocast_dtype("cuda"), tf32,
        )  # fmt: skip
        if (verdict := self._verdicts.get(key)) is None:
            full = len(self._verdicts) >= MOST_INPUTS
            if full or not is_plain(x, w, bias) or torch.cuda.is_current_stream_capturing():
                return None
            verdict = self._verdicts[key] = judge(x, w, bias, arguments)
            self._gains |= verdict.ours is not None
            if not any(v.ours for (other, *_), v in list(self._verdicts.items()) if other == kind):
                self._left |= {kind}
        return verdict.ours


class _Ordinary(_Selecting):
    _pytorchs: ClassVar[Callable[..., Tensor]]

    def forward(self, input: Tensor) -> Tensor:
        # Most layers of most models end here. Finding the parameters quickly pays for the check.
        if not is_dynamo_compiling() and type(input) is Tensor and _kind(input) in self._left:
            own = self._parameters
            if self.padding_mode == "zeros" and "weight" in own and "bias" in own:
                w, bias = own["weight"], own["bias"]
                return self._pytorchs(
                    input, w, bias, self.stride, self.padding, self.dilation, self.groups
                )
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = (0,)
        geometry = self.stride, padding, self.dilation, self.groups
        return self._convolve(input, weight, bias, Arguments(len(self.stride), False, *geometry))


class _Transposed(_Selecting, nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        rank, geometry = len(self.stride), (self.stride, self.padding, self.dilation, self.groups)
        sizes: Any = self.stride, self.padding, self.kernel_size, rank, self.dilation
        extra = tuple(self._output_padding(input, output_size, *sizes))
        return self._convolve(
            input, self.weight, self.bias, Arguments(rank, True, *geometry, extra)
        )


class Conv1d(_Ordinary, nn.Conv1d):
    _pytorchs = staticmethod(F.conv1d)


class Conv2d(_Ordinary, nn.Conv2d):
    _pytorchs = staticmethod(F.conv2d)


class Conv3d(_Ordinary, nn.Conv3d):
    _pytorchs = staticmethod(F.conv3d)


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d): ...


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d): ...


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d): ...


_REPLACEMENTS: dict[type, type[_Selecting]] = {
    ours.__bases__[1]: ours
    for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}


def accelerate(model: Model) -> Model:
    """Let the model's convolutions use cudnn_select where it is measurably faster; return it.

    The model is changed in place, and keeps its parameters, hooks and ``state_dict`` keys. Each
    layer decides on its first call with each kind of input. Subclasses of PyTorch's layers are
    left alone. Calling this again makes the layers decide again.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if type(module) in _REPLACEMENTS:
            module.__class__ = _REPLACEMENTS[type(module)]
        if isinstance(module, _Selecting):
            module._forget()
    return model


def report(model: nn.Module) -> str:
    """A table of the converted layers: for each input seen, who runs it and what that gained."""
    rows = [("layer", "input", "runs", "PyTorch", "ours", "gain", "")]
    for name, module in model.named_modules():
        if not isinstance(module, _Selecting):
            continue
        if not module._verdicts:
            rows.append((name, "-", "PyTorch", "-", "-", "-", "not measured"))
        for v in module._verdicts.values():
            gain = f"{v.pytorch_time / v.our_time:.2f}x" if v.pytorch_time and v.our_time else "-"
            times = format_time(v.pytorch_time), format_time(v.our_time)
            shape = "x".join(map(str, v.shape))
            rows.append((name, shape, "ours" if v.ours else "PyTorch", *times, gain, v.remark))
    return aligned(rows, "<<<>>><")
