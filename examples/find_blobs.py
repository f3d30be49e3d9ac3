"""Finds round cells in a 3-D stack, with filters of ours and of cupyx through one import."""

import cupy as cp
import numpy as np

from cudnn_select.interop import ndimage

shape, width = (64, 256, 256), 3.0
grid = np.mgrid[16:64:32, 24:256:52, 24:256:52].reshape(3, -1).T
centres = grid + np.random.default_rng(0).integers(-8, 9, grid.shape)

stack = np.zeros(shape, np.float32)
stack[tuple(centres.T)] = 40_000
cells = ndimage.gaussian_filter(cp.asarray(stack), width)  # ours
seen = cp.random.default_rng(0).poisson(cells + 200).astype(cp.uint16)

response = -ndimage.gaussian_laplace(seen, width, output=cp.float32)  # ours
peaks = response == ndimage.maximum_filter(response, 9)  # cupyx's
found = cp.argwhere(peaks & (response > response.max() / 2)).get()

misses = np.abs(found[:, None] - centres).max(2).min(0)
print(f"found {len(found)} of {len(centres)} cells, each within {misses.max()} voxels")
assert len(found) == len(centres)
assert misses.max() <= 1
