"""What queueing one forward call costs the CPU, allocation included, beside PyTorch."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import cupy
import torch
from torch.utils.dlpack import from_dlpack

from cudnn_select import Cache, Conv2d
from cudnn_select.interop.torch import conv2d

CALLS, ROUNDS = 100, 15
LAYERS = {  # x and w, channels last, and the stride
    "1x8x8x8, 3x3": ((1, 8, 8, 8), (8, 3, 3, 8), 1),
    "1x64x56x56, 3x3": ((1, 56, 56, 64), (64, 3, 3, 64), 1),
    "64x256x14x14, 3x3": ((64, 14, 14, 256), (256, 3, 3, 256), 1),
    "alexnet_conv1": ((128, 227, 227, 3), (96, 11, 11, 3), 4),
}


def seconds_a_call(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS


def measure(x_shape: tuple[int, ...], w_shape: tuple[int, ...], stride: int) -> list[float]:
    x, w = (cupy.random.random(shape).astype("float16") for shape in (x_shape, w_shape))
    tx, tw = (from_dlpack(array).permute(0, 3, 1, 2) for array in (x, w))
    conv = Conv2d(stride=stride, layout="NHWC", cache=Cache(None))
    room = cupy.random.random(w.size + 8 * CALLS * ROUNDS).astype("float16")
    fresh = iter([room[8 * i :][: w.size].reshape(w_shape) for i in range(CALLS * ROUNDS)])
    same, same_tensor = itertools.repeat(w), itertools.repeat(tw)
    calls = [
        lambda: torch.nn.functional.conv2d(tx, next(same_tensor), None, stride),
        lambda: conv(x, next(same)),
        lambda: conv(x, next(fresh)),
        lambda: conv2d(tx, next(same_tensor), None, stride),
    ]
    rounds = [list(map(seconds_a_call, calls)) for _ in range(ROUNDS)]
    return [statistics.median(column[1:]) for column in zip(*rounds, strict=True)]


def tensor_maps() -> None:
    """The dense kernel beside a plan of cuDNN's. Where addresses change, all three do."""
    shapes = (1, 56, 56, 64), (64, 3, 3, 64), (1, 54, 54, 64)
    rooms = [cupy.zeros(prod(shape) + 8 * CALLS * ROUNDS, "float16") for shape in shapes]
    fresh = [
        [room[8 * i :][: prod(s)].reshape(s) for room, s in zip(rooms, shapes, strict=True)]
        for i in range(CALLS * ROUNDS)
    ]

    def calls(algo: str, sets: Iterator[list[Any]]) -> Callable[[], object]:
        conv = Conv2d(layout="NHWC", algo=algo, cache=Cache(None))

        def call() -> object:
            x, w, out = next(sets)
            return conv(x, w, out=out)

        return call

    ways = {
        f"{algo}, addresses that {name}": calls(algo, sets)
        for algo in ("heuristic", "dense16x8n64d64")
        for name, sets in (("recur", itertools.repeat(fresh[0])), ("never do", iter(fresh)))
    }
    rounds = [list(map(seconds_a_call, ways.values())) for _ in range(ROUNDS)]
    for name, column in zip(ways, zip(*rounds, strict=True), strict=True):
        print(f"{name:42} {statistics.median(column[1:]) * 1e6:5.1f} us")


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    print(
        f"{torch.cuda.get_device_name()}: PyTorch; addresses that recur; that never do; our conv2d"
    )
    for name, layer in LAYERS.items():
        theirs, *ours = measure(*layer)
        cells = (f"{each * 1e6:5.1f} us ({each / theirs:.2f})" for each in ours)
        print(f"{name:18} {theirs * 1e6:5.1f} us", *cells, sep="  ")
    if torch.cuda.get_device_capability() == (9, 0):
        tensor_maps()
