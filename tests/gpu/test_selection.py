import logging
from dataclasses import dataclass, replace

import numpy as np
import pytest
from on_gpu import Case, builder, layer_for, plain
from reference import assert_close, flags

from cudnn_select import Cache
from cudnn_select.candidates.cudnn.ranking import in_cudnn_order
from cudnn_select.candidates.kind import Candidate, Solver
from cudnn_select.candidates.lowering import lower
from cudnn_select.errors import UnsupportedError
from cudnn_select.fusion import Accumulate, Blended, Scale
from cudnn_select.problem import PASSES
from cudnn_select.program.steps import OUT, WORKSPACE, Kernel
from cudnn_select.tuning.algo import MODES
from cudnn_select.tuning.checking.scratch import over_range
from cudnn_select.tuning.ranking import Effort
from cudnn_select.tuning.search.bench import GpuBench
from cudnn_select.tuning.search.score import Search
from cudnn_select.tuning.selector import Selector

pytestmark = pytest.mark.gpu

TIMED = {"timed", "classic:find", "time_once", "time_on_shape_change"}


@pytest.mark.parametrize("algo", [mode for mode in MODES if mode != "exhaustive"])
@pytest.mark.parametrize("pass_", PASSES)
def test_each_mode_and_its_choice_pinned(pass_, algo):
    case = Case(plain(pass_).replace(padding=((1, 1), (0, 2))))
    choice = case.check(layer_for(case.p, algo=algo, cache=Cache(None), time_budget=0.05))
    assert (choice.time is not None) == (algo in TIMED)
    assert choice.name.startswith("classic:") == algo.startswith("classic:")
    assert choice.name in str(choice)
    again = case.check(layer_for(case.p, algo={pass_: choice.name}))
    assert (again.name, again.workspace, again.source) == (choice.name, choice.workspace, "pinned")


def test_layers_share_choices_by_problem_and_policy(caplog):
    case, options = Case(plain()), {"cache": Cache(None), "time_budget": 0.05}
    first = layer_for(case.p, **options)
    with caplog.at_level(logging.INFO, "cudnn_select"):
        case.run(first)
    assert first.choice().source == "timed"
    assert first.choice().name in caplog.text
    second = case.check(layer_for(case.p, **options))
    assert (second.name, second.source) == (first.choice().name, "stored")
    other = layer_for(case.p, allow_tf32=True, **options)
    case.run(other)
    assert other.choice().source == "timed"


@pytest.mark.parametrize("algo", ["guess_once", "time_once"])
def test_a_once_choice_is_sized_again_for_each_shape(algo):
    small, large = (Case(plain(c=3, size=size, dtype="float16")) for size in ((16, 16), (64, 48)))
    conv = layer_for(small.p, algo=algo, time_budget=0.05)
    first, second = small.check(conv), large.check(conv)
    assert second.name == first.name
    assert second.workspace == large.check(layer_for(large.p, algo=first.name)).workspace


def test_a_pin_that_cannot_run_lists_those_that_can():
    case = Case(plain(stride=2))
    with pytest.raises(UnsupportedError, match="These can run it") as caught:
        case.run(layer_for(case.p, algo="classic:WINOGRAD"))
    assert "cudnn-select explain" in caught.value.__notes__[0]
    names = str(caught.value).split("These can run it:")[1].split()
    assert "classic:IMPLICIT_GEMM" in names
    for name in names:
        case.check(layer_for(case.p, algo=name))


def test_a_pin_cannot_lower_the_precision():
    case = Case(plain(c=64, k=64, channels_last=True))
    name = case.check(layer_for(case.p, algo="heuristic", allow_tf32=True), "tf32").name
    for pin in (name, "classic:IMPLICIT_PRECOMP_GEMM:TENSOR_OP_MATH"):
        with pytest.raises(UnsupportedError, match=r"TF32|precision"):
            case.run(layer_for(case.p, algo=pin))


@pytest.mark.parametrize("algo", ["timed", "heuristic", "classic:get", "classic:find"])
@pytest.mark.parametrize("limit", [0, 20_000])
def test_the_workspace_limit_holds(algo, limit):
    case = Case(plain("backward_filter", n=8, c=16, dtype="float16"))
    conv = layer_for(case.p, algo=algo, workspace_limit=limit, cache=Cache(None), time_budget=0.1)
    assert case.check(conv).workspace <= limit


@pytest.mark.parametrize("value", [0, np.nan])
def test_the_callers_data_does_not_sway_the_search(cp, value):
    case = Case(plain(accumulates=True))
    conv, out = layer_for(case.p, cache=Cache(None), time_budget=0.05), cp.full_like(case.old, 4)
    conv(cp.full_like(case.a, value), case.b, out=out, beta=case.beta)
    np.testing.assert_array_equal(out.get(), value + 4 * case.beta)  # written once, not timed on
    assert case.check(conv).ranking[0].checked


