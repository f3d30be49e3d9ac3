"""What `signal` and `ndimage` share.

A separable function states a `Pipeline` (`pipeline.py`), which `running.py` runs fused
(`separable.py`, `tiles.py`) or as one pass a stage. Any single pass is a `Job` (`job.py`), made by
`windows.py` or `crops.py`. `filter.py` launches either kind, and `calls.py` remembers the way.
"""
