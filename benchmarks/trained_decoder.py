"""How far the back end's rules move a trained decoder's picture, on the CPU.

It downloads stabilityai/sd-vae-ft-mse, and decodes scikit-image's public-domain `astronaut`.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from diffusers import AutoencoderKL
from skimage import data

from cudnn_select.interop.torch import private
from cudnn_select.interop.torch.compiler import rules
from cudnn_select.interop.torch.task import Settings


def restating(module: torch.fx.GraphModule, inputs: object) -> Any:
    print(*Counter(row.remark for row in rules.apply(module, Settings(strict_nan=False))).items())
    return module


def main() -> None:
    private.DEVICE = "cpu"  # `strict_nan` only adds a kernel for the GPU, which finite data skips
    torch.set_grad_enabled(False)
    vae: Any = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    picture = torch.from_numpy(data.astronaut()[::2, ::2]).permute(2, 0, 1)[None] / 127.5 - 1
    z = vae.post_quant_conv(vae.encode(picture).latent_dist.mode())
    exact = vae.decoder(z)
    decoder, z = vae.decoder.bfloat16(), z.bfloat16()
    sides = {"plain": decoder, "restated": torch.compile(decoder, backend=restating)}
    for name, side in sides.items():
        error = (side(z).float() - exact).square().mean()
        print(f"{name} bfloat16 is {10 * torch.log10(4 / error):.2f} dB from float32")


if __name__ == "__main__":
    main()
