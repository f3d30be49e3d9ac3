"""The decoders of diffusers that `models.py` times, with random weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

_WAN = {
    "2.1": {"dim": 96, "z_dim": 16},
    "2.2": {"dim": 256, "z_dim": 48, "out_channels": 12, "is_residual": True},
}


def flux() -> Any:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(16, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), 2)


class MidClipResample(nn.Module):
    """What `WanResample` does once it has a history.

    Its own method compares a tensor with a string, which breaks the graph on both compiled sides.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.time_conv, self.resample = getattr(original, "time_conv", None), original.resample

    def forward(self, x: Tensor, feat_cache: list[Tensor], feat_idx: list[int]) -> Tensor:
        batch, channels, _, height, width = x.shape
        if self.time_conv:
            history = feat_cache[feat_idx[0]]
            feat_cache[feat_idx[0]] = torch.cat([history, x], 2)[:, :, -2:].clone()
            feat_idx[0] += 1
            x = torch.stack(self.time_conv(x, history).chunk(2, 1), 3).flatten(2, 3)
        pictures: Tensor = self.resample(x.transpose(1, 2).reshape(-1, channels, height, width))
        return pictures.view(batch, -1, *pictures.shape[1:]).transpose(1, 2)


class WanStep(nn.Module):
    """One latent frame in mid-clip, which reads a history and leaves the next."""

    def __init__(self, version: str) -> None:
        from diffusers.models.autoencoders import autoencoder_kl_wan as wan

        super().__init__()
        self.decoder = wan.WanDecoder3d(
            num_res_blocks=1, temperal_upsample=[True, True, False], **_WAN[version]
        )
        self.history: list[Any] = [None] * 64
        self.next_history = self.history

    def prime(self, z: Tensor) -> None:
        """Decode the clip's first frames."""
        from diffusers.models.autoencoders import autoencoder_kl_wan as wan

        with torch.no_grad():
            for frame in range(3):
                self.decoder(z, feat_cache=self.history, feat_idx=[0], first_chunk=not frame)
        for parent in list(self.decoder.modules()):
            for name, child in parent.named_children():
                if isinstance(child, wan.WanResample):
                    setattr(parent, name, MidClipResample(child))

    def forward(self, z: Tensor) -> Tensor:
        history = list(self.history)
        frames: Tensor = self.decoder(z, feat_cache=history, feat_idx=[0])
        self.next_history = history
        return frames
