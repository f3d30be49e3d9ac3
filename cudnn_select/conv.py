"""The layers: a convolution's geometry and policy. The caller owns the weights."""

from __future__ import annotations

import copy
import difflib
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Never, NoReturn

from .activations import ActivationArgument
from .calls import dispatch, scalars
from .calls.binding import Binding, bind, bind_bias_gradient
from .calls.prepared import Prepared
from .calls.request import Extra, Request, Shortcut
from .calls.scalars import Scalar
from .dtypes import DTYPES
from .errors import ArgumentError, ArgumentTypeError, FrozenError
from .fusion import Factor, Fusion
from .geometry import LAYOUTS, Geometry, PaddingArgument, PerAxis, one_of
from .lowlevel.native import dtype_name
from .policy import Policy, parse_size
from .problem import Shape, as_pass
from .runtime.arrays import Array
from .runtime.context import current_context
from .table import Table
from .tuning.algo import AlgoArgument
from .tuning.cache import Cache
from .tuning.choice import Choice
from .tuning.modes import Tuner

_OWN = "_geometry", "_tuner", "_token", "_last", "_changing", "_first_scalars", "_arguments"
_ATTRIBUTES = "attributes"  # of a subclass, in a pickle


def _refuse(method: Callable[..., object], unknown: Mapping[str, object]) -> NoReturn:
    name, parameters = next(iter(unknown)), inspect.signature(method).parameters.values()
    known = [each.name for each in parameters if each.default is not each.empty]
    guess = "".join(f" Did you mean {m!r}?" for m in difflib.get_close_matches(name, known, 1))
    raise ArgumentTypeError(f"unknown argument {name!r}; there are {', '.join(known)}.{guess}")


