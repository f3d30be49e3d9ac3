"""The ops of one pass, as one value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from .. import activations
from .blend import Accumulate, Activation, Bias, Factor, Residual, Scale
from .op import OPS, Op, Operand, Values
from .stored import Stored, Unrounded

T = TypeVar("T", bound=Op)

_POINTERS = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Fusion:
    """`store` works on the sums and `load` on the inputs. Each has at most one op of a type."""

    store: tuple[Op, ...] = ()
    load: tuple[Op, ...] = ()

    def __post_init__(self) -> None:
        for name, ops in (("store", self.store), ("load", self.load)):
            latest = {type(op): op for op in ops}.values()
            object.__setattr__(self, name, tuple(sorted(latest, key=lambda op: op.stage)))

    @classmethod
    def of(
        cls,
        alpha: float = 1.0,
        beta: float = 0.0,
        *,
        bias: bool = False,
        residual: bool = False,
        activation: object = None,
        factor: Factor | None = None,
        wide_bias: bool = False,
        wide: bool = False,
    ) -> Fusion:
        """That of a layer's call. A `wide` bias or result is float32 beside 16-bit tensors."""
        name, slope = activations.parse(activation)
        wanted = {
            Bias("float32" if wide_bias else ""): bias,
            Scale(alpha): alpha != 1 or factor,
            factor or Factor(): factor,
            Accumulate(beta): beta,
            Residual(): residual,
            Activation(name, slope): name,
            Unrounded(): wide,
        }
        return cls(tuple(op for op, is_wanted in wanted.items() if is_wanted))

    def __iter__(self) -> Iterator[Op]:
        return iter(self.load + self.store)

    def __contains__(self, kind: type[Op]) -> bool:
        return self.get(kind) is not None

    def get(self, kind: type[T]) -> T | None:
        return next((op for op in self if isinstance(op, kind)), None)

    def having(self, *store: Op) -> Fusion:
        return Fusion(self.store + store, self.load)

    def where(self, wanted: Callable[[Op], object]) -> Fusion:
        return Fusion(tuple(filter(wanted, self.store)), tuple(filter(wanted, self.load)))

    def only(self, *kinds: type[Op]) -> Fusion:
        return self.where(lambda op: isinstance(op, kinds))

    def without(self, *kinds: type[Op]) -> Fusion:
        return self.where(lambda op: not isinstance(op, kinds))

    def after(self, done: Fusion) -> Fusion:
        """What is left to do to sums that have had the alpha of `done`, if it has one."""
        if Scale not in done:
            return self
        rest, bias = self.without(Scale), self.get(Bias)
        return rest.having(replace(bias, scale=bias.scale * done.alpha)) if bias else rest

    @property
    def typical(self) -> Fusion:
        """With the numbers that stand for any caller's."""
        store, load = ([op.typical for op in ops] for ops in (self.store, self.load))
        return Fusion(tuple(store), tuple(load))

    @cached_property
    def dtypes(self) -> dict[int, str]:
        """In memory, by the place of each tensor that does not have the problem's."""
        return {op.place: op.dtype for op in self if isinstance(op, Stored)}

    @property
    def alpha(self) -> float:
        return (self.get(Scale) or Scale(1.0)).alpha

    @property
    def beta(self) -> float:
        return (self.get(Accumulate) or Accumulate(0.0)).beta

    @property
    def bias_scale(self) -> float:
        bias = self.get(Bias)
        return self.alpha * bias.scale if bias else 0.0

    @property
    def activation(self) -> Activation:
        """Its name is empty if there is none."""
        return self.get(Activation) or Activation("")

    @property
    def operands(self) -> list[Operand]:
        """In the order of a launch's addresses, with scalars last. The bias has its own place."""
        found = [each for op in self for each in op.operands if each.name != "bias"]
        return sorted(found, key=lambda each: each.per == "tensor")

    @property
    def arguments(self) -> dict[str, float]:
        return {name: number for op in self for name, number in op.arguments.items()}

    @property
    def macros(self) -> dict[str, int | str]:
        """What element.cuh needs to know."""
        fields = [f"const {_POINTERS.get(each.dtype, 'T')} *{each.name};" for each in self.operands]
        fields += [f"double {name};" for name in self.arguments]
        texts = {
            "MORE_OPERANDS": " ".join(fields),
            "LOAD_OPS": " ".join(op.cuda for op in self.load if op.cuda),
            "STORE_OPS": " ".join(op.cuda for op in self.store if op.cuda),
        }
        switches = {name: value for op in self for name, value in op.macros.items()}
        return {**switches, **{name: text for name, text in texts.items() if text}}

    def reference(self, sums: Values, operands: Mapping[str, Values]) -> Values:
        for op in self.store:
            sums = op.reference(sums, operands)
        return sums

    def to_data(self) -> list[list[list[Any]]]:
        """Each op as its name and its fields."""
        return [
            [[type(op).__name__, *astuple(op)] for op in ops] for ops in (self.store, self.load)
        ]

    @classmethod
    def from_data(cls, data: Sequence[Sequence[Sequence[Any]]]) -> Fusion:
        return cls(*(tuple(OPS[name](*fields) for name, *fields in ops) for ops in data))


PLAIN = Fusion()
