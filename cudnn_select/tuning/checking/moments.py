"""Holds the statistics that a program wrote against those of the result that it wrote."""

from __future__ import annotations

import numpy as np

from ...program.statistics import samples_of
from .reference import Readings
from .scratch import Scratch, over_range

_PICKED = 12  # channels of samples
_OF_THE_SPREAD, _OF_THE_MEAN = 1e-4, 1e-6  # the errors that are allowed


class Moments:
    """Of the last run on the scratch tensors."""

    def __init__(self, scratch: Scratch, readings: Readings) -> None:
        p = scratch.problem
        samples, channels = samples_of(p), p.shape(p.written)[1]
        self._pixels = p.elements(p.written) // samples // channels
        call = over_range("moments", p.dtype, self._pixels, samples, channels, _PICKED)
        call = call._replace(grid=(min(64, call.grid[0]), _PICKED))
        claimed = scratch.addresses()["statistics"]
        self._values = readings.of(call, 4 * _PICKED, scratch.out.address, claimed)

    @property
    def are_right(self) -> bool:
        """Once the readings have been fetched."""
        mean, variance, first, second = self._values.reshape(-1, 4).T
        due = first / self._pixels
        spread = np.sqrt(np.maximum(second / self._pixels - due**2, 0))
        allowed = _OF_THE_SPREAD * spread + _OF_THE_MEAN * np.abs(due)
        errors = np.abs([mean - due, np.sqrt(np.abs(variance)) - spread])
        return bool((errors <= allowed).all())
