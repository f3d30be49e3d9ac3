"""A whole pipeline in the fewest launches of separable.cu."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from ...fusion.borders import BORDERS
from ...problem import Shape, round_up
from ...program.kernels import INDEX_LIMIT, KernelCall, Source, divisor
from ...program.steps import OUT, WORKSPACE, A, Kernel, Program, Ref
from ...runtime.hardware import Hardware
from ...runtime.memory import WORKSPACE_ALIGNMENT
from .pipeline import Pipeline, Stage, Term
from .tiles import ALONG, Pair, Tiling, View, tilings

_TYPES = {"float16": "Half", "float32": "float", "float64": "double", "bool": "bool"}
for _bits, _name in {8: "char", 16: "short", 32: "int", 64: "long long"}.items():
    _TYPES |= {f"int{_bits}": f"signed {_name}", f"uint{_bits}": f"unsigned {_name}"}

_MOST_TERMS, _MOST_INPUTS = 3, 2  # of a launch
_LAUNCH = 3e-6


class _Launch(NamedTuple):
    """Each of the tiling's pairs reads what its term's earlier stages have made."""

    earlier: tuple[Term, ...]
    tiling: Tiling


class _Way(NamedTuple):
    seconds: float
    launches: tuple[_Launch, ...] = ()


class Separable:
    """`dtypes` are those of the image, the weights and the result."""

    def __init__(
        self,
        pipeline: Pipeline,
        shape: Shape,
        dtypes: tuple[str, str, str],
        fill: float,
        hardware: Hardware,
    ) -> None:
        self._pipeline, self._shape, self._fill, self._hardware = pipeline, shape, fill, hardware
        self._image, self._weights, self._result = dtypes
        self._is_whole = np.dtype(self._result).kind in "iu"
        is_double = self._is_whole or "float64" in (self._image, self._result)
        is_double |= np.dtype(self._image).kind in "iu" and np.dtype(self._image).itemsize > 2
        self._sums = "float64" if is_double else "float32"
        self._bytes = prod(shape) * np.dtype(self._result).itemsize
        self._best = functools.cache(self._find)
        own = list(dict.fromkeys(stage.weights for stage in pipeline.stages))
        self._starts = dict(zip(own, itertools.accumulate(map(len, own), initial=0), strict=False))

    @property
    def is_able(self) -> bool:
        has_types = {self._image, self._result} <= _TYPES.keys() and self._result != "bool"
        is_small = 0 < prod(self._shape) < INDEX_LIMIT
        return has_types and is_small and self._best(self._pipeline.terms).seconds < math.inf

    @property
    def weights(self) -> list[float]:
        """What it needs as its second input, unless the caller brings that."""
        return [each for weights in self._starts for each in weights]

    def _split(self, term: Term, view: View) -> tuple[Term, Pair]:
        """Its last stages, as far as the view has their axes."""
        # Rounding to integers and a fill both depend on the order of the axes.
        if not (self._is_whole or self._fill):
            term = tuple(sorted(term, key=lambda stage: (stage.axis in view[:2], stage.axis)))
        rest = list(term)
        x = rest.pop() if rest and rest[-1].axis == view.x else None
        y = rest.pop() if rest and rest[-1].axis == view.y else None
        return tuple(rest), (y, x)

    def _views(self, terms: tuple[Term, ...]) -> Iterator[View]:
        axes = sorted({stage.axis for term in terms for stage in term})
        neighbours = [
            (y, x) for y, x in itertools.pairwise(axes) if prod(self._shape[y + 1 : x]) == 1
        ]
        alone = [each for axis in axes for each in ((axis, None), (None, axis))]
        return (View.of(self._shape, *each) for each in (*neighbours, *alone) or [(None, None)])

    def _find(self, terms: tuple[Term, ...]) -> _Way:
        ways = (self._through(view, terms) for view in self._views(terms))
        return min(ways, key=lambda way: way.seconds)

    def _through(self, view: View, terms: tuple[Term, ...]) -> _Way:
        """The way whose last launches have that view."""
        parts = [self._split(term, view) for term in terms]
        if any(terms) and not any(any(pair) for _, pair in parts):
            return _Way(math.inf)
        seconds, launches, itemsize = 0.0, list[_Launch](), np.dtype(self._sums).itemsize
        for batch in self._batches(parts):
            earlier, pairs = zip(*batch, strict=True)
            options = tilings(view, pairs, itemsize)
            tiling = min(options, key=lambda each: each.seconds(self._hardware), default=None)
            if tiling is None:
                return _Way(math.inf)
            moving = (
                (1 + len(set(earlier)) + bool(launches)) * self._bytes / self._hardware.bandwidth
            )
            seconds += _LAUNCH + moving + tiling.seconds(self._hardware)
            seconds += sum(self._best((each,)).seconds for each in set(earlier) if each)
            launches.append(_Launch(earlier, tiling))
        return _Way(seconds, tuple(launches))

    def _batches(self, parts: list[tuple[Term, Pair]]) -> Iterator[list[tuple[Term, Pair]]]:
        """As many terms as one launch can take, whose inputs are of one dtype."""
        batch: list[tuple[Term, Pair]] = []
        for part in parts:
            inputs = {earlier for earlier, _ in (*batch, part)}
            dtypes = {self._result if each else self._image for each in inputs}
            if len(batch) == _MOST_TERMS or len(inputs) > _MOST_INPUTS or len(dtypes) > 1:
                yield batch
                batch = []
            batch.append(part)
        yield batch

    def _taps(self, stage: Stage | None) -> tuple[object, ...]:
        if stage is None:
            return 1.0, 0, 0, 0, 0
        first = self._starts[stage.weights]
        return stage.divisor, first, stage.taps, stage.lead, BORDERS.index(stage.border)

    def _call(self, launch: _Launch, flags: tuple[bool, bool, bool]) -> KernelCall:
        tiling, view = launch.tiling, launch.tiling.view
        terms = [
            (*map(self._taps, pair), divisor(tiling.columns(pair)), earlier != launch.earlier[0])
            for earlier, pair in zip(launch.earlier, tiling.pairs, strict=True)
        ]
        counts = *tiling.counts[:2], view.inner, tiling.width // ALONG, tiling.width
        fields = (
            self._fill,
            (terms * _MOST_TERMS)[:_MOST_TERMS],
            list(map(divisor, counts)),
            (len(terms), view.height, view.size, tiling.rows, tiling.positions),
            (tiling.pitch, tiling.most_taps, self._weights == "float32", self._pipeline.flips),
            flags,
        )
        read = self._result if launch.earlier[0] else self._image
        macros = {
            "IN": _TYPES[read],
            "OUT": _TYPES[self._result],
            "WHOLE": str(int(self._is_whole)),
        }
        source = Source.beside(__file__, "separable.cu", self._sums, **macros)
        return KernelCall(source, "separable", (prod(tiling.counts),), fields, tiling.shared)

    def _steps(
        self, terms: tuple[Term, ...], magnitude: bool, out: Ref, spare: list[Ref]
    ) -> Iterator[Kernel]:
        launches = self._best(terms).launches
        for number, launch in enumerate(launches):
            made = [each for each in dict.fromkeys(launch.earlier) if each]
            places = {(): A} | dict(zip(made, spare, strict=False))
            # Until its first launch, `out` can hold what lies in between.
            free = spare[len(made) :] if number else [out, *spare[len(made) :]]
            for each in made:
                yield from self._steps((each,), False, places[each], free)
            inputs = [places[each] for each in dict.fromkeys(launch.earlier)]
            flags = magnitude, number > 0, magnitude and number == len(launches) - 1
            yield Kernel(self._call(launch, flags), a=inputs[0], sums=inputs[-1], out=out)

    def program(self) -> Program:
        size, pipeline = round_up(self._bytes, WORKSPACE_ALIGNMENT), self._pipeline
        spare = [WORKSPACE.plus(i * size) for i in range(_MOST_INPUTS + 2)]
        steps = tuple(self._steps(pipeline.terms, pipeline.magnitude, OUT, spare))
        ends = (step.out.offset + size for step in steps if step.out != OUT)
        return Program(steps, max(ends, default=0))
