"""The back end for torch.compile: Inductor, with the convolutions that we win replaced."""
