"""What a new input size costs an accelerated model that has run at one size, beside PyTorch."""

from __future__ import annotations

import statistics

import torch
from models import build, seconds
from networks import JOBS

from cudnn_select.interop.torch import report

SIZES: dict[str, list[tuple[int, ...]]] = {
    "resnet50_batch1": [(1, 3, 224 + 32 * i, 256 + 24 * i) for i in range(8)],
    "wav2vec2_encoder": [(8, 100000 + 13001 * i) for i in range(8)],
}


def main() -> None:
    """`cudnn.benchmark` is off, as it is for anyone whose sizes change."""
    print(torch.cuda.get_device_name())
    for job, shapes in SIZES.items():
        sides, times = build(JOBS[job], ["eager", "accelerate"]), []
        for side in sides.values():
            side.first_step()
        for shape in shapes:
            x = torch.rand(shape, device="cuda", dtype=torch.float16)
            for side in sides.values():
                side.x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
            times.append([seconds(side.step) for side in sides.values()])
        rows = [line.split(None, 1)[1] for line in report(sides["accelerate"].model).splitlines()]
        problems = len({row for row in rows if " ours " in row and "borrowed" in row}) / len(shapes)
        theirs, ours = (1e3 * statistics.median(column) for column in zip(*times, strict=True))
        peaks = [side.figures["peak"] / 2**20 for side in sides.values()]
        print(
            f"{job}: a new size takes {ours:.1f} ms (PyTorch {theirs:.1f}), which adds "
            f"{(ours - theirs) / max(1, problems):.1f} ms for each of our {problems:.0f} problems; "
            f"the first step's peak is {peaks[1]:.0f} MiB (PyTorch {peaks[0]:.0f})"
        )


if __name__ == "__main__":
    main()
