"""The convolution calls of CuPy 13's ``cupy.cudnn``, for code that was written against them.

They compute cross-correlation, overwrite their output and return None.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, NoReturn

from ..conv import LAYERS, Conv
from ..errors import ArgumentError, ArgumentTypeError
from ..geometry import one_of, per_axis
from ..lowlevel import TensorFormat, version
from ..policy import parse_size
from ..runtime.arrays import Array
from ..runtime.foreign import Loan

__all__ = [
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
    "get_max_workspace_size",
    "install",
    "set_max_workspace_size",
]

NCHW, NHWC = int(TensorFormat.NCHW), int(TensorFormat.NHWC)

_Geometry = tuple[Sequence[int], Sequence[int], Sequence[int] | None, int]
_Options = tuple[bool, bool, str, int]

_max_workspace_size = 8 * 2**20  # CuPy's default


def get_max_workspace_size() -> int:
    """The most workspace, in bytes, that these calls use."""
    return _max_workspace_size


def set_max_workspace_size(size: int) -> None:
    global _max_workspace_size
    limit = parse_size(size, "size")
    if limit is None:
        raise ArgumentTypeError("size must be a number of bytes, not None")
    _max_workspace_size = limit


@functools.lru_cache(maxsize=1024)
def _cached_layer(rank: int, transposed: bool, **arguments: Any) -> Conv:
    return LAYERS[rank, transposed](**arguments)


def _layer(
    x: Array,
    geometry: _Geometry,
    options: _Options,
    output_padding: tuple[int, ...] | None = None,
) -> Conv:
    (pad, stride, dilation, groups), rank = geometry, x.ndim - 2
    deterministic, auto_tune, tensor_core, layout = options
    return _cached_layer(
        rank,
        output_padding is not None,
        padding=per_axis(pad, "pad", rank, 0),
        stride=per_axis(stride, "stride", rank, 1),
        dilation=per_axis(1 if dilation is None else dilation, "dilation", rank, 1),
        output_padding=output_padding or 0,
        groups=groups,
        layout=TensorFormat(layout).name,
        algo="timed" if auto_tune else "heuristic",
        allow_tf32=one_of(tensor_core, "tensor_core", ("always", "auto", "never")) == "always",
        deterministic=bool(deterministic),
        workspace_limit=_max_workspace_size,
    )


def _weights(weights: Array, name: str, d_layout: int, w_layout: int) -> Array:
    """A view of the weights with their axes in the data's layout."""
    for layout, value in (("d_layout", d_layout), ("w_layout", w_layout)):
        if value not in (NCHW, NHWC):
            raise ArgumentError(f"{layout} must be {NCHW} (NCHW) or {NHWC} (NHWC), not {value!r}")
    if not 3 <= weights.ndim <= 5:
        raise ArgumentError(f"{name} has shape {weights.shape}; it needs one to three space axes")
    if d_layout == w_layout:
        return weights
    last = weights.ndim - 1
    return weights.transpose(
        0, *(*range(2, last + 1), 1) if w_layout == NCHW else (last, *range(1, last))
    )


def _flat(loan: Loan, bias: Array | None) -> Array | None:
    return None if bias is None else loan.view(bias, "b").ravel()


def convolution_forward(
    x: Array,
    W: Array,
    b: Array | None,
    y: Array,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    *,
    auto_tune: bool,
    tensor_core: str,
    d_layout: int = NCHW,
    w_layout: int = NCHW,
) -> None:
    """Write the convolution of `x` with `W`, plus `b`, into `y`."""
    with Loan() as loan:
        w = _weights(loan.view(W, "W"), "W", d_layout, w_layout)
        conv = _layer(w, (pad, stride, dilation, groups), (False, auto_tune, tensor_core, d_layout))
        conv(x, w, _flat(loan, b), out=loan.view(y, "y", written=True))


def convolution_backward_data(
    W: Array,
    x: Array,
    b: Array | None,
    y: Array,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    *,
    deterministic: bool,
    auto_tune: bool,
    tensor_core: str,
    d_layout: int = NCHW,
    w_layout: int = NCHW,
) -> None:
    """Write the input gradient, plus `b`, into `y`. `x` is the output gradient."""
    with Loan() as loan:
        w = _weights(loan.view(W, "W"), "W", d_layout, w_layout)
        arrays = loan.view(x, "x"), _flat(loan, b), loan.view(y, "y", written=True)
        options = deterministic, auto_tune, tensor_core, d_layout
        _backward_data(w, *arrays, (pad, stride, dilation, groups), options)


def _backward_data(
    w: Array, x: Array, b: Array | None, y: Array, geometry: _Geometry, options: _Options
) -> None:
    conv = _layer(w, geometry, options)
    if b is None:
        conv.backward_data(x, w, y.shape, out=y)
        return
    # With a bias this is a transposed layer, whose output padding is what no window of y reaches.
    if (expected := conv.output_shape(y.shape, w.shape)) != x.shape:
        raise ArgumentError(f"x has shape {x.shape}, but y and W need {expected}")
    space, rank = slice(2, None) if options[3] == NCHW else slice(1, -1), w.ndim - 2
    steps = (
        per_axis(1 if values is None else values, "the geometry", rank, 0)
        for values in geometry[:3]
    )
    axes = zip(y.shape[space], w.shape[space], *steps, strict=True)
    extra = tuple((size + 2 * p - d * (r - 1) - 1) % s for size, r, p, s, d in axes)
    _layer(w, geometry, options, extra)(x, w, b, out=y)


def convolution_backward_filter(
    x: Array,
    gy: Array,
    gW: Array,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    *,
    deterministic: bool,
    auto_tune: bool,
    tensor_core: str,
    d_layout: int = NCHW,
    w_layout: int = NCHW,
) -> None:
    """Write the filter gradient into `gW`."""
    with Loan() as loan:
        gw = _weights(loan.view(gW, "gW", written=True), "gW", d_layout, w_layout)
        options = deterministic, auto_tune, tensor_core, d_layout
        conv = _layer(gw, (pad, stride, dilation, groups), options)
        conv.backward_filter(x, gy, gw.shape, out=gw)


def _refuser(module: str) -> Callable[[str], NoReturn]:
    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"{module} has no {name!r}: cudnn_select offers only the convolution calls of "
            "CuPy 13's cuDNN modules"
        )

    return refuse


__getattr__ = _refuser(__name__)


def install() -> None:
    """Make ``cupy.cudnn``, ``cupyx.cudnn`` and ``cupy.cuda.cudnn`` importable.

    Call it before importing code that looks for them. Calling it again changes nothing.
    """
    calls = {name: globals()[name] for name in __all__ if name != "install"}
    low = {f"CUDNN_TENSOR_{order.name}": int(order) for order in TensorFormat}
    for name, contents in (
        ("cupy.cudnn", calls),
        ("cupyx.cudnn", calls),
        ("cupy.cuda.cudnn", low | {"available": True, "getVersion": version}),
    ):
        parent = importlib.import_module(name.rpartition(".")[0])
        if name not in sys.modules:
            module = module_from_spec(ModuleSpec(name, None, origin=__name__))
            vars(module).update(contents, __getattr__=_refuser(name), __doc__=__doc__)
            sys.modules[name] = module
            vars(parent)["cudnn"] = module
