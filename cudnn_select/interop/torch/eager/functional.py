"""The convolutions of ``torch.nn.functional``. What we do not run goes to PyTorch's own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from torch.compiler import is_compiling

from ....table import Table
from ....tuning.algo import DEFAULT, AlgoArgument
from ....tuning.cache import Cache
from ..calls import PYTORCHS, Arguments, Ints, arguments_of, kind_of, pytorchs
from ..compiler import operator
from ..task import Settings, Tensor
from .routes import FUNCTIONS_SEEN, Route, route_for
from .subclasses import is_subclass, through_subclasses

#: What `kind_of` and hashing its result raise for calls that have no route.
NO_KIND = TypeError, AttributeError, RuntimeError

_routes: Table[object, Route] = Table(1024)


def hashable(values: tuple[Any, ...]) -> tuple[Any, ...]:
    def frozen(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    return tuple(tuple(v.items()) if isinstance(v, Mapping) else frozen(v) for v in values)


def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, given: tuple[Any, ...]) -> Tensor:
    """`given` holds the `Arguments`, then the algo, the time budget and the cache."""
    if is_compiling():
        return operator.traced(x, w, bias, Arguments(*given[:7]), *given[7:])
    try:
        route = _routes.get(kind_of(x, w, bias, given))
    except NO_KIND:
        route = None
    if route is None or not route.uses_left:
        if any(map(is_subclass, (x, w, bias))):
            return _for_a_subclass(x, w, bias, given)
        route = _find(x, w, bias, given)
    if route is None or route.run is None:
        return pytorchs(x, w, bias, Arguments(*given[:7]))
    route.uses_left -= 1
    return route.run(x, w, bias)


def _for_a_subclass(x: Tensor, w: Tensor, bias: Tensor | None, given: tuple[Any, ...]) -> Tensor:
    rank, transposed, *_ = arguments = Arguments(*given[:7])

    def run(*args: Any, **kwargs: Any) -> Tensor:
        x, w, bias, passed_on = arguments_of(rank, transposed, args, kwargs)
        return _convolve(x, w, bias, (*passed_on, *given[7:]))

    function = PYTORCHS[transposed][rank - 1]
    return through_subclasses(function, run, lambda: pytorchs(x, w, bias, arguments))


def _find(x: Tensor, w: Tensor, bias: Tensor | None, given: tuple[Any, ...]) -> Route | None:
    key = route = None
    with contextlib.suppress(*NO_KIND):
        route, key = _routes.get(kind := kind_of(x, w, bias, hashable(given))), kind
    if route and (route.uses_left or not route.review()):
        return route
    arguments, settings = Arguments(*hashable(given[:7])), Settings.of(*given[7:])
    if key is None:
        return None
    route = route_for((x, w, bias), arguments, settings, FUNCTIONS_SEEN)
    return route and _routes.put(key, route)


def _ordinary(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        *,
        algo: AlgoArgument = DEFAULT,
        time_budget: float = 1.0,
        cache: Cache | None = None,
    ) -> Tensor:
        given = rank, False, stride, padding, dilation, groups, 0, algo, time_budget, cache
        return _convolve(input, weight, bias, given)

    return _named(conv, f"conv{rank}d")


def _transposed(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        algo: AlgoArgument = DEFAULT,
        time_budget: float = 1.0,
        cache: Cache | None = None,
    ) -> Tensor:
        geometry = rank, True, stride, padding, dilation, groups, output_padding
        return _convolve(input, weight, bias, (*geometry, algo, time_budget, cache))

    return _named(conv, f"conv_transpose{rank}d")


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"``torch.nn.functional.{name}``, run the fastest way that a search finds.\n\n"
        "`algo`, `time_budget` and `cache` are those of `accelerate`."
    )
    return function


conv1d, conv2d, conv3d = map(_ordinary, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
