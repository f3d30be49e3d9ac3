"""The whole models that `models.py` times. Weights are random, so nothing is downloaded."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from decoders import WanStep, flux
from torch import Tensor, nn


class Job(NamedTuple):
    """Training is in float16 autocast and inference in `dtype`, unless it is `in_float32`."""

    build: Callable[[], Any]
    shape: tuple[int, ...]
    trains: bool
    in_float32: bool = False
    dtype: torch.dtype = torch.float16


def convnext() -> Any:
    import timm

    # At the usual layer scale of 1e-6, a wrong gradient within a block would not show.
    return timm.create_model("convnext_tiny", ls_init_value=0.1)


def nf_resnet() -> Any:
    """Its layers standardise their weights, and call `F.conv2d` themselves."""
    import timm

    return timm.create_model("nf_resnet26")


def torchvision_model(name: str) -> Any:
    import torchvision

    return torchvision.models.get_model(name)


def folded_resnet() -> Any:
    from torch.fx.experimental.optimization import fuse

    return fuse(torchvision_model("resnet50").eval())


def dncnn() -> nn.Module:
    widths = [1, *[64] * 16, 1]
    convs = [nn.Conv2d(c, k, 3, padding=1) for c, k in itertools.pairwise(widths)]
    for conv in convs:
        nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(
        *(layer for conv in convs[:-1] for layer in (conv, nn.ReLU(True))), convs[-1]
    )


def hifigan() -> Any:
    import transformers

    model: Any = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())  # type: ignore[no-untyped-call,unused-ignore]
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()  # its own leave next to no signal
    return model


def wav2vec2_encoder() -> Any:
    from transformers.models.wav2vec2 import modeling_wav2vec2 as wav2vec2

    return wav2vec2.Wav2Vec2FeatureEncoder(wav2vec2.Wav2Vec2Config())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)  # type: ignore[no-any-return, no-untyped-call]


def edsr() -> nn.Module:
    """The baseline: 16 blocks of 64 channels, enlarging twice."""

    def conv(c: int = 64, k: int = 64) -> nn.Module:
        return nn.Conv2d(c, k, 3, padding=1)

    body = Residual(*(Residual(conv(), nn.ReLU(True), conv()) for _ in range(16)), conv())
    return nn.Sequential(conv(3), body, conv(k=256), nn.PixelShuffle(2), conv(k=3))


class DenseBlock(nn.Module):
    """Real-ESRGAN's: 64 channels that grow by 32."""

    def __init__(self) -> None:
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(64 + 32 * i, 32, 3, padding=1) for i in range(4))
        self.last = nn.Conv2d(192, 64, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for conv in self.growing:
            joined = torch.cat(parts, 1) if len(parts) > 1 else x
            parts.append(F.leaky_relu(conv(joined), 0.2, inplace=True))
        return self.last(torch.cat(parts, 1)) * 0.2 + x  # type: ignore[no-any-return]


def esrgan() -> nn.Module:
    return nn.Sequential(*(DenseBlock() for _ in range(4)))


def detector() -> nn.Module:
    import timm

    model = timm.create_model("cspdarknet53", act_layer="silu")
    return nn.Sequential(model.stem, model.stages)


def nnunet() -> Any:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[32, 64, 128, 256])


def segresnet() -> Any:
    from monai.networks.nets import SegResNet

    return SegResNet(in_channels=4, out_channels=3, init_filters=16)


class MambaBlock(nn.Module):
    """Mamba's block without its scan, which is a kernel of its own."""

    def __init__(self, width: int = 768) -> None:
        super().__init__()
        self.norm, self.widen = nn.LayerNorm(width), nn.Linear(width, 4 * width, bias=False)
        self.conv = nn.Conv1d(2 * width, 2 * width, 4, padding=3, groups=2 * width)
        self.narrow = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mixed, gate = self.widen(self.norm(x)).transpose(1, 2).chunk(2, dim=1)
        mixed = F.silu(self.conv(mixed)[..., : x.shape[1]])
        return x + self.narrow((mixed * F.silu(gate)).transpose(1, 2))  # type: ignore[no-any-return]


