"""One row of a workload."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ..activations import ActivationArgument, argument
from ..dtypes import DTYPES
from ..errors import ArgumentError
from ..fusion import Bias, Factor, Fusion, Residual, Unrounded
from ..geometry import Geometry
from ..policy import SWITCHES, Policy
from ..problem import PASSES, Padding, Pass, Problem, Shape


@dataclass(frozen=True)
class Layer:
    """A convolution in a network. `c` and `size` are its input's, also if it is transposed.

    A field that is None is left to the command's flags.
    """

    n: int
    c: int
    size: Shape
    k: int
    kernel: Shape
    stride: Shape
    padding: Padding | str
    dilation: Shape
    output_padding: Shape
    name: str = ""
    groups: int = 1
    count: int = 1
    passes: tuple[Pass, ...] = PASSES
    transposed: bool = False
    mode: str = "cross_correlation"
    bias: bool = False
    alpha: float = 1.0
    beta: float = 0.0
    dtype: str | None = None
    layout: str | None = None
    memory_order: str | None = None
    allow_tf32: bool | None = None
    deterministic: bool | None = None
    strict_nan: bool | None = None
    allow_transforms: bool | None = None
    residual: bool = False
    activation: ActivationArgument = None
    mixed: bool = False

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(len(self.size), transposed=self.transposed, **self.geometry_arguments)

    @property
    def geometry_arguments(self) -> dict[str, Any]:
        names = ["stride", "padding", "dilation", "groups", "mode"]
        if self.transposed or any(self.output_padding):
            names.append("output_padding")
        return {name: getattr(self, name) for name in names} | {"layout": self.layout or "NCHW"}

    @property
    def channels_last(self) -> bool:
        return (self.memory_order or self.layout) == "NHWC"

    @property
    def x_shape(self) -> Shape:
        return self.geometry.outward((self.n, self.c, *self.size))

    @property
    def w_shape(self) -> Shape:
        if self.c % self.groups or self.k % self.groups:
            raise ArgumentError(
                f"c={self.c} and k={self.k} must be multiples of groups={self.groups}"
            )
        first, second = (self.c, self.k) if self.transposed else (self.k, self.c)
        return self.geometry.outward((first, second // self.groups, *self.kernel))

    def problem(self, pass_: Pass) -> Problem:
        return self.geometry.problem(
            pass_,
            self.x_shape,
            self.w_shape,
            self.dtype or "float32",
            channels_last=self.channels_last,
            fusion=self.fusion(pass_),
        )

    def fusion(self, pass_: Pass) -> Fusion:
        wide = self.mixed and DTYPES[self.dtype or "float32"].narrow
        if pass_ != "forward":
            return Fusion.of(self.alpha, self.beta, wide=wide and pass_ == "backward_filter")
        flags = {"bias": self.bias, "residual": self.residual, "wide_bias": wide}
        return Fusion.of(self.alpha, self.beta, activation=self.activation, factor=None, **flags)

    def policy(self, default: Policy) -> Policy:
        own = {name: getattr(self, name) for name in SWITCHES}
        return replace(default, **{name: value for name, value in own.items() if value is not None})

    @classmethod
    def of_call(cls, geometry: Geometry, policy: Policy, pass_: Pass, problem: Problem) -> Layer:
        """The row that states a layer's call again."""
        g, p, fusion = geometry, problem, problem.fusion
        c, k, size = (p.k, p.c, p.out_size) if g.transposed else (p.c, p.k, p.size)
        return cls(
            p.n,
            c,
            size,
            k,
            p.kernel,
            g.stride,
            g.padding,
            g.dilation,
            g.output_padding,
            groups=g.groups,
            passes=(pass_,),
            transposed=g.transposed,
            mode="convolution" if g.mirrored else "cross_correlation",
            bias=Bias in fusion,
            dtype=p.dtype,
            layout=g.layout,
            memory_order="NHWC" if p.channels_last else "NCHW",
            allow_tf32=policy.allow_tf32,
            deterministic=policy.deterministic,
            strict_nan=policy.strict_nan,
            allow_transforms=policy.allow_transforms,
            # Any value stands for one that varies.
            alpha=0.5 if Factor in fusion else fusion.alpha,
            beta=fusion.beta,
            residual=Residual in fusion,
            activation=argument(fusion.activation.name, fusion.activation.slope),
            mixed=Unrounded in fusion or p.bias_dtype != p.dtype,
        )


def merged(layers: Iterable[Layer]) -> list[Layer]:
    """Equal layers as one, under the first one's name, with their counts added pass by pass."""
    found: dict[Layer, tuple[str, Counter[Pass]]] = {}
    for layer in layers:
        essence = replace(layer, name="", count=1, passes=PASSES)
        _, counts = found.setdefault(essence, (layer.name, Counter()))
        counts.update(dict.fromkeys(layer.passes, layer.count))
    return [
        replace(
            essence, name=name, count=count, passes=tuple(p for p in PASSES if counts[p] == count)
        )
        for essence, (name, counts) in found.items()
        for count in dict.fromkeys(counts[p] for p in PASSES if counts[p])
    ]
