"""Dense layers on Hopper's tensor cores, with the copy engine (TMA) and wgmma.

`correlation.py` states a pass over views of its tensors, and `window.py` lays out the input that
one tile reads. `data.py` launches the kernel for forward and backward-data, and `gradient.py` that
for the filter gradient. `shapes.py` lists tiles, and `solver.py` makes them candidates.
`hopper.cuh` has the instructions.
"""
