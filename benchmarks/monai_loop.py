"""Training on the batches of MONAI's own loader, and on the same values as plain tensors."""

from __future__ import annotations

from typing import Any

import torch
from models import Side, build, race, seconds, set_up
from monai import data, transforms
from networks import JOBS

from cudnn_select.interop.torch import accelerate


def main() -> None:
    set_up()
    job = JOBS["nnunet"]
    volumes = [{"image": torch.rand(job.shape[1:])} for _ in range(job.shape[0])]
    prepare = transforms.Compose([transforms.EnsureTyped("image"), transforms.RandFlipd("image")])
    (batch,) = data.DataLoader(data.Dataset(volumes, prepare), batch_size=len(volumes))
    labelled = batch["image"].cuda()
    inputs = {type(labelled).__name__: labelled, "Tensor": labelled.as_tensor()}
    ways: dict[str, Any] = {"eager": lambda model: model, "accelerate": accelerate}
    models = {name: side.model for name, side in build(job, list(ways), ways).items()}
    for kind, x in inputs.items():
        sides = {name: Side(model, x, job) for name, model in models.items()}
        steps = {name: side.step for name, side in sides.items()}
        for step in steps.values():
            seconds(step, 5)
        results = race(steps, "wall"), race({n: s.graph() for n, s in sides.items()}, "graph")
        for way, figures in zip(("wall", "graph"), results, strict=True):
            eager, ours = (1e3 * figures[name][way] for name in ways)
            gain = figures["accelerate"][f"{way} gain"]
            print(f"{kind}, {way}: eager {eager:.1f} ms, accelerate {ours:.1f} ms, {gain:.2f}x")


if __name__ == "__main__":
    main()
