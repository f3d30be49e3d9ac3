"""The search's logic, with a scripted timer in place of a GPU."""

import gc
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from cudnn_select.errors import OutOfMemoryError, UnsupportedError
from cudnn_select.program.steps import Flaw, Program
from cudnn_select.tuning.adaptive import SHARE, SHORTEST_SEARCH, Pacer
from cudnn_select.tuning.choice import Choice
from cudnn_select.tuning.ranking import Effort
from cudnn_select.tuning.search.score import Search
from cudnn_select.tuning.search.timer import Burst, Timing


@dataclass(frozen=True)
class Scripted:
    name: str
    device: float  # microseconds, as are the next three
    host: float = 5
    screened: float | None = None
    on_a_slice: float | None = None
    workspace: int = 0
    fault: str | None = None
    raises: Exception | None = None


class ScriptedBench:
    passed_over = False

    def __init__(self):
        self.now, self.screened, self.timed = 0.0, [], []

    def clock(self):
        return self.now

    def prepare(self, candidate):
        if candidate.raises:
            raise candidate.raises
        return SimpleNamespace(run=candidate, program=Program((), candidate.workspace))

    def hopeless(self, candidate, launch, best):
        return None

    def bound(self, candidate, launch, enough, best):
        return (launch.run.on_a_slice or 0) * 1e-6

    def screen(self, candidate, launch, best):
        script = launch.run
        if script.workspace > 2**30:
            raise OutOfMemoryError("no room")
        self.screened.append(script.name)
        self.now += 0.01 + script.device * 1e-6
        return Timing((script.screened or script.device) * 1e-6, script.host * 1e-6)

    def time(self, launch, expected):
        script = launch.run
        stall = 50 if script.name not in self.timed else 1
        self.timed.append(script.name)
        return Burst(Timing(stall * script.device * 1e-6, script.host * 1e-6), 0, 1)

    def flaw(self, candidate, launch):
        return launch.run.fault and Flaw(launch.run.fault)


def search(*candidates, seconds=1.0, limit=None):
    found = Search(ScriptedBench(), Effort(seconds, limit))
    for candidate in candidates:
        if found.goes_on():
            found.attempt(candidate)
    return found, found.finish()


def winner(*candidates, **options):
    best = search(*candidates, **options)[1].trials[0]
    assert best.checked
    return best.name


def test_finalists_are_timed_in_shuffled_rounds_and_ranked_by_their_medians():
    found, ranking = search(
        Scripted("lucky", 104, screened=95), Scripted("best", 100), Scripted("far", 200)
    )
    assert [trial.name for trial in ranking.trials] == ["best", "lucky", "far"]
    assert ranking.trials[0].time == pytest.approx(100e-6)
    rounds = {tuple(found.bench.timed[i : i + 2]) for i in range(0, 10, 2)}
    assert rounds == {("best", "lucky"), ("lucky", "best")}


def test_cost_is_the_slower_of_device_and_host():
    assert winner(Scripted("chatty", 10, host=180), Scripted("quiet", 30)) == "quiet"
    assert winner(Scripted("slow", 9, host=60), Scripted("quick", 6, host=63)) == "quick"


def test_only_a_near_tie_goes_to_less_workspace():
    hungry = Scripted("hungry", 100, workspace=9)
    assert winner(hungry, Scripted("light", 100.5)) == "light"
    assert winner(hungry, Scripted("light", 104)) == "hungry"


def test_the_limit_and_faults_drop_candidates_with_their_reasons():
    _, ranking = search(
        Scripted("hungry", 10, workspace=9),
        Scripted("wrong", 20, fault="it skips an edge"),
        Scripted("refused", 30, raises=UnsupportedError("no stride")),
        Scripted("right", 90),
        limit=8,
    )
    text = str(Choice("right", 0, None, "timed", ranking.trials))
    assert ranking.trials[0].name == "right"
    assert all(
        f"dropped: {why}" in text for why in ("it needs more", "it skips an edge", "no stride")
    )


