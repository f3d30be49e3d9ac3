"""From a problem to the plan that runs it.

`modes.py` has a layer's `Tuner`, which makes a `Plan` (`plan.py`) in the way that `algo.py` names:
by `timed.py`, by `untimed.py`, or later by `adaptive.py`. Each of those hands candidates to a
`Selector`, which takes the first that fits and passes `checking/`. `search/` times candidates into
a `Ranking`, and `cache.py` keeps that in the files of `store/`.
"""
