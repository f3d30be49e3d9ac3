"""diffusers' own `AutoencoderKLWan.decode` on a whole clip, in bfloat16, with random weights."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer
from models import ORDERS, seconds

from cudnn_select.interop.torch import accelerate, report
from cudnn_select.text import aligned

_WAN_2_2 = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "in_channels": 12,
    "out_channels": 12,
    "is_residual": True,
    "patch_size": 2,
}
#: The arguments of each, and its latent frame: for 480x832 pixels, and for 704x1280.
VERSIONS = {"2.1": ({}, (16, 60, 104)), "2.2": (_WAN_2_2, (48, 44, 80))}

SIDES: dict[str, Callable[[Any], object]] = {
    "eager": lambda vae: None,
    "accelerate": lambda vae: accelerate(vae, allow_transforms=True, every_size=True),
    "inductor": lambda vae: vae.decoder.compile(),
    "backend": lambda vae: vae.decoder.compile(backend="cudnn_select"),
}
ROUNDS = 3


class Side:
    def __init__(self, vae: Any, z: torch.Tensor) -> None:
        self.vae, self.z = vae, z

    @torch.no_grad()
    def decode(self) -> None:
        self.clip = self.vae.decode(self.z).sample


def build(version: str, frames: int, names: list[str], channels_last: bool) -> dict[str, Side]:
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    arguments, (channels, *size) = VERSIONS[version]
    with torch.device("cuda"):
        vae: Any = AutoencoderKLWan(**arguments).bfloat16().eval()
        z = torch.randn(1, channels, (frames + 3) // 4, *size).bfloat16()
    for each in vae.parameters() if channels_last else ():
        each.data = each.to(memory_format=ORDERS.get(each.dim(), torch.preserve_format))
    sides = {name: Side(copy.deepcopy(vae), z) for name in names}
    for name, side in sides.items():
        SIDES[name](side.vae)
    return sides


def _peak(side: Side) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    side.decode()
    return torch.cuda.max_memory_allocated() - before


def table(sides: dict[str, Side], firsts: dict[str, float]) -> str:
    peaks = {name: _peak(side) for name, side in sides.items()}
    rounds = [{name: seconds(side.decode) for name, side in sides.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in sides}
    eagers = sides["eager"].clip.float()
    rows = [("", "decode, ms", "gain", "first, s", "peak, MiB", "from eager")]
    rows += [
        (
            name,
            f"{1e3 * times[name]:.0f}",
            f"{times['eager'] / times[name]:.2f}",
            f"{firsts[name]:.1f}",
            f"{peaks[name] / 2**20:.0f}",
            f"{(side.clip - eagers).norm() / eagers.norm():.1e}",
        )
        for name, side in sides.items()
    ]
    return aligned(rows, "<>>>>>")


def main(
    version: Annotated[str, typer.Argument(help=" or ".join(VERSIONS))] = "2.2",
    frames: int = 17,
    side: Annotated[list[str] | None, typer.Option(help="Beside eager. Default: all.")] = None,
    channels_last: Annotated[bool, typer.Option(help="The weights of every side.")] = False,
    show_layers: bool = False,
) -> None:
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    sides = build(version, frames, list(dict.fromkeys(["eager", *(side or SIDES)])), channels_last)
    print(table(sides, {name: seconds(each.decode) for name, each in sides.items()}))
    for name in sides.keys() - {"eager", "inductor"} if show_layers else ():
        print(report(sides[name].vae))


if __name__ == "__main__":
    typer.run(main)
