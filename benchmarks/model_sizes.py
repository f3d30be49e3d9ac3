"""What an input size that never comes back costs, beside PyTorch.

`cudnn.benchmark` is off, as it is for anyone whose sizes change.
"""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
import typer
from models import seconds
from torch import nn

from cudnn_select.interop.torch import accelerate, decisions

_SIZES = 24  # for each side


def small_resnet() -> Any:
    from torchvision.models import resnet

    return resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1]).to(memory_format=torch.channels_last)


MODELS: dict[str, tuple[Callable[[], Any], Callable[[int], tuple[int, ...]]]] = {
    "upsampler": (
        lambda: nn.Sequential(nn.ConvTranspose1d(64, 32, 4, 2, 1)),
        lambda i: (8, 64, 4000 + 37 * i),
    ),
    "small_resnet": (small_resnet, lambda i: (8, 3, 256 + 32 * (i % 8), 256 + 32 * (i // 8))),
}


class Pair:
    """PyTorch's side and ours, once both have run."""

    def __init__(self, name: str, compiled: bool) -> None:
        make, self._shape = MODELS[name]
        self._name = f"{name}, {'compiled' if compiled else 'eager'}"
        plain = make().cuda().half().eval().requires_grad_(False)
        self._sides: list[Any]
        if compiled:
            backends = "inductor", "cudnn_select"
            self._sides = [torch.compile(plain, backend=each, dynamic=True) for each in backends]
        else:
            self._sides = [plain, accelerate(copy.deepcopy(plain))]
        for side in self._sides * 2:
            self._seconds(side, 1)

    def _seconds(self, side: Any, size: int) -> float:
        x = torch.rand(self._shape(size), device="cuda", dtype=torch.float16)
        return seconds(lambda: side(x))

    def measure(self) -> str:
        """The sides take turns at the sizes, since PyTorch remembers each for both."""
        theirs, ours = list[float](), list[float]()
        for i in range(1, _SIZES + 1):
            for side, times, turn in zip(self._sides, (theirs, ours), (i, i + 1), strict=True):
                times.append(1e3 * self._seconds(side, 2 * i + turn % 2))
        taken = sum(len(row.layers) for row in decisions(self._sides[1]) if row.runs == "ours")
        ratio = statistics.median(ours) / statistics.median(theirs)
        return (
            f"{self._name}: a new size takes {statistics.median(ours):.1f} ms, {ratio:.2f} times "
            f"PyTorch's; at most {max(ours):.1f} against {max(theirs):.1f}; {taken} passes are ours"
        )


def main(compiled: bool = False) -> None:
    print(torch.cuda.get_device_name())
    for name in MODELS:
        print(Pair(name, compiled).measure())


if __name__ == "__main__":
    typer.run(main)
