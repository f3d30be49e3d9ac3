"""The ways to run a problem.

A candidate is any rewrites and a solver; `kind.py` says what each must tell of itself, and
`registry.py` lists them. The solvers are `cudnn/`, `gemm.py`, `fft/` and our kernels in `direct/`,
and the rewrites are in `rewrites/`. `lowering.py` makes a candidate's program, with the repair step
of `repairing.py`. `families.py` groups candidates for a search, and `guess.py` orders them by the
times of `estimate.py` when nothing may be timed.
"""
