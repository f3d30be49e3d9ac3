"""`accelerate` and the six functions.

`models.py` puts a `Hook` (`hooks.py`) on each module, by the means of `mode.py` and `patches.py`.
Each kind of call gets a `Route` (`routes.py`), which at best is one autograd node (`fused.py`).
"""
