"""The kinds of candidate, and their names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from ..errors import ArgumentError
from .cudnn.classic import ClassicAlgorithm
from .cudnn.engine import CudnnEngine, FusedEngine
from .direct.dense.solver import Dense
from .direct.line import Line
from .direct.mma import Mma
from .direct.sequence import Sequences
from .direct.sliding import Sliding
from .direct.stencil import Stencil, Unstaged
from .direct.thin.contract import Contract
from .direct.thin.expand import Expand
from .direct.thin.outer import Outer
from .direct.tiled import Tiled
from .fft.solver import Fourier
from .gemm import MatrixProduct
from .kind import Candidate, Part, Rewrite, Solver, Transform
from .rewrites.blocks import Blocks
from .rewrites.flip import Flip
from .rewrites.fold import BlockFold, Fold, RowFold
from .rewrites.pad import Pad
from .rewrites.real import Real
from .rewrites.repair import Repair, RepairZeros
from .rewrites.split import Split
from .rewrites.subsample import Subsample
from .rewrites.transpose import Transpose
from .winograd.solver import Winograd, WinogradAround

P = TypeVar("P", bound=Part)

#: These propose themselves, in this order, to be tried beside cuDNN's engines.
SOLVERS: list[type[Solver]] = [Fourier, MatrixProduct, Sliding, Sequences, Tiled, Mma]
SOLVERS += [Expand, Contract, Outer, Stencil, Line, Winograd, Dense]
REWRITES: list[type[Rewrite]] = [Subsample, Transpose, Flip, Pad, Fold]
TRANSFORMS: list[type[Transform]] = [WinogradAround]
# Others propose these.
_MORE_SOLVERS: list[type[Solver]] = [CudnnEngine, FusedEngine, ClassicAlgorithm, Unstaged]
_MORE_REWRITES: list[type[Rewrite]] = [Split, Real, Repair, RepairZeros, RowFold, BlockFold, Blocks]

_REPAIR = "repair"
# A search under strict_nan that knew no repair barred these, or lacked the longest stencils.
_NEED_REPAIR = frozenset({"fold", "depthwise", "sliding", "expand", "outer", "stencil"})
_MOST_REWRITES = 32


def kinds() -> frozenset[str]:
    return kinds_in([*SOLVERS, *REWRITES, FusedEngine]) | {_REPAIR}


def kinds_in(parts: Iterable[Part | type[Part]]) -> frozenset[str]:
    return frozenset(part.kind for part in parts)


def new_kinds(known: frozenset[str], strict_nan: bool) -> frozenset[str]:
    """What a search that had only the `known` kinds has yet to time."""
    missing = kinds() - known
    if _REPAIR not in missing:
        return missing
    return missing | _NEED_REPAIR if strict_nan else missing - {_REPAIR}


def _parse_part(name: str, among: Sequence[type[P]], what: str) -> P:
    for kind in among:
        if found := kind.parse(name):
            return found
    for kind in among:
        if kind.example and name.startswith(kind.template.partition("{")[0]):
            raise ArgumentError(f"{name!r} is not written like {kind.example}, or has odd numbers")
    raise ArgumentError(f"{name!r} is not the name of {what}")


def parse(name: str) -> Candidate:
    """The candidate that a name stands for."""
    *rewrites, solver = name.split("/")
    if len(rewrites) > _MOST_REWRITES:
        raise ArgumentError(f"a name has at most {_MOST_REWRITES} rewrites, not {len(rewrites)}")
    among = [*REWRITES, *TRANSFORMS, *_MORE_REWRITES]
    chain = tuple(_parse_part(part, among, "a rewrite") for part in rewrites)
    return Candidate(
        chain, _parse_part(solver, _MORE_SOLVERS + SOLVERS, "an engine, algorithm or kernel")
    )


def known(name: str) -> Candidate | None:
    """None for a stored name that only a later release has."""
    try:
        return parse(name)
    except ArgumentError:
        return None
