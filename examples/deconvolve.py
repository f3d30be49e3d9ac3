"""Richardson-Lucy deconvolution of a 3-D stack. To run it on cupyx, change one import."""

import time
from typing import Any

import cupy as cp

from cudnn_select.interop.signal import fftconvolve  # or: from cupyx.scipy.signal import ...


def deconvolve(image: Any, psf: Any, steps: int) -> Any:
    estimate, mirrored = cp.full_like(image, image.mean()), psf[::-1, ::-1, ::-1].copy()
    for _ in range(steps):
        ratio = image / (fftconvolve(estimate, psf, mode="same") + 1e-6)
        estimate *= fftconvolve(ratio, mirrored, mode="same")
    return estimate


cp.random.seed(0)
beads = (cp.random.random((64, 256, 256)) < 1e-4).astype("float32") + 1e-3
z, y, x = cp.ogrid[-15:16, -15:16, -15:16]
psf = cp.exp(-(z**2) / 32 - (y**2 + x**2) / 8).astype("float32")
psf /= psf.sum()
image = fftconvolve(beads, psf, mode="same")

deconvolve(image, psf, 2).get()  # loads the kernels
began = time.perf_counter()
peak = float(deconvolve(image, psf, 100).max())
seconds = time.perf_counter() - began
print(
    f"100 steps in {seconds:.3f} s sharpen the brightest bead from {image.max():.4f} to {peak:.4f}"
)
