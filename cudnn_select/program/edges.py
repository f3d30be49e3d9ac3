"""What a filter's kernel may do as it reads and writes, so that it costs no pass of its own."""

from __future__ import annotations

from typing import NamedTuple

from ..problem import Problem, Shape
from .epilogue import Epilogue

# edges.cuh numbers both in this order.
BORDERS = "zeros", "constant", "nearest", "wrap", "reflect", "mirror"
STORED: tuple[str, ...] = "", "uint8", "int8", "uint16", "int16", "int32", "float32", "float64"
STORED += "float16", "bfloat16"


class Edges(NamedTuple):
    """The image has `size`. The problem's x is that image with its border, `lead` cells before.

    The three dtypes are those in memory, where they are not the problem's. With `exact`, each
    product is rounded before it is added, in the order of the pixels. `sparse` skips zero weights.
    """

    size: Shape
    lead: Shape
    border: str = "zeros"
    fill: float = 0.0
    image: str = ""
    weights: str = ""
    result: str = ""
    exact: bool = False
    sparse: bool = False

    @classmethod
    def of(cls, p: Problem) -> Edges:
        return cls(p.size, tuple(before for before, _ in p.padding))

    @property
    def macros(self) -> dict[str, int]:
        kinds = {"IMAGE": self.image, "WEIGHTS": self.weights, "RESULT": self.result}
        macros = {name: STORED.index(kind) for name, kind in kinds.items()}
        flags = {"EXACT": int(self.exact), "SPARSE": int(self.sparse)}
        return macros | flags | {"BORDER": BORDERS.index(self.border)}

    def carried(self, epilogue: Epilogue) -> Epilogue:
        """The fill travels as the slope, since a filter has no activation."""
        return epilogue._replace(slope=self.fill) if self.border == "constant" else epilogue