def test_the_fallbacks_for_lower_limits_are_checked_too():
    _, ranking = search(
        *(Scripted(str(i), 10 * i, workspace=size) for i, size in enumerate((8, 9, 4, 0, 0), 1))
    )
    assert [trial.checked for trial in ranking.trials] == [True, False, True, True, False]


def test_the_budget_stops_the_search_but_never_before_a_result():
    many = [Scripted(str(i), 100 - i) for i in range(50)]
    found, ranking = search(*many, seconds=0.1)
    assert found.bench.now <= 0.1
    assert not ranking.effort.finished
    assert search(*many)[1].effort.finished
    assert winner(Scripted("refused", 1, raises=UnsupportedError("no")), *many, seconds=0) == "0"


def test_a_candidate_that_is_slow_on_a_slice_runs_only_as_a_last_resort():
    slow, slower = Scripted("slow", 3e6, on_a_slice=3e6), Scripted("slower", 9e6, on_a_slice=9e6)
    assert search(slow, Scripted("quick", 50), slower)[0].bench.screened == ["quick"]
    assert search(slower, slow)[0].bench.screened == ["slow"]
    assert winner(Scripted("wrong", 50, fault="wrong"), slow) == "slow"


def test_a_shortage_of_memory_is_remembered():
    found, _ = search(Scripted("big", 1, raises=OutOfMemoryError("no room")), Scripted("small", 2))
    assert found.starved


def test_workspace_that_does_not_fit_makes_it_a_search_under_a_lower_limit():
    found, ranking = search(Scripted("big", 1, workspace=2**31), Scripted("small", 2))
    assert (found.starved, ranking.effort.workspace_limit) == (False, 2**31 - 1)
    assert ranking.trials[0].name == "small"


@pytest.mark.parametrize(
    ("done", "asked", "covers"),
    [
        (Effort(1), Effort(0.5, 8), True),
        (Effort(1), Effort(2), False),
        (Effort(1, finished=True), Effort(2), True),
        (Effort(1, 8, finished=True), Effort(1), False),
        (Effort(9, finished=True), Effort(1, exhaustive=True), False),
        (Effort(9, exhaustive=True), Effort(1), True),
    ],
)
def test_a_lesser_search_never_passes_for_a_fuller_one(done, asked, covers):
    assert done.covers(asked) == covers


def test_adaptive_tuning_waits_for_recurrence_and_keeps_to_its_share():
    now = 0.0
    pacer, spent = Pacer(lambda: now), 0
    for problem in range(2000):
        now += 0.1
        assert not pacer.grant(("rare", problem), 1)
        pacer.note_calls(problem, 2 * SHORTEST_SEARCH)
        if granted := pacer.grant(problem, 1):
            pacer.settle(granted, 1.2 * granted)
            now, spent = now + 1.2 * granted, spent + 1.2 * granted
    assert spent == pytest.approx(SHARE * now, rel=0.03)


def test_a_dropped_candidate_keeps_nothing_of_the_callers_alive():
    def caller():
        array = Scripted("the caller's", 0)
        search(Scripted("good", 5), Scripted("bad", 5, raises=UnsupportedError))
        return weakref.ref(array)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()


@pytest.mark.anywhere
def test_one_disturbed_slice_does_not_rule_an_engine_out(monkeypatch):
    from on_gpu import builder, first_precompiled, plain

    from cudnn_select.candidates import registry
    from cudnn_select.tuning.search import bounds

    times = iter([Timing(3e-3, 0), Timing(2e-5, 0)])
    monkeypatch.setattr(bounds.timer, "first_call", lambda _: next(times))
    solver = registry.parse(first_precompiled(p := plain(), "")).solver
    assert bounds.Bounds(p, builder(), 0.01)._seconds(solver, p) == 2e-5
