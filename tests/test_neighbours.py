"""A gain, a gate, statistics and a slice of channels, behind any solver, and under the check."""

from dataclasses import replace

import pytest
from neighbours import FUSIONS, check_with_ops
from on_gpu import first_precompiled, plain

from cudnn_select import CudnnSelectError
from cudnn_select.fusion import Fusion, OutputPitch, Statistics
from cudnn_select.program import around, statistics

pytestmark = pytest.mark.anywhere

BARE = plain(dtype="float16", channels_last=True)


@pytest.mark.parametrize("rewrites", ["", "split1", "repair0"])
@pytest.mark.parametrize("name", FUSIONS)
def test_an_op_that_is_not_absorbed_gets_a_kernel_of_its_own(name, rewrites):
    check_with_ops(BARE.replace(fusion=FUSIONS[name]), first_precompiled(BARE, rewrites))


def test_the_check_finds_statistics_that_miss_a_part(monkeypatch):
    def one_short(program, p, parts, whole=statistics.with_totals):
        return replace(whole(program, p, parts - 1), workspace=whole(program, p, parts).workspace)

    monkeypatch.setattr(statistics, "with_totals", one_short)
    bare = plain(dtype="float16", channels_last=True, size=(30, 30))
    with pytest.raises(CudnnSelectError, match="statistics are not those"):
        check_with_ops(
            bare.replace(fusion=Fusion((Statistics(True),))), first_precompiled(bare, "")
        )


def test_the_check_finds_a_write_beside_the_slice(monkeypatch):
    def spilling(lower, p, right=around.with_finish_after):
        program = right(lower, p)
        *first, last = program.steps
        return replace(program, steps=(*first, replace(last, fusion=Fusion()), last))

    monkeypatch.setattr("cudnn_select.candidates.lowering.with_finish_after", spilling)
    with pytest.raises(CudnnSelectError, match="outside its slice"):
        check_with_ops(BARE.replace(fusion=Fusion((OutputPitch(24),))), first_precompiled(BARE, ""))


@pytest.mark.parametrize("op", [Statistics(), OutputPitch(24)], ids=repr)
def test_channels_first_is_refused(op):
    bare = plain(dtype="float16")
    with pytest.raises(CudnnSelectError, match="channels last"):
        check_with_ops(bare.replace(fusion=Fusion((op,))), first_precompiled(bare, ""))
