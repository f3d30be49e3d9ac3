"""Holds `interop.signal` and `interop.ndimage` against SciPy itself."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from reference import exactly

from cudnn_select.interop import ndimage, signal
from cudnn_select.interop.filtering import running, windows
from cudnn_select.runtime.cuda import cupy

MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-wrap"]


def values(shape, dtype, seed=0):
    random = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iu":
        return random.integers(-20 * (dtype[0] == "i"), 60, shape).astype(dtype)
    found = random.uniform(-1, 1, shape) + 1j * random.uniform(-1, 1, shape)
    return (found if "complex" in dtype else found.real).astype(dtype)


def agree(module, name, *arrays, policy=None, may_fall_back=False, **options):
    theirs = getattr({signal: scipy.signal, ndimage: scipy.ndimage}[module], name)(
        *arrays, **options
    )
    with pytest.MonkeyPatch.context() as patch:
        for each in () if may_fall_back else (signal, running, windows):  # it gives the same values
            patch.setattr(each, "cupyx", lambda *_: pytest.fail("it went to cupyx"))
        ours = getattr(module, name)(*map(cupy().asarray, arrays), **options, **policy or {})
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if theirs.dtype.kind in "iu":
        np.testing.assert_array_equal(ours.get(), theirs)
    else:
        single = any(
            np.finfo(a.dtype).bits == 32 for a in (*arrays, theirs) if a.dtype.kind in "fc"
        )
        scale = max(1, np.nanmax(np.abs(theirs)))
        np.testing.assert_allclose(
            exactly(ours.get()), theirs, 0, scale * (2e-5 if single else 1e-11)
        )
