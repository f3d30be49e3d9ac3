"""Whole training steps by the wall clock: `accelerate(model)` beside plain PyTorch."""

from __future__ import annotations

import copy
import enum
import gc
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
STEPS, ROUNDS = 8, 16

Step = Callable[[], None]


class Way(enum.Enum):
    """How both sides run their steps. The last two take load off the host."""

    PLAIN = "plain"
    ONE_THREAD = "one-thread"  # the backward pass runs on the calling thread
    GRAPH = "graph"  # a captured CUDA graph is replayed


def backward(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> None:
    model.zero_grad()
    with torch.autocast("cuda", torch.float16, enabled=x.dtype != torch.float16):
        y = model(x)
        loss: Any = (
            nn.functional.mse_loss(y, x) if y.dim() == 4 else nn.functional.cross_entropy(y, labels)
        )
    (loss * LOSS_SCALE).backward()


def gradients(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    torch.manual_seed(1)  # the same dropout on both sides
    backward(model, x, labels)
    return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.grad is not None])


def stepper(model: nn.Module, x: torch.Tensor, labels: torch.Tensor, way: Way) -> Step:
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3 / LOSS_SCALE)

    def step() -> None:
        backward(model, x, labels)
        optimiser.step()

    if way is not Way.GRAPH:
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    gc.collect()  # an earlier step's autograd nodes would tie the capture to the default stream
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def milliseconds(step: Step) -> tuple[float, float]:
    """A step by the wall clock, and how much of that the host needed to queue it."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
    queued = time.perf_counter()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - began) / STEPS, 1e3 * (queued - began) / STEPS


def race(theirs: Step, ours: Step) -> str:
    rounds = [(milliseconds(theirs), milliseconds(ours)) for _ in range(ROUNDS)]
    (before, their_host), (after, our_host) = (
        map(statistics.median, zip(*side, strict=True)) for side in zip(*rounds[1:], strict=True)
    )
    return (
        f"PyTorch {before:.2f} ms (host {their_host:.2f}), "
        f"accelerated {after:.2f} ms (host {our_host:.2f}), {before / after:.3f}x"
    )


def main(
    networks: Annotated[list[str] | None, typer.Argument(help=", ".join(NETWORKS))] = None,
    way: Annotated[list[Way] | None, typer.Option(help="Default: plain.")] = None,
    channels_last: bool = True,
    autocast: Annotated[bool, typer.Option(help="Else the whole model is float16.")] = True,
    show_layers: bool = False,
) -> None:
    torch.backends.cudnn.benchmark = True
    order = torch.channels_last if channels_last else torch.contiguous_format
    dtype, mode = (torch.float32, "float16 autocast") if autocast else (torch.float16, "float16")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {mode}, {order}")
    for name in networks or NETWORKS:
        build, shape = NETWORKS[name]
        torch.manual_seed(0)
        plain = build().to("cuda", dtype, memory_format=order)  # type: ignore[call-overload]
        models = [plain, accelerate(copy.deepcopy(plain))]
        x = torch.randn(shape, device="cuda").to(dtype, memory_format=order)
        labels = torch.randint(1000, shape[:1], device="cuda")
        theirs, ours = (gradients(model, x, labels) for model in models)
        difference = float((ours - theirs).norm() / theirs.norm())
        table = report(models[1])
        changed = sum(line.split()[2] == "ours" for line in table.splitlines())
        print(f"{name}: {changed} layers changed; gradients differ by {difference:.1e}")
        for each in way or [Way.PLAIN]:
            with torch.autograd.set_multithreading_enabled(each is not Way.ONE_THREAD):
                steps = [stepper(model, x, labels, each) for model in models]
                print(f"  {each.value}: {race(*steps)}", flush=True)
        if show_layers:
            print(table)
        if not difference < 0.05:
            raise SystemExit("the gradients do not agree")


if __name__ == "__main__":
    typer.run(main)
