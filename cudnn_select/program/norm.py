"""Group norm and its gradients on a tensor with channels last; norm.cu has the method."""

from __future__ import annotations

from typing import NamedTuple

from ..dtypes import DTYPES
from ..fusion import ConvertWeights
from ..problem import ALIGNMENT, ceil_div, round_up
from .kernels import THREADS, KernelCall, Source, widest_vector
from .steps import OUT, WORKSPACE, Kernel, Program, Ref

#: The rows of each pass's table, which has them for each sample, with a value for each channel.
FORWARD_ROWS = "mean", "rstd", "scale", "shift"
BACKWARD_ROWS = *FORWARD_ROWS, "slope", "dweight", "dbias"

_BLOCKS = 1024  # fill any GPU
_FEWEST_STEPS, _MOST_STEPS = 8, 256  # of a thread; a longer sum in float32 would lose bits
_APPLYING_STEPS = 16

_X, _DY, _WEIGHT, _BIAS, _TABLE, _SAVED = map(Ref, ("x", "dy", "weight", "bias", "table", "saved"))


class Norm(NamedTuple):
    """With `wide`, the result is float32 beside a 16-bit x."""

    samples: int
    channels: int
    pixels: int
    groups: int
    eps: float
    dtype: str
    parameter_dtype: str
    wide: bool

    def _calls(self, backward: bool, **more: int) -> tuple[list[KernelCall], int]:
        """The three kernels, and the bytes of the parts' sums."""
        number = DTYPES[self.dtype]
        vector = widest_vector(number.itemsize, ALIGNMENT, self.channels)
        across = ceil_div(self.channels // vector, THREADS)
        lanes = ceil_div(self.channels // vector, across)
        down = THREADS // lanes
        filling = ceil_div(self.samples * across * self.pixels, _BLOCKS * down)
        macros = {"VECTOR": vector, "WIDE": int(self.wide), "BACKWARD": int(backward)}
        macros |= ConvertWeights(self.parameter_dtype).macros
        source = Source.beside(__file__, "norm.cu", self.dtype, **macros, **more)

        def call(name: str, steps: int) -> KernelCall:
            parts = ceil_div(self.pixels, steps * down)
            counts = self.pixels, self.channels, self.groups, parts, steps * down, lanes
            return KernelCall(source, name, (self.samples * parts, across), (self.eps, counts))

        steps = round_up(min(max(filling, _FEWEST_STEPS), _MOST_STEPS), 4)
        parts = call("norm_parts", steps)
        totals = parts._replace(name="norm_totals", grid=(self.samples * self.groups,))
        room = 2 * parts.grid[0] * self.channels * DTYPES[number.sums].itemsize
        return [parts, totals, call("norm_apply", min(steps, _APPLYING_STEPS))], room

    def counted_parts(self) -> KernelCall:
        """The first kernel alone, for statistics.py."""
        return self._calls(False, COUNTED=1)[0][0]

    def forward(self) -> Program:
        (parts, totals, apply), room = self._calls(False)
        steps = (
            Kernel(parts, a=_X, b=_X, out=WORKSPACE),
            Kernel(totals, a=WORKSPACE, b=_WEIGHT, sums=_BIAS, out=_TABLE),
            Kernel(apply, a=_X, b=_X, sums=_TABLE, out=OUT),
        )
        return Program(steps, room, operands=("x", "weight", "bias", "table", "out", "workspace"))

    def backward(self) -> Program:
        """`saved` is the forward pass's table."""
        (parts, totals, apply), room = self._calls(True)
        steps = (
            Kernel(parts, a=_X, b=_DY, sums=_SAVED, out=WORKSPACE),
            Kernel(totals, a=WORKSPACE, b=_X, sums=_SAVED, out=_TABLE),
            Kernel(apply, a=_X, b=_DY, sums=_TABLE, out=OUT),
        )
        return Program(steps, room, operands=("x", "dy", "saved", "table", "out", "workspace"))
