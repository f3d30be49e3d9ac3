"""``scipy.signal`` on CuPy arrays. The convolutions are ours, and every other name is cupyx's.

Each of ours takes SciPy's arguments, and then the layers' policy arguments as keywords. `algo`
defaults to "adaptive". An FFT competes only where SciPy might take one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import ArgumentError
from ..geometry import one_of
from ..runtime.arrays import Array
from ..runtime.foreign import Loan
from ..tuning.modes import Tuner
from .filtering.arguments import axes_of, number
from .filtering.calls import Run, cupyx, on_gpu, passed_on, planned
from .filtering.crops import crop_of
from .filtering.filter import filter_for, tuner_for
from .filtering.job import FLOATING, WHOLE, Job

OURS = "convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve"

_MODES = "full", "same", "valid"
_BORDERS = {"fill": "constant", "wrap": "wrap", "symm": "reflect"}
_BORDERS |= {"pad": "constant", "circular": "wrap", "symmetric": "reflect"}
_TRANSFORMING = "fftconvolve", "oaconvolve"
_SUMMED_AS = {"float16": "float32", "bool": "float64"}
_FEWEST_TAPS_TO_ROUND = 1024
_SAFE_TO_ROUND = 2**46  # the largest sum, so that an FFT in float64 is far within a half of it


def __getattr__(name: str) -> Any:
    return passed_on("signal", OURS, name)


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))


def _result_dtype(name: str, a: Array, b: Array) -> str | None:
    """None if we cannot give exactly SciPy's values."""
    dtypes = a.dtype, b.dtype
    if name in _TRANSFORMING:
        each = [dtype if dtype.kind in "fc" else "float64" for dtype in dtypes]
        return np.result_type(*each, "float32").name
    result = np.result_type(*dtypes).name
    sums_fit = max(dtype.itemsize for dtype in dtypes) <= 2 and min(a.size, b.size) < 2**21
    return result if result in (*FLOATING, *_SUMMED_AS) or (result in WHOLE and sums_fit) else None


def _summed_as(result: str, a: Array, b: Array, takes_transforms: bool) -> str:
    """The dtype of the job's result. An FFT gives the same integers, once they are rounded."""
    if result not in WHOLE:
        return _SUMMED_AS.get(result, result)
    taps = min(a.size, b.size)
    is_safe = taps * 256 ** (a.itemsize + b.itemsize) <= _SAFE_TO_ROUND
    return "float64" if takes_transforms and is_safe and taps >= _FEWEST_TAPS_TO_ROUND else result


def _tuner(name: str, is_direct: bool, policy: dict[str, Any]) -> Tuner:
    """Transforms compete where SciPy may take one, unless the caller asks for direct sums."""
    asks_for_sums = policy.get("strict_nan") or not policy.get("allow_transforms", True)
    return tuner_for(
        policy,
        allow_transforms=not (is_direct or asks_for_sums),
        strict_nan=bool(name not in _TRANSFORMING or asks_for_sums),
    )


def _plan(
    a: Array, b: Array, name: str, mode: Any, more: dict[str, Any], policy: dict[str, Any]
) -> Run | None:
    one_of(mode, "mode", _MODES)
    method = one_of(more.get("method", "auto"), "method", ("auto", "direct", "fft"))
    planar = name.endswith("2d")
    tuner = _tuner(name, planar or method == "direct", policy)
    border = _BORDERS[one_of(more.get("boundary", "fill"), "boundary", tuple(_BORDERS))]
    fill, correlates = number(more.get("fillvalue", 0), "fillvalue"), name.startswith("correlate")
    if a.ndim != b.ndim or (planar and a.ndim != 2):
        wanted = "two axes each" if planar else "as many axes as each other"
        raise ArgumentError(f"in1 and in2 have shapes {a.shape} and {b.shape}, but need {wanted}")
    if (result := _result_dtype(name, a, b)) is None or not (a.ndim and a.size and b.size):
        return None
    if not (axes := axes_of(more.get("axes"), a.ndim)):
        raise ArgumentError("axes must not be empty")
    if fill.imag and not result.startswith("complex"):
        raise ArgumentError(f"fillvalue {fill} does not fit the result, which is {result}")
    if name in _TRANSFORMING and all(1 in (a.shape[axis], b.shape[axis]) for axis in axes):
        result = np.result_type(a.dtype, b.dtype).name  # SciPy only multiplies them
        if result not in FLOATING:
            return None
    # They broadcast where either has one cell, and a full convolution is the same thing.
    if (name in _TRANSFORMING and mode != "same") or (name, mode) == ("convolve", "full"):
        axes = [axis for axis in axes if 1 not in (a.shape[axis], b.shape[axis])]
    elif mode == "same":  # of a kernel for each of several results, only the middle one's is kept
        axes += [axis for axis in range(a.ndim) if axis not in axes and a.shape[axis] == 1]
    border = "zeros" if mode == "valid" or (border == "constant" and not fill) else border
    part = crop_of(a.shape, b.shape, axes, mode, late=planar and correlates, free=border == "zeros")
    summed = _summed_as(result, a, b, tuner.policy.takes_transforms)
    stored = [
        each.dtype.name if each.dtype.name in (*WHOLE, *FLOATING) else summed for each in (a, b)
    ]
    image, weights = stored[::-1] if part.swapped else stored
    is_whole = result in (*WHOLE, "bool")
    fill = int(fill.real) if is_whole else fill
    stated = (image, weights, summed), part.swapped or not correlates, border, fill, part.batch
    job = Job(part.size, part.kernel, part.padding, *stated).collapsed()
    shape = tuple(part.shape[axis] for axis in part.order)
    if len(job.size) > 3 or (filter_ := filter_for(job, shape, tuner)) is None:
        return None
    moved, back = part.order != tuple(range(a.ndim)), tuple(np.argsort(part.order).tolist())

    converts = stored != [a.dtype.name, b.dtype.name]

    def run(a: Array, b: Array, _: None) -> Array:
        if converts:
            a, b = a.astype(stored[0], copy=False), b.astype(stored[1], copy=False)
        if correlates and planar and part.swapped and mode == "valid":
            a = a.conj()  # SciPy then conjugates the smaller one
        elif correlates and b.dtype.kind == "c":
            b = b.conj()
        if part.swapped:
            a, b = b[(slice(None, None, -1),) * b.ndim] if correlates else b, a
        if moved:
            found = filter_(a.transpose(part.order), b.transpose(part.order)).transpose(back)
        else:
            found = filter_(a, b)
        if summed == result:
            return found
        return (found.round().astype("int64") if is_whole else found).astype(result)

    return run