@dataclass(frozen=True)
class Planted(Solver):
    """cuDNN's first choice, with a fault."""

    fault: str

    template, absorbed = "{fault}", (Blended,)

    def lower(self, p, builder):
        right = next(in_cudnn_order(p, builder))
        changes = {"ignores beta": (Accumulate,), "ignores alpha": (Scale,)}.get(self.name, ())
        part = p.replace(n=p.n - (self.name == "skips an edge"))
        program = lower(right, part.replace(fusion=p.fusion.without(*changes)), builder)
        spoiled = {
            "overruns": OUT.plus(p.nbytes("y")),
            "underruns": OUT.plus(-2),
            "overruns its workspace": WORKSPACE.plus(program.workspace + program.workspace % 2),
            "spoils the last corner": OUT.plus(p.nbytes("y") - 2),
        }
        if self.name not in spoiled:
            return program
        write = Kernel(over_range("fill", p.dtype, 1, centre=8.5), out=spoiled[self.name])
        return replace(program, steps=(*program.steps, write))


@pytest.mark.parametrize(
    ("name", "accumulates", "reason"),
    [
        ("skips an edge", False, "unwritten"),
        ("skips an edge", True, "unwritten"),
        ("ignores beta", True, "ignore beta"),
        ("ignores alpha", False, "from float64"),
        ("overruns", False, "2 bytes outside"),
        ("underruns", False, "2 bytes outside"),
        ("overruns its workspace", True, "2 bytes outside"),
        ("spoils the last corner", False, "from float64"),
    ],
)
def test_a_faulty_candidate_is_dropped(name, accumulates, reason):
    p = plain(n=8, dtype="float16", channels_last=True, scaled=True, accumulates=accumulates)
    lax = builder(strict_nan=False)  # the engine behind them all may lose a -Inf
    with Selector(p, lax.policy, Cache(None)).gate() as gate:
        search = Search(GpuBench(gate, lax, Effort(1)), Effort(1))
        search.attempt(Candidate((), Planted(name)))
        (faulty,) = search.finish().trials
        assert reason in faulty.dropped
        search.attempt(Candidate((), Planted("sound")))
        winner = search.finish().trials[0]
    assert (winner.name, winner.checked) == ("sound", True)


@pytest.mark.parametrize("pass_", PASSES)
def test_prepare(cp, pass_):
    case = Case(plain(pass_, bias=True, scaled=True, accumulates=True, channels_last=True))
    p, conv = case.p, layer_for(case.p, time_budget=0.05)
    shapes = (case.outward(np.empty(p.shape(role))).shape for role in "xw")
    run = conv.prepare(
        pass_, *shapes, "float32", bias=flags(p).bias, alpha=case.alpha, beta=case.beta
    )
    assert (run.workspace, run.shape) == (run.choice.workspace, case.expected.shape)
    for _ in range(2):
        assert_close(run(case.a, case.b, case.bias, out=case.old.copy()), case.expected, p.dtype)
    with pytest.raises(ValueError, match="has shape"):
        run(case.a[:1], case.b, case.bias, out=case.old)

    workspace, stream = cp.empty(run.workspace, "uint8"), cp.cuda.Stream()
    a, b, out = (array.data.ptr for array in (case.a, case.b, case.old))
    with pytest.raises(ValueError, match="b must be a device address aligned"):
        run.launch(a, b + 4, out, bias=case.bias, workspace=workspace)
    run.launch(a, b, out, bias=case.bias, workspace=workspace.data.ptr, stream=stream.ptr)
    stream.synchronize()
    assert_close(case.old, case.expected, p.dtype)


def test_an_exhaustive_search_compiles_engines_and_serves_later_requests(tmp_path):
    case = Case(plain(n=4, c=64, k=64, size=(14, 14), dtype="float16", channels_last=True))
    conv = layer_for(case.p, algo="exhaustive", cache=Cache(tmp_path), time_budget=3)
    choice = case.check(conv)
    compiled = [trial for trial in choice.ranking if "COMPILED" in trial.notes and trial.time]
    assert len(compiled) > 8
    case.check(layer_for(case.p, algo=compiled[0].name))
    for algo in ("timed", "adaptive"):
        later = case.check(layer_for(case.p, algo=algo, cache=Cache(tmp_path)))
        assert (later.name, later.source) == (choice.name, "stored")


def test_an_exhaustive_search_tries_compiled_engines_for_silu():
    shape = {"n": 4, "c": 64, "k": 64, "size": (14, 14), "dtype": "float16", "channels_last": True}
    case = Case(plain(**shape, bias=True, activation="silu"))
    choice = case.check(layer_for(case.p, algo="exhaustive", cache=Cache(None), time_budget=2))
    fused = [t for t in choice.ranking if "fused" in t.name and "COMPILED" in t.notes and t.time]
    assert fused, choice.table()
    case.check(layer_for(case.p, algo=fused[0].name))
