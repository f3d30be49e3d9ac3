"""An x that is a slice of channels is read where it lies."""

import numpy as np
import pytest
from on_gpu import Case, builder, layer_for, plain
from reference import assert_close

from cudnn_select import Cache, CudnnSelectError
from cudnn_select.candidates.cudnn.ranking import in_cudnn_order
from cudnn_select.candidates.rewrites.blocks import Blocks
from cudnn_select.fusion import Fusion, Pitch
from cudnn_select.program.steps import Cudnn
from cudnn_select.runtime.cuda import cupy
from cudnn_select.tuning.plan import Plan

pytestmark = pytest.mark.anywhere

WHOLE = 64


def sliced(p, start=0):
    """Among NaNs, and with a sample to spare behind it."""
    case = Case(p)
    whole = cupy().asarray(np.full((p.n + 1, *p.size, WHOLE), np.nan, p.dtype))
    whole[: p.n, ..., start : start + p.c] = case.a
    case.a = whole[: p.n, ..., start : start + p.c]
    return case


def in_blocks(p):
    pitched = p.replace(fusion=Fusion(p.fusion.store, (Pitch(WHOLE),)))
    (chain,) = Blocks.propose(pitched)
    found = in_cudnn_order(pitched, builder(), chain)
    return next(each.name for each in found if not each.compiles(pitched, builder()))


@pytest.mark.parametrize("repair", ["", "repair0/"])  # cuDNN's first engine here loses -Inf
@pytest.mark.parametrize(
    ("start", "options"),
    [(0, {"c": 48}), (16, {"c": 32, "stride": 2, "bias": True}), (8, {"size": (20,)})],
)
def test_a_slice_is_not_copied(start, options, repair, monkeypatch):
    def recorded(plan, executable=Plan.executable):
        programs.append(executable(plan).program)
        return executable(plan)

    p, programs = plain(dtype="float16", channels_last=True, **options), []
    monkeypatch.setattr(Plan, "executable", recorded)
    name = repair + in_blocks(p)
    assert sliced(p, start).check(layer_for(p, algo=name)).name.endswith(in_blocks(p))
    first = programs[-1].steps[0]
    assert (type(first), first.a.buffer) == (Cudnn, "a")


def test_the_search_times_both_ways():
    p = plain(c=32, k=32, size=(24, 24), dtype="float16", channels_last=True)
    choice = sliced(p).check(layer_for(p, cache=Cache(None), time_budget=3))
    timed = {t.name.startswith("blocks32/") for t in choice.ranking if not t.dropped}
    assert timed == {True, False}


def test_a_slice_at_the_very_end_of_its_memory_is_copied():
    p = plain(c=32, dtype="float16", channels_last=True, size=(8, 8))
    case, conv = sliced(p), layer_for(p, algo=in_blocks(p))
    case.check(conv)
    tight = cupy().asarray(np.zeros((p.n, *p.size, WHOLE), p.dtype))
    tight[..., 32:] = case.a
    assert_close(conv(tight[..., 32:], case.b), case.expected, p.dtype)


@pytest.mark.parametrize("options", [{"workspace_limit": 0}, {"algo": "heuristic"}])
def test_elsewhere_the_copy_stays_outside_the_workspace(options):
    p = plain(c=32, dtype="float16", channels_last=True)
    choice = sliced(p).check(layer_for(p, **{"algo": "instant"} | options))
    assert choice.workspace < p.nbytes("x")


def test_blocks_refuse_a_dense_x():
    p = plain(c=32, dtype="float16", channels_last=True)
    with pytest.raises(CudnnSelectError, match="slice of channels"):
        Case(p).check(layer_for(p, algo=in_blocks(p)))
