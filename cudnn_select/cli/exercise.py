"""Runs a workload's layers through the public calls on random data, for commands and benchmarks."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..calls.binding import forms_of
from ..calls.prepared import Prepared
from ..conv import LAYERS, Conv
from ..fusion import Activation, Bias, Residual, Unrounded
from ..policy import Policy
from ..problem import Pass
from ..runtime import streams
from ..runtime.arrays import Array, Form
from ..tuning.checking import scratch
from ..tuning.checking.reference import Readings, Sample, relative_error
from ..workloads.layer import Layer


def make_layer(layer: Layer, policy: Policy | None = None, **options: Any) -> Conv:
    """The layer that a row describes, under its own rules where it has them."""
    arguments = layer.policy(policy or Policy()).arguments | layer.geometry_arguments | options
    return LAYERS[len(layer.size), layer.transposed](**arguments)


def prepare(conv: Conv, layer: Layer, pass_: Pass) -> Prepared:
    forward = pass_ == "forward"
    return conv.prepare(
        pass_,
        layer.x_shape,
        layer.w_shape,
        layer.dtype or "float32",
        bias=layer.bias and forward,
        residual=layer.residual and forward,
        activation=layer.activation if forward else None,
        mixed=layer.mixed,
        alpha=layer.alpha,
        beta=layer.beta,
        memory_order=layer.memory_order,
    )


class Exercise:
    """Random arrays for one pass of a layer, scaled so that its outputs are about 1."""

    def __init__(self, layer: Layer, pass_: Pass, seed: int = 0) -> None:
        self.layer, self.pass_, self.problem = layer, pass_, layer.problem(pass_)
        a, b, out, bias = forms_of(layer.geometry, pass_, self.problem)
        scale = scratch.input_scale(self.problem)
        self.a, self.b = self._random(a, 4 * seed, scale), self._random(b, 4 * seed + 1, scale)
        self.bias = self._random(bias, 4 * seed + 2, 1) if Bias in self.problem.fusion else None
        self.residual = (
            self._random(out, 4 * seed + 3, 1) if Residual in self.problem.fusion else None
        )
        self.out = out.empty("the result")
        self.reset()

    def _random(self, form: Form, seed: int, scale: float) -> Array:
        array = form.empty("random inputs")
        scratch.fill(array.data.ptr, array.dtype.name, array.size, seed, scale)
        return array

    def reset(self) -> None:
        """Make the output zero if beta reads it, and otherwise NaN."""
        streams.set_bytes(
            self.out.data.ptr, 0 if self.layer.beta else scratch.POISON, self.out.nbytes
        )

    def call(self, conv: Conv, *, allocate: bool = False) -> Callable[[], Array]:
        """The layer's public call on these arrays: into `self.out`, or into a new array."""
        method, a, b = getattr(conv, self.pass_), self.a, self.b
        third = self.bias if self.pass_ == "forward" else self.out.shape
        alpha, beta = self.layer.alpha, self.layer.beta
        out = None if allocate and not (beta or Unrounded in self.problem.fusion) else self.out
        residual, activation = self.residual, self.layer.activation
        if residual is not None or Activation in self.problem.fusion:
            return lambda: method(
                a,
                b,
                third,
                out=out,
                alpha=alpha,
                beta=beta,
                residual=residual,
                activation=activation,
            )
        return lambda: method(a, b, third, out=out, alpha=alpha, beta=beta)

    @cached_property
    def _sample(self) -> Sample:
        return Sample(self.problem)

    def error(self, result: Array) -> float:
        """The relative error of a sample of the first result since `reset`, against float64.

        It is infinite if any output at all is NaN or wild.
        """
        sample, readings, alpha = self._sample, Readings(), self.layer.alpha
        a, b = (self.b, self.a) if self.layer.geometry.swaps(self.pass_) else (self.a, self.b)
        sums = sample.expected(readings, a.data.ptr, b.data.ptr)
        arrays, fusion = {"bias": self.bias, "residual": self.residual}, self.problem.fusion
        addresses = {name: each.data.ptr for name, each in arrays.items() if each is not None}
        operands = sample.operands(readings, addresses) | {"out": 0}
        scale = max(abs(alpha), Residual in fusion, Activation in fusion)
        wild = readings.outliers(result.data.ptr, result.dtype.name, result.size, 0, scale)
        actual = sample.outputs(readings, result.data.ptr)
        readings.fetch()
        if wild:
            return float("inf")
        expected = fusion.reference(sums, operands)
        return relative_error(actual / (scale or 1), expected / (scale or 1))
