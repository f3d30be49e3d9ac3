"""The rewrites' copy kernels beside a plain device copy of the same bytes."""

from __future__ import annotations

import functools
import statistics

import cupy

from cudnn_select.candidates import registry
from cudnn_select.candidates.rewrites.recipe import Copy
from cudnn_select.program.executable import Executable
from cudnn_select.program.steps import Kernel, Program
from cudnn_select.runtime import memory
from cudnn_select.runtime.context import current_context
from cudnn_select.tuning.checking import scratch
from cudnn_select.tuning.search import timer
from cudnn_select.workloads import load

CASES = {
    "full_conv_k1": "fold4x8",
    "alexnet_conv1": "fold1x1",
    "speech_conv2": "fold1x2",
    "vit_patch": "fold1x1",
    "few_channels": "fold4x4",
    "to_rgb": "fold2x4",
    "yolo_head": "fold1x1",
    "blur15": "fold8x8",
    "unet3d_conv2": "fold1x1x2",
    "stem": "fold1x2",
    "c64h56k256r1s1": "transpose",
    "c256h56k512r1s2": "subsample",
}
SMALLEST = 2**22  # bytes; below this a copy is all launch overhead


def _writes_the_result(step: Copy) -> bool:
    return step.source.tensor.endswith("'")


def seconds_beside_a_copy(step: Copy, plain: int, folded: int) -> tuple[float, float]:
    """The kernel's time, and that of a device copy that moves as many bytes."""
    size, stream = max(plain, folded), current_context().stream
    source, target = (memory.allocate(size, "a copy") for _ in range(2))
    scratch.fill(source.ptr, "float16", size // 2, 0, 1)
    # Subsampling reads at most every other row.
    moved = (folded + (plain if _writes_the_result(step) else min(plain, 2 * folded))) // 2
    kernel = Executable(Program((Kernel(step.kernel()),)), current_context())
    calls = {
        "kernel": functools.partial(kernel.launch, stream, (source.ptr, 0, target.ptr, 0, 0)),
        "copy": functools.partial(target.copy_from_device_async, source, moved),
    }
    runs = timer.compare(calls, 3)
    return timer.median(runs["kernel"]).device, timer.median(runs["copy"]).device


def main() -> None:
    print(f"{current_context().hardware.name}, CuPy {cupy.__version__}")
    for dtype, layout in (("float16", "NHWC"), ("float32", "NCHW")):
        layers = load.settled(
            load.read("irregular") + load.read("resnet50"), dtype=dtype, layout=layout
        )
        shares = []
        for layer in (layer for layer in layers if layer.name in CASES):
            (rewrite,), _ = registry.parse(f"{CASES[layer.name]}/gemm")
            for problem in (layer.problem("forward"), layer.problem("backward_data")):
                recipe = rewrite.apply(problem)
                for step in (step for step in recipe.steps if isinstance(step, Copy)):
                    outer, inner = (
                        (step.target, step.source)
                        if _writes_the_result(step)
                        else (step.source, step.target)
                    )
                    plain = problem.nbytes("x" if outer.tensor == "x" else "y")
                    if outer.tensor == "w" or plain < SMALLEST:
                        continue
                    ours, copy = seconds_beside_a_copy(
                        step, plain, recipe.temporaries[inner.tensor]
                    )
                    shares.append(copy / ours)
                    kernel = f"{step.kernel().source.path.stem}.{step.kernel().name}"
                    print(
                        f"{dtype} {layout} {layer.name:16}{rewrite.name:10}{outer.tensor} "
                        f"{kernel:14}v{step.kernel().source.macros[0][1]} {plain / 1e6:6.1f} MB "
                        f"{ours * 1e6:7.1f} us, copy {copy * 1e6:7.1f} us: {copy / ours:4.0%}"
                    )
        print(
            f"{dtype} {layout}: median {statistics.median(shares):.0%} of a copy's bandwidth, from "
            f"{min(shares):.0%} to {max(shares):.0%}; {sum(s >= 0.7 for s in shares)} of "
            f"{len(shares)} reach 70%\n"
        )


if __name__ == "__main__":
    main()
