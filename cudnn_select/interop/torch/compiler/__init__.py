"""The back end for torch.compile: Inductor, with the convolutions that we win replaced.

`backend.py` finds a graph's `sites.py` and their `tails.py`, `plan.py` decides which are ours, and
`rewrite.py` replaces those. Compiled code calls `launches.py`. `records.py` keeps the decisions.
"""
