"""One full convolution stated two ways, under the heuristic and under timed selection.

A full convolution is a forward pass padded by the kernel less one. It is also the backward-data
pass of the valid cross-correlation that would lead from its result back to its input's shape.
"""

from __future__ import annotations

import functools
from typing import Annotated, Any

import cupy
import numpy as np
import typer

from cudnn_select import Cache, Conv2d
from cudnn_select.dtypes import tolerance
from cudnn_select.runtime.context import current_context
from cudnn_select.text import aligned, format_time
from cudnn_select.tuning.search import timer


def main(allow_tf32: Annotated[bool, typer.Option(help="Let float32 use TF32.")] = False) -> None:
    generator = np.random.default_rng(0)
    x = cupy.asarray(generator.standard_normal((64, 32, 108, 75), np.float32))
    w = cupy.asarray(generator.standard_normal((1, 32, 8, 6), np.float32))
    swapped = cupy.ascontiguousarray(w.swapaxes(0, 1))
    print(f"{current_context().hardware.name}, float32, TF32 {'allowed' if allow_tf32 else 'off'}")
    rows, ratios = [("selection", "stated as", "device", "host", "choice")], []
    for algo in ("heuristic", "timed"):
        options: dict[str, Any] = {"algo": algo, "allow_tf32": allow_tf32, "cache": Cache(None)}
        full, valid = Conv2d(padding="full", mode="convolution", **options), Conv2d(**options)
        shape = full.output_shape(x.shape, w.shape)
        calls = {
            "forward": functools.partial(full, x, w),
            "backward_data": functools.partial(valid.backward_data, x, swapped, shape),
        }
        first, second = (call().get() for call in calls.values())
        difference = np.linalg.norm(first - second) / np.linalg.norm(first)
        if not difference < tolerance("float32", allow_tf32):
            raise SystemExit(f"the two statements differ by {difference:.1e} under {algo!r}")
        timings = {pass_: timer.median(runs) for pass_, runs in timer.compare(calls).items()}
        for (pass_, timing), conv in zip(timings.items(), (full, valid), strict=True):
            times = format_time(timing.device), format_time(timing.host)
            rows.append((algo, pass_, *times, conv.choice(pass_).name))
        faster, slower = sorted(timing.device for timing in timings.values())
        ratios.append(
            f"{algo}: they agree to {difference:.0e}; the slower takes {slower / faster:.2f}x"
        )
    print(aligned(rows, "<<>><"), *ratios, sep="\n")


if __name__ == "__main__":
    typer.run(main)
