"""A two-layer network on CuPy alone learns to undo a blur."""

import cupy as cp
import numpy as np

from cudnn_select import Conv2d

random = np.random.default_rng(0)
conv = Conv2d(padding="same", time_budget=0.1)


def normal(scale: float, *shape: int) -> cp.ndarray:
    return cp.asarray(random.normal(0, scale, shape), cp.float32)


sharp = normal(1, 16, 1, 32, 32)
taps = cp.asarray([0.15, 0.7, 0.15], cp.float32)
blurred = conv(sharp, (taps[:, None] * taps)[None, None])
w1, b1, w2 = normal(0.3, 16, 1, 3, 3), normal(0.1, 16), normal(0.1, 1, 16, 3, 3)

rate, losses = 0.05, []
for _ in range(200):
    hidden = cp.maximum(conv(blurred, w1, b1), 0)
    error = conv(hidden, w2) - sharp
    losses.append(float((error.get() ** 2).mean()))

    d_output = error * (2 / error.size)
    d_hidden = conv.backward_data(d_output, w2, hidden.shape) * (hidden > 0)
    # alpha and beta turn each gradient into a step of descent, in place.
    conv.backward_filter(hidden, d_output, w2.shape, out=w2, alpha=-rate, beta=1)
    conv.backward_filter(blurred, d_hidden, w1.shape, out=w1, alpha=-rate, beta=1)
    conv.backward_bias(d_hidden, out=b1, alpha=-rate, beta=1)

print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 5