def _by_cupyx(name: str, a: Array, b: Array, mode: str, more: dict[str, Any]) -> Array:
    if more.get("axes") is not None:  # cupyx takes no list
        more["axes"] = tuple(axes_of(more["axes"], a.ndim))
    if more.get("method") == "auto":  # which cupyx has only for one axis
        more["method"] = "direct"
    theirs = cupyx("signal", name)
    if name in _TRANSFORMING:
        return theirs(a, b, mode=mode, **more)
    # cupyx refuses an image of booleans or float16, and may sum in the kernel's dtype.
    result = np.result_type(a.dtype, b.dtype).name
    a, b = (each.astype(_SUMMED_AS.get(result, result), copy=False) for each in (a, b))
    found = theirs(a, b, mode=mode, **more)
    return found > 0.5 if result == "bool" else found.astype(result, copy=False)


def _convolve(
    name: str, in1: Any, in2: Any, mode: str, policy: dict[str, Any], **more: Any
) -> Array:
    with Loan() as loan:
        a, b = on_gpu(loan, in1, "in1"), on_gpu(loan, in2, "in2", small=True)
        if run := planned(_plan, a, b, name, mode, more, policy):
            return run(a, b, None)
        return _by_cupyx(name, a, b, mode, more)


def convolve(
    in1: Array, in2: Array, mode: str = "full", method: str = "auto", **policy: Any
) -> Array:
    """``scipy.signal.convolve``. Every method keeps a NaN local, and "direct" takes no FFT."""
    return _convolve("convolve", in1, in2, mode, policy, method=method)


def correlate(
    in1: Array, in2: Array, mode: str = "full", method: str = "auto", **policy: Any
) -> Array:
    """``scipy.signal.correlate``. Every method keeps a NaN local, and "direct" takes no FFT."""
    return _convolve("correlate", in1, in2, mode, policy, method=method)


def convolve2d(
    in1: Array,
    in2: Array,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: complex = 0,
    **policy: Any,
) -> Array:
    """``scipy.signal.convolve2d``."""
    return _convolve("convolve2d", in1, in2, mode, policy, boundary=boundary, fillvalue=fillvalue)


def correlate2d(
    in1: Array,
    in2: Array,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: complex = 0,
    **policy: Any,
) -> Array:
    """``scipy.signal.correlate2d``."""
    return _convolve("correlate2d", in1, in2, mode, policy, boundary=boundary, fillvalue=fillvalue)


def fftconvolve(
    in1: Array, in2: Array, mode: str = "full", axes: Any = None, **policy: Any
) -> Array:
    """``scipy.signal.fftconvolve``, by an FFT only where that is the fastest."""
    return _convolve("fftconvolve", in1, in2, mode, policy, axes=axes)


def oaconvolve(
    in1: Array, in2: Array, mode: str = "full", axes: Any = None, **policy: Any
) -> Array:
    """``scipy.signal.oaconvolve``, by an FFT only where that is the fastest."""
    return _convolve("oaconvolve", in1, in2, mode, policy, axes=axes)
