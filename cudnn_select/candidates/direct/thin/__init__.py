"""Tensor-core kernels for layers with few channels on one side, on the tensors as they lie."""
