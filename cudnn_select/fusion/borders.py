"""How a filter reads its image."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from .op import Op

#: In the order of `Border` in edges.cuh.
BORDERS = "zeros", "constant", "nearest", "wrap", "reflect", "mirror"


@dataclass(frozen=True)
class Border(Op):
    """What a forward pass finds in its padding, if not zeros. The kinds are ndimage's modes."""

    kind: str
    fill: float = 0.0
    imaginary_fill: float = 0.0
    stage = 20
    numbers: ClassVar = {"fill": 0.25, "imaginary_fill": 0.125}

    @property
    def macros(self) -> Mapping[str, int]:
        return {"BORDER": BORDERS.index(self.kind), "FILL": 1}

    @property
    def typical(self) -> Border:
        return super().typical if self.kind == "constant" else Border(self.kind)


@dataclass(frozen=True)
class Sparse(Op):
    """A weight of zero is no term of the sum, so it keeps a NaN out."""

    macros: ClassVar = {"SPARSE": 1}
