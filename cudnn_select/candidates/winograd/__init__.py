"""Winograd's transform for wide layers, with float16 between its steps.

`slabs.py` cuts a pass into tiles and slabs, and `steps.py` launches the kernels around the
products. Those are cuBLAS's for the solver in `solver.py`, and any solver's for its rewrite.
`tiles.cuh` says how the kernels keep each result right.
"""
