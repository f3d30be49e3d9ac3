"""Blurs a stack of images, each with its own kernel, by making the images groups of one sample."""

import cupy as cp
import numpy as np

from cudnn_select import Conv2d

count, side, radius = 8, 256, 4
offsets = np.arange(-radius, radius + 1)
taps = np.exp(-0.5 * (offsets / np.linspace(0.5, 2, count)[:, None]) ** 2)
taps /= taps.sum(axis=1, keepdims=True)
kernels = (taps[:, :, None] * taps[:, None, :]).astype(np.float32)

images = cp.zeros((count, side, side), cp.float32)
images[:, 100, 100] = 1  # one star in each

conv = Conv2d(padding="same", groups=count, mode="convolution")
blurred = conv(images[None], cp.asarray(kernels)[:, None])[0]
print(conv.choice())

around_the_star = blurred[:, 100 - radius : 101 + radius, 100 - radius : 101 + radius]
np.testing.assert_allclose(around_the_star.get(), kernels, atol=1e-5)
