"""The three passes in NumPy float64, written from the definition. Axes are (N, C, *space)."""

import math
from types import SimpleNamespace

import numpy as np

from cudnn_select.activations import argument
from cudnn_select.fusion import Accumulate, Bias, Factor, Fusion, Residual, Scale, Unrounded
from cudnn_select.problem import OPERANDS
from cudnn_select.runtime.arrays import numpy_dtype

TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "tf32": 3e-3, "float16": 5e-3, "bfloat16": 3e-2}
TOLERANCE |= {"complex64": 1e-4, "complex128": 1e-10}


def exactly(array):
    return np.array(array, complex if np.iscomplexobj(array) else float, order="C")


def flags(p):
    """A layer's epilogue in a few words, as `having` takes them."""
    kinds = {"bias": Bias, "scaled": Scale, "accumulates": Accumulate, "residual": Residual}
    kinds |= {"wide": Unrounded, "variable": Factor}
    stated = {name: kind in p.fusion for name, kind in kinds.items()}
    return SimpleNamespace(
        **stated, activation=p.fusion.activation.name, wide_bias=p.bias_dtype != p.dtype
    )


def having(p, **changes):
    """The problem with other fields or `flags`, and with typical numbers."""
    stated = {name: changes.pop(name, value) for name, value in vars(flags(p)).items()}
    scaled, accumulates = stated.pop("scaled"), stated.pop("accumulates")
    if stated.pop("variable"):
        stated["factor"] = Factor("float32", "float32" if accumulates else "")
    stated["activation"] = argument(stated["activation"], 0.25)
    fusion = Fusion.of(0.75 if scaled else 1, 0.5 if accumulates else 0, **stated)
    return p.replace(**{"fusion": fusion} | changes)


def scalars_of(p):
    return p.fusion.alpha, p.fusion.beta


def convolve(problem, a, b):
    """The pass's result from its two inputs in argument order."""
    p = problem
    first, second, written = OPERANDS[p.pass_]
    given = {first: a, second: b, written: np.zeros(p.shape(written), exactly(a).dtype)}
    x, w, y = (exactly(given[role]) for role in "xwy")
    w = w.conj() if p.conjugated else w
    padded = np.pad(x, [(0, 0), (0, 0), *((lo, max(hi, 0)) for lo, hi in p.padding)])
    padded = padded.reshape(p.n, p.groups, p.c // p.groups, *padded.shape[2:])
    gw = w.reshape(p.groups, p.k // p.groups, *w.shape[1:])
    gy = y.reshape(p.n, p.groups, p.k // p.groups, *y.shape[2:])
    exists = np.pad(np.ones(p.size, bool), [(lo, max(hi, 0)) for lo, hi in p.padding])
    space = "def"[: p.rank]
    for tap in np.ndindex(*p.kernel):
        axes = zip(tap, p.dilation, p.stride, p.out_size, strict=True)
        window = (..., *(slice(r * d, r * d + (o - 1) * s + 1, s) for r, d, s, o in axes))
        at = (..., *(-1 - r if p.mirrored else r for r in tap))
        if written == "y":
            gy += np.einsum(f"ngc{space},gkc->ngk{space}", padded[window], gw[at])
        elif written == "x":
            padded[window] += np.einsum(f"ngk{space},gkc->ngc{space}", gy, gw[at].conj())
        else:
            terms = np.where(exists[window], gy, 0) if p.cropped else gy
            gw[at] = np.einsum(f"ngc{space},ngk{space}->gkc", padded[window].conj(), terms)
    inside = (slice(lo, lo + size) for (lo, _), size in zip(p.padding, p.size, strict=True))
    return {
        "y": y,
        "w": w.conj() if p.conjugated else w,
        "x": padded[(..., *inside)].reshape(x.shape),
    }[written]


def activated(x, activation):
    if isinstance(activation, tuple):
        return np.maximum(x, 0) + activation[1] * np.minimum(x, 0)
    with np.errstate(over="ignore", invalid="ignore"):
        return {
            None: lambda: x,
            "relu": lambda: np.maximum(x, 0),
            "relu6": lambda: np.minimum(np.maximum(x, 0), 6),
            "silu": lambda: x / (1 + np.exp(-x)),
            "gelu": lambda: x * np.vectorize(math.erfc, otypes=[float])(-x / 2**0.5) / 2,
            "tanh": lambda: np.tanh(x),
            "sigmoid": lambda: 1 / (1 + np.exp(-x)),
        }[activation]()


def blended(problem, a, b, bias, old, alpha, beta):
    result = convolve(problem, a, b)
    if bias is not None:
        result = result + exactly(bias).reshape(-1, *[1] * problem.rank)
    return alpha * result + (beta * exactly(old) if beta else 0)


def random_array(shape, dtype, seed=0):
    uniform = np.random.default_rng(seed).uniform
    values = uniform(-1, 1, shape)
    return (values + 1j * uniform(-1, 1, shape) if "complex" in dtype else values).astype(
        numpy_dtype(dtype)
    )


def random_operands(problem):
    """The two inputs, the bias or None, and the output's old values: NaN if never read."""
    roles = enumerate(OPERANDS[problem.pass_])
    a, b, old = (random_array(problem.shape(r), problem.dtype_of(r), seed) for seed, r in roles)
    bias = random_array(old.shape[1], problem.bias_dtype, 3) if flags(problem).bias else None
    return a, b, bias, old if flags(problem).accumulates else np.full_like(old, np.nan)


def assert_close(actual, expected, dtype):
    """Relative L2 error. A floor keeps a few outputs that happen to cancel from deciding it."""
    actual = exactly(actual.get() if hasattr(actual, "get") else actual)
    assert actual.shape == expected.shape
    floor = 1.0 if expected.size < 32 else 1e-30
    error = np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), floor)
    assert error < TOLERANCE[dtype]