class Ssim(nn.Module):
    """The loss map between its input and an image that is being fitted to it."""

    window: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.image = nn.Parameter(torch.rand(shape))
        line = torch.softmax(-((torch.arange(11.0) - 5) ** 2) / (2 * 1.5**2), 0)
        self.register_buffer("window", torch.outer(line, line).repeat(shape[1], 1, 1, 1))

    def forward(self, y: Tensor) -> Tensor:
        x = self.image
        mx, my, xx, yy, xy = (
            F.conv2d(each, self.window, padding=5, groups=x.shape[1])
            for each in (x, y, x * x, y * y, x * y)
        )
        above = (2 * mx * my + 1e-4) * (2 * (xy - mx * my) + 9e-4)
        return 1 - above / ((mx * mx + my * my + 1e-4) * (xx - mx * mx + yy - my * my + 9e-4))


class Unet3d(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(c: int, k: int) -> nn.Module:
            layers = [
                (nn.Conv3d(n, k, 3, padding=1), nn.BatchNorm3d(k), nn.ReLU(True)) for n in (c, k)
            ]
            return nn.Sequential(*layers[0], *layers[1])

        self.down = nn.ModuleList([block(1, 16), block(16, 32), block(32, 64)])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(2 * k, k, 2, 2) for k in (32, 16))
        self.up = nn.ModuleList(block(2 * k, k) for k in (32, 16))
        self.head = nn.Conv3d(16, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped = [self.down[0](x)]
        for block in list(self.down)[1:]:
            skipped.append(block(F.max_pool3d(skipped[-1], 2)))
        x = skipped.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), grow(x)], 1))
        return self.head(x)  # type: ignore[no-any-return]


def restoration() -> nn.Module:
    layers = nn.Conv2d(1, 64, 9, padding=4), nn.ReLU(), nn.Conv2d(64, 32, 5, padding=2), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(32, 1, 5, padding=2))


_IMAGES = 8, 3, 512, 512

#: Decoders, segmentation, restoration and detection. The first geometric mean is over these.
MAIN = {
    "flux": Job(flux, (1, 16, 128, 128), False, dtype=torch.bfloat16),
    "wan21": Job(lambda: WanStep("2.1"), (1, 16, 1, 60, 104), False, dtype=torch.bfloat16),
    "wan22": Job(lambda: WanStep("2.2"), (1, 48, 1, 44, 80), False, dtype=torch.bfloat16),
    "nnunet": Job(nnunet, (2, 1, 128, 128, 128), True),
    "esrgan": Job(esrgan, (1, 64, 540, 960), False),
    "detector": Job(detector, (8, 3, 640, 640), False),
    "resnet50": Job(lambda: torchvision_model("resnet50"), (64, 3, 224, 224), True),
}
#: Models with thin, depthwise or 1-D layers, or with epilogues to fuse. The second is over these.
OTHERS = {
    "convnext_t": Job(convnext, (64, 3, 224, 224), True),
    "dncnn_inference": Job(dncnn, (8, 1, 256, 256), False),
    "dncnn": Job(dncnn, (8, 1, 256, 256), True),
    "resnet50_folded": Job(folded_resnet, (64, 3, 224, 224), False),
    "hifigan": Job(hifigan, (8, 400, 80), False),
    "edsr": Job(edsr, (16, 3, 128, 128), True),
    "mamba_block": Job(MambaBlock, (8, 2048, 768), True),
    "unet3d": Job(Unet3d, (2, 1, 96, 96, 96), True),
}
JOBS = (
    MAIN
    | OTHERS
    | {
        "segresnet": Job(segresnet, (1, 4, 128, 128, 128), True),
        "segresnet_batch2": Job(segresnet, (2, 4, 128, 128, 128), True),
        "ssim": Job(lambda: Ssim(_IMAGES), _IMAGES, True, in_float32=True),
        "alexnet": Job(lambda: torchvision_model("alexnet").eval(), (128, 3, 224, 224), True),
        "nf_resnet26": Job(nf_resnet, (32, 3, 224, 224), True),
        "restoration": Job(restoration, (16, 1, 256, 256), True),
        "resnet50_inference": Job(lambda: torchvision_model("resnet50"), (64, 3, 224, 224), False),
        "resnet50_batch1": Job(lambda: torchvision_model("resnet50"), (1, 3, 224, 224), False),
        "wav2vec2_encoder": Job(wav2vec2_encoder, (8, 160000), False),
    }
)
