"""Five chained 3x3 "same" NHWC convolutions, launched directly and as a CUDA graph."""

from __future__ import annotations

import functools
import statistics
from pathlib import Path
from typing import Annotated, Any

import cupy
import numpy as np
import typer

from cudnn_select import Conv2d
from cudnn_select.cli.plot import new_figure
from cudnn_select.cli.trace import write_trace
from cudnn_select.runtime.arrays import numpy_dtype
from cudnn_select.runtime.context import current_context
from cudnn_select.text import format_time
from cudnn_select.tuning.search import timer

DEPTH = 5
Positive = Annotated[int, typer.Argument(min=1)]


def rings(batch: int, size: int, features: int) -> Any:
    """A picture whose structure can still be seen after five random filters."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    image = np.sign(np.sin(np.hypot(x, y)[..., None] * np.linspace(6, 12, features)))
    return np.broadcast_to(image, (batch, size, size, features))


def main(
    batch: Positive,
    size: Positive,
    features: Positive,
    dtype: str = "float16",
    output: Annotated[Path, typer.Option(help="The folder for the trace and the image.")] = Path(),
) -> None:
    output.mkdir(parents=True, exist_ok=True)
    figure, kind = new_figure(output / "conv_stack.png", 5, 4.5), numpy_dtype(dtype)
    shape, scale = (DEPTH, features, 3, 3, features), (9 * features) ** -0.5
    weights = [
        cupy.asarray(w.astype(kind)) for w in np.random.default_rng(0).normal(0, scale, shape)
    ]
    images = [cupy.asarray(np.ascontiguousarray(rings(batch, size, features), kind))]
    images += [cupy.empty_like(images[0]) for _ in weights]
    conv = Conv2d(padding="same", layout="NHWC")
    layers = [
        functools.partial(conv, images[i], w, out=images[i + 1]) for i, w in enumerate(weights)
    ]

    def stack() -> None:
        for layer in layers:
            layer()

    with cupy.cuda.Stream() as stream:
        stack()
        direct = images[-1].get()
        stream.begin_capture()
        stack()
        graph = stream.end_capture()
        images[-1].fill(0)
        graph.launch()
        np.testing.assert_allclose(images[-1].get().astype(float), direct.astype(float), atol=0.05)
        runs = timer.compare({"direct": stack, "graph": graph.launch}, 20)
        each = timer.compare({f"layer {i + 1}": layer for i, layer in enumerate(layers)}, 3)

    print(f"{current_context().hardware.name}, {dtype}, {conv.choice().name}")
    for name, timed in runs.items():
        device, host = map(statistics.mean, zip(*(run.timing for run in timed), strict=True))
        print(f"{name:6} mean {format_time(device)} on the device, {format_time(host)} on the host")
    lanes = (("stack", runs), ("single layers", each))
    events = ((lane, name, run) for lane, found in lanes for name in found for run in found[name])
    write_trace(output / "conv_stack.json", events)
    axes = figure.subplots()
    figure.colorbar(axes.imshow(direct[0, :, :, 0].astype(np.float32), cmap="gray"))
    axes.set_title("output channel 0")
    figure.savefig(output / "conv_stack.png")
    print(f"wrote conv_stack.json and conv_stack.png in {output.absolute()}")


if __name__ == "__main__":
    typer.run(main)