class Conv:
    """A convolution that finds the fastest correct way to run each shape that it is given.

    Every pass computes ``out = alpha * (result + bias) + beta * out`` on CuPy's current stream.
    With ``beta=0`` the old `out` is never read. alpha and beta are numbers, or 0-d arrays that are
    read on the GPU. Any thread may use a layer.

    Parameters
    ----------
    stride, dilation : int or one int per axis
    padding : int, one int or (before, after) pair per axis, "valid", "same" or "full"
        "same" gives ceil(size / stride) outputs, with the odd cell of padding after.
    groups : int
    mode : {"cross_correlation", "convolution"}
        "convolution" flips the kernel.
    layout : {"NCHW", "NHWC"}
        The order of the axes. The order in memory is read from the first argument's strides.
    algo : str or dict of str by pass
        A mode, such as "timed", "instant", "adaptive" or "exhaustive", or a candidate's name.
    workspace_limit : int, str or None
        Bytes, or text such as "8MiB". None allows what is free.
    allow_tf32 : bool
        Lets float32 be multiplied with TF32's 10-bit mantissa.
    deterministic : bool
        The same bits on every run: the pin, else cuDNN's first deterministic candidate.
    strict_nan : bool
        An Inf or NaN appears only where a direct sum has it. False skips that care, and allows
        transforms.
    allow_transforms : bool
        Lets FFT and Winograd compete. Their error goes with the largest values nearby.
    time_budget : float
        Seconds that "timed" may spend on one new problem and pass.
    cache : Cache or None
        Where choices are stored; None is the shared cache.

    Each can be read as an attribute. To change one, make another layer.
    """

    rank: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        *positional: Any,
        stride: PerAxis = 1,
        padding: PaddingArgument = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        mode: str = "cross_correlation",
        layout: str = "NCHW",
        algo: AlgoArgument = "timed",
        workspace_limit: int | str | None = None,
        allow_tf32: bool = False,
        deterministic: bool = False,
        strict_nan: bool = True,
        allow_transforms: bool = False,
        time_budget: float = 1.0,
        cache: Cache | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            _refuse(Conv.__init__, unknown)
        if positional:
            name = type(self).__name__
            raise ArgumentTypeError(
                f"{name} takes only keyword arguments, as in {name}(stride=1, padding=1). It holds "
                "no weights: channels and kernel size come from the w that you pass to each call"
            )
        self._geometry = Geometry.of(
            self.rank,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            mode=mode,
            layout=layout,
            transposed=self.transposed,
            output_padding=output_padding,
        )
        limit = parse_size(workspace_limit)
        policy = Policy(limit, allow_tf32, deterministic, strict_nan, time_budget, allow_transforms)
        self._tuner = Tuner(algo, policy, cache)
        self._token, self._last = object(), threading.local()
        self._changing: set[str] = set()
        self._first_scalars: Table[object, tuple[float, float]] = Table(1024)
        names = "stride", "padding", "output_padding", "dilation", "groups"
        self._arguments: dict[str, Any] = {name: getattr(self._geometry, name) for name in names}
        self._arguments |= {"mode": mode, "layout": layout}
        self._arguments["algo"] = algo if isinstance(algo, str) else dict(algo)
        self._arguments |= policy.arguments | {"cache": cache}

    def forward(
        self,
        x: Array,
        w: Array,
        bias: Array | None = None,
        *,
        out: Array | None = None,
        alpha: Scalar = 1,
        beta: Scalar = 0,
        residual: Array | None = None,
        activation: ActivationArgument = None,
        **unknown: Never,
    ) -> Array:
        """``activation(alpha * (the convolution + bias) + beta * out + residual)``.

        `activation` is "relu", "relu6", "silu", "gelu", "tanh", "sigmoid" or
        ``("leaky_relu", slope)``. `residual` has the result's shape, and may be `out` itself.
        """
        if unknown:
            _refuse(Conv.forward, unknown)
        extra = None if residual is None and activation is None else Extra(residual, activation)
        return dispatch.run(self, "forward", x, w, bias, None, out, alpha, beta, extra)

    __call__ = forward  # with no frame between, since every call pays for one

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.forward is not Conv.forward and cls.__call__ is Conv.forward:
            cls.__call__ = lambda self, *given, **named: self.forward(*given, **named)  # type: ignore[method-assign]

    def backward_data(
        self,
        dy: Array,
        w: Array,
        x_shape: Sequence[int],
        *,
        out: Array | None = None,
        alpha: Scalar = 1,
        beta: Scalar = 0,
        **unknown: Never,
    ) -> Array:
        """The gradient of x, from that of the result."""
        if unknown:
            _refuse(Conv.backward_data, unknown)
        return dispatch.run(self, "backward_data", dy, w, None, x_shape, out, alpha, beta, None)

    def backward_filter(
        self,
        x: Array,
        dy: Array,
        w_shape: Sequence[int],
        *,
        out: Array | None = None,
        alpha: Scalar = 1,
        beta: Scalar = 0,
        **unknown: Never,
    ) -> Array:
        """The gradient of w, from that of the result."""
        if unknown:
            _refuse(Conv.backward_filter, unknown)
        return dispatch.run(self, "backward_filter", x, dy, None, w_shape, out, alpha, beta, None)

    def backward_bias(
        self,
        dy: Array,
        *,
        out: Array | None = None,
        alpha: Scalar = 1,
        beta: Scalar = 0,
        **unknown: Never,
    ) -> Array:
        """The gradient of the bias: `dy` summed over every axis but its channels."""
        if unknown:
            _refuse(Conv.backward_bias, unknown)
        return dispatch.run(self, "backward_bias", dy, dy, None, None, out, alpha, beta, None)

    def output_shape(self, x_shape: Sequence[int], w_shape: Sequence[int]) -> Shape:
        """The shape of the forward result. This needs no GPU."""
        problem = self._geometry.problem("forward", x_shape, w_shape, "float32")
        return self._geometry.output_shape(problem)

    def prepare(
        self,
        pass_: str,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        dtype: Any,
        *,
        bias: bool = False,
        alpha: Scalar = 1,
        beta: Scalar = 0,
        memory_order: str | None = None,
        residual: bool = False,
        activation: ActivationArgument = None,
        mixed: bool = False,
        fixed_w: Array | None = None,
        **unknown: Never,
    ) -> Prepared:
        """Choose now, run later. Every pass takes the shapes of x and w.

        `memory_order` is "NCHW" or "NHWC", and defaults to the layer's `layout`. With `mixed`, the
        bias and the filter gradient of 16-bit tensors are float32. An alpha or beta that is a 0-d
        array is read at each run. `fixed_w` promises that every run gets these very weights, so
        that an FFT or Winograd can keep their transform.
        """
        if unknown:
            _refuse(Conv.prepare, unknown)
        pass_, geometry = as_pass(pass_), self._geometry
        for name, flag in {"bias": bias, "residual": residual, "mixed": mixed}.items():
            if not isinstance(flag, bool):
                raise ArgumentError(f"{name} is True or False here")
        if pass_ != "forward" and (bias or residual or activation is not None):
            raise ArgumentError("only the forward pass has a bias, a residual or an activation")
        dtype = dtype_name(dtype)
        mixed &= DTYPES[dtype].narrow
        (alpha, beta), arrays = scalars.split(alpha=alpha, beta=beta)
        factor = Factor(*scalars.described(arrays, current_context().device)[0]) if arrays else None
        fusion = Fusion.of(
            alpha,
            beta,
            bias=bias,
            residual=residual,
            activation=activation,
            factor=factor,
            wide_bias=mixed,
            wide=mixed and pass_ == "backward_filter",
        )
        last = one_of(memory_order or geometry.layout, "memory_order", LAYOUTS) == "NHWC"
        binding = Binding.of(geometry, self._tuner, pass_, (x_shape, w_shape), dtype, last, fusion)
        return Prepared(binding, arrays, fixed_w)

    def choice(self, pass_: str = "forward") -> Choice:
        """What this thread's last call of a pass ran, and what lost to it."""
        choice: Choice | None = getattr(self._last, as_pass(pass_), None)
        if choice is None:
            raise ArgumentError(f"this thread has not run the layer's {pass_} pass yet")
        return choice

    def _plain(self, **arguments: Any) -> Conv:
        return LAYERS[self.rank, self.transposed](**arguments)

    def __repr__(self) -> str:
        defaults, arguments = self._plain()._arguments, vars(self).get("_arguments", {})
        changed = (f"{k}={v!r}" for k, v in arguments.items() if v != defaults[k])
        return f"{type(self).__name__}({', '.join(changed)})"

    def __getattr__(self, name: str) -> Any:
        try:
            return (
                copy.copy(value)
                if isinstance(value := vars(self)["_arguments"][name], dict)
                else value
            )
        except KeyError:
            raise AttributeError(f"{type(self).__name__!r} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep whatever it likes under such a name.
        if name in vars(self).get("_arguments", ()) and type(self) in LAYERS.values():
            raise FrozenError(f"{name} cannot be changed; make another layer with {name}={value!r}")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name not in _OWN}
        return self._arguments | ({_ATTRIBUTES: attributes} if attributes else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        Conv.__init__(self, **{name: value for name, value in state.items() if name != _ATTRIBUTES})
        vars(self).update(state.get(_ATTRIBUTES, {}))

    def _varies(self, request: Request) -> bool:
        """Whether these are other scalars than the first, which are built into the plans."""
        pair = alpha, beta = request.alpha, request.beta
        if alpha == 1 and beta in (0, 1):
            return False
        if self._tuner.policy.deterministic:  # the bits must not depend on earlier calls
            return True
        shapes = getattr(request.a, "shape", None), getattr(request.b, "shape", None)
        key = request.pass_, *shapes, alpha == 1, beta == 0
        return (self._first_scalars.get(key) or self._first_scalars.put(key, pair)) != pair

    def _resolve(self, request: Request, calls: int) -> Shortcut:
        if request.pass_ == "backward_bias":
            return bind_bias_gradient(self._geometry, request)
        binding = bind(self._geometry, self._tuner, as_pass(request.pass_), request)
        return binding.shortcut(binding.choose(calls))


class Conv1d(Conv):
    rank = 1


class Conv2d(Conv):
    rank = 2


class Conv3d(Conv):
    rank = 3


class ConvTranspose(Conv):
    """The adjoint of a convolution, with the same arguments and passes.

    It takes w as (C, K / groups, ...), or (C, ..., K / groups) in NHWC. `output_padding` adds
    cells after the result on each axis. "same" padding gives size * stride outputs.
    """

    transposed = True


class ConvTranspose1d(ConvTranspose):
    rank = 1


class ConvTranspose2d(ConvTranspose):
    rank = 2


class ConvTranspose3d(ConvTranspose):
    rank = 3


LAYERS: dict[tuple[int, bool], type[Conv]] = {
    (layer.rank, layer.transposed): layer
    for layer in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}
for _layer in LAYERS.values():
    _layer.__doc__ = ConvTranspose.__doc__ if _layer.transposed else Conv.__doc__
