"""Speeds up a PyTorch model whose first and last layers have few channels."""

import torch
from torch import nn

from cudnn_select.interop.torch import accelerate, report

model = nn.Sequential(nn.Conv2d(1, 32, 9, padding=4), nn.ReLU(), nn.Conv2d(32, 1, 5, padding=2))
model = model.cuda().half()
images = torch.randn(16, 1, 256, 256, device="cuda", dtype=torch.float16)
expected = model(images)

accelerate(model)
model(images)  # both sides are measured as the first call returns
result = model(images)
result.float().square().mean().backward()
print(report(model))
torch.testing.assert_close(result, expected, atol=1e-2, rtol=1e-2)
