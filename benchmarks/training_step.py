"""Whole training steps by the wall clock: `accelerate(model)` beside plain PyTorch."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import torch
import torchvision
import typer
from torch import nn

from cudnn_select.interop.torch import accelerate, report


def restoration() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 64, 9, padding=4), nn.ReLU()),
        *(nn.Conv2d(64, 32, 5, padding=2), nn.ReLU()),
        nn.Conv2d(32, 1, 5, padding=2),
    )


NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "restoration": (restoration, (16, 1, 256, 256)),
    "resnet50": (lambda: torchvision.models.resnet50(zero_init_residual=True), (64, 3, 224, 224)),
    "alexnet": (torchvision.models.alexnet, (128, 3, 224, 224)),
    "convnext_tiny": (torchvision.models.convnext_tiny, (64, 3, 224, 224)),
}
LOSS_SCALE = 1024  # keeps float16 gradients out of the subnormal range


def backward(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> None:
    model.zero_grad()
    with torch.autocast("cuda", torch.float16):
        y = model(x)
        loss: Any = (
            nn.functional.mse_loss(y, x) if y.dim() == 4 else nn.functional.cross_entropy(y, labels)
        )
    (loss * LOSS_SCALE).backward()


def gradients(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    torch.manual_seed(1)  # the same dropout on both sides
    backward(model, x, labels)
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def seconds_a_step(model: nn.Module, x: torch.Tensor, labels: torch.Tensor, steps: int) -> float:
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3 / LOSS_SCALE)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(steps):
        backward(model, x, labels)
        optimiser.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps


def main(
    networks: Annotated[list[str] | None, typer.Argument(help=", ".join(NETWORKS))] = None,
    channels_last: bool = True,
    show_layers: bool = False,
) -> None:
    torch.backends.cudnn.benchmark = True
    order = torch.channels_last if channels_last else torch.contiguous_format
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, float16 autocast, {order}")
    for name in networks or NETWORKS:
        build, shape = NETWORKS[name]
        torch.manual_seed(0)
        plain = build().cuda().to(memory_format=order)  # type: ignore[call-overload]
        models = [plain, accelerate(copy.deepcopy(plain))]
        x = torch.randn(shape, device="cuda").to(memory_format=order)
        labels = torch.randint(1000, shape[:1], device="cuda")
        theirs, ours = (gradients(model, x, labels) for model in models)
        difference = float((ours - theirs).norm() / theirs.norm())
        rounds = [[seconds_a_step(model, x, labels, 8) for model in models] for _ in range(8)]
        before, after = map(statistics.median, zip(*rounds[1:], strict=True))
        table = report(models[1])
        print(
            f"{name}: PyTorch {before * 1e3:.2f} ms, accelerated {after * 1e3:.2f} ms, "
            f"{before / after:.3f}x; gradients differ by {difference:.1e}; "
            f"{sum(line.split()[2] == 'ours' for line in table.splitlines())} layers changed",
            flush=True,
        )
        if show_layers:
            print(table)
        if not difference < 0.05:
            raise SystemExit("the gradients do not agree")


if __name__ == "__main__":
    typer.run(main)
