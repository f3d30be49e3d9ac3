"""Data as users have it, on which a candidate that mixes up windows shows."""

import numpy as np
from on_gpu import Case
from reference import assert_close, convolve, exactly, flags, random_operands

NOT_FINITE = "nan", "inf"
#: A transform may fail on the last three.
KINDS = *NOT_FINITE, "mask", "integers", "bright"


def assert_same_nans(actual, expected, precision):
    """NaN and each Inf lie in the same places, and the rest is close."""
    actual = exactly(actual.get() if hasattr(actual, "get") else actual)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), finite)
    if not np.iscomplexobj(expected):
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert_close(actual[finite], expected[finite], precision)


class Awkward(Case):
    """Its first input is of one of the `KINDS`."""

    def __init__(self, problem, kind, seed=0):
        self.kind, self.random = kind, np.random.default_rng(seed)
        with np.errstate(invalid="ignore"):
            super().__init__(problem)

    def places(self, shape):
        """Two corners, and one place anywhere."""
        corners = [[self.random.choice((0, size - 1)) for size in shape] for _ in range(2)]
        return tuple(np.array([*corners, self.random.integers(0, shape)]).T)

    def operands(self):
        a, b, bias, old = random_operands(self.p)
        self.spoiled = self.places(a.shape)
        if self.kind in NOT_FINITE:
            is_nan = self.kind == "nan" or self.p.number.complex
            a[self.spoiled] = np.nan if is_nan else (np.inf, -np.inf, np.inf)
        elif self.kind == "bright":
            a[self.spoiled] = 1e3 if self.p.dtype == "float16" else 1e12
        else:
            bias, old = (each if each is None else np.zeros_like(each) for each in (bias, old))
        if self.kind == "mask":
            a[..., : (a.shape[-1] + 1) // 2] = a[:, 0] = 0
        elif self.kind == "integers":
            a, b = (self.integers(each) for each in (a, b))
        return a, b, bias, old

    def integers(self, like):
        """So few are not 0 that every sum is small."""
        wanted = self.random.random(like.shape) < 2 / self.p.terms**0.5
        return (wanted * self.random.integers(-2, 3, like.shape)).astype(like.dtype)

    def residual(self, shape):
        values = super().residual(shape)
        return np.zeros_like(values) if self.kind in ("mask", "integers") else values

    def check(self, layer, precision=None):
        precision, out = precision or self.p.dtype, self.upload(self.host[3])
        actual, expected = exactly(self.run(layer, out).get()), self.expected
        if self.kind == "bright":
            marked = exactly(self.host[0])
            marked[self.spoiled] = np.nan
            unread = self.outward(np.isfinite(convolve(self.p, marked, self.host[1])))
            actual, expected = actual[unread], expected[unread]
        assert_same_nans(actual, expected, precision)
        if self.kind == "mask":
            sums = self.outward(convolve(self.p, *self.host[:2]))
            np.testing.assert_array_equal(actual[sums == 0], expected[sums == 0])
        if self.kind == "integers" and flags(self.p).activation in ("", "relu", "relu6"):
            np.testing.assert_array_equal(actual, expected)
        return layer.choice(self.p.pass_)
