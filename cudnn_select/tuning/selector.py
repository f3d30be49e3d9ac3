"""One act of choosing: going down a list of candidates to the first that is fit to serve."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

from ..candidates.builder import Builder
from ..candidates.cudnn.ranking import like, safer_than
from ..candidates.kind import Candidate
from ..candidates.lowering import lower_within_limit
from ..candidates.registry import known
from ..candidates.repairing import with_repair
from ..candidates.rewrites.repair import RepairZeros
from ..errors import CudnnError, OutOfMemoryError, UnsupportedError, WrongResultError, warn_once
from ..lowlevel.driver import relaxed_capture
from ..policy import Policy
from ..problem import Problem
from ..program.executable import Executable
from ..program.steps import Flaw, Program
from ..runtime.capture import capture_kind
from ..runtime.context import current_context
from ..runtime.cuda import on_device
from .cache import Cache
from .checking.gate import Gate
from .choice import WRONG, Choice, Origin, Trial
from .plan import Plan
from .ranking import Effort, Ranking
from .store.format1 import Key

_LONGEST = 7 * 24 * 3600.0  # seconds; timeouts overflow not far beyond
_REFUSALS = UnsupportedError, CudnnError


def warn_of_memory(problem: Problem, remedy: str) -> None:
    warn_once("memory", f"the GPU is short of memory for the {problem}; {remedy}")


def untried(candidates: Iterable[Candidate]) -> Iterator[tuple[Candidate, Trial]]:
    return ((candidate, Trial(candidate.name)) for candidate in candidates)


def _after_each(
    entrants: Iterable[tuple[Candidate, Trial]], added: list[Candidate]
) -> Iterator[tuple[Candidate, Trial]]:
    """The entrants, each followed by whatever has been `added` while it was tried."""
    for entrant in entrants:
        yield entrant
        while added:
            yield from untried([added.pop()])


class Selector:
    def __init__(self, problem: Problem, policy: Policy, cache: Cache) -> None:
        """It chooses for the typical problem, and its plans run the `exact` one."""
        self.exact, self.problem, self.policy, self.cache = problem, problem.typical, policy, cache
        self.context = context = current_context()
        capture = capture_kind(context.stream)
        self.builder = Builder(context.handle, context.hardware, policy, cache.plans, capture)
        self.capturing = capture is not None

    @cached_property
    def key(self) -> Key:
        return Key.of(self.problem, self.policy, self.context.hardware)

    def effort(self, seconds: float, exhaustive: bool = False) -> Effort:
        policy = self.policy
        return Effort(
            min(seconds, _LONGEST), policy.workspace_limit, exhaustive, frugal=policy.frugal
        )

    def gate(self) -> Gate:
        return Gate(self.problem, self.key, self.policy, self.cache.checks)

    def executable(self, candidate: Candidate, p: Problem | None = None) -> Executable:
        """Raises UnsupportedError or CudnnError unless it can run within the policy."""
        p, shared = p or self.exact, self.context.executables
        key = p, candidate, self.policy.numerics(p.dtype), self.policy.workspace_limit
        found: Executable | None = shared.get(key)
        if found is None:
            program = lower_within_limit(candidate, p, self.builder)
            found = shared[key] = Executable(program, self.context, replay=True)
        return found

    def plan(self, choice: Choice, candidate: Candidate, executable: Executable) -> Plan:
        stated = self.exact, self.policy, self.cache
        return Plan(choice, executable, lambda: Selector(*stated).executable(candidate))

    def _chosen(
        self,
        candidate: Candidate,
        executable: Executable,
        trial: Trial,
        origin: Origin,
        dropped: Iterable[Trial] = (),
    ) -> Plan:
        program = executable.program
        trial = replace(trial, workspace=program.workspace, notes=program.notes)
        choice = Choice(trial.name, program.workspace, trial.time, origin, (trial, *dropped))
        return self.plan(choice, candidate, executable)

    def _flaw(self, gate: Gate, candidate: Candidate, program: Program) -> Flaw | None:
        """Raises OutOfMemoryError if it cannot be checked."""
        part = candidate.solver.enough_to_check(self.problem) if not candidate.rewrites else None
        if part and part != self.problem and not gate.is_settled(candidate, program):
            smaller = Selector(part, self.policy, self.cache)
            with smaller.gate() as its_gate:
                return smaller._flaw(its_gate, candidate, smaller.executable(candidate).program)
        if self.capturing and not gate.is_settled(candidate, program):
            # Nothing may wait for a captured stream, nor borrow the handle that serves it.
            with ThreadPoolExecutor(1) as aside:
                return aside.submit(self._flaw_aside, candidate, program).result()

        return gate.flaw(
            candidate, program, functools.partial(self.executable, candidate, self.problem)
        )

    def _flaw_aside(self, candidate: Candidate, program: Program) -> Flaw | None:

        # The stream comes first: cuDNN cannot even be set to the default one during a capture.
        with on_device(self.context.device), relaxed_capture(), self.context.private_stream:
            selector = Selector(self.exact, self.policy, self.cache)
            selector.builder.capture = self.builder.capture
            with selector.gate() as gate:
                return selector._flaw(gate, candidate, program)

    def _is_known(self, gate: Gate, candidate: Candidate) -> bool:
        """This loads no kernel, for which there may be no room."""
        with contextlib.suppress(*_REFUSALS, OutOfMemoryError):
            program = lower_within_limit(candidate, self.exact, self.builder)
            return gate.finding(candidate, program) is not None
        return False

    def first_fit(self, entrants: Iterable[tuple[Candidate, Trial]], origin: Origin) -> Plan:
        """The first that runs and passes the check. Its ranking also has those that did not.

        Failing that, one that could not be checked, or else the least imprecise.
        """
        dropped: list[Trial] = []
        unchecked: list[tuple[Candidate, Trial]] = []
        imprecise: list[tuple[Flaw, Candidate, Trial]] = []
        repairs: list[Candidate] = []
        with self.gate() as gate:
            for candidate, trial in _after_each(entrants, repairs):
                if unchecked and not gate.has_room and not self._is_known(gate, candidate):
                    unchecked.append((candidate, trial))
                    continue
                try:
                    program = (executable := self.executable(candidate)).program
                    flaw = program.suspect or self._flaw(gate, candidate, program)
                except OutOfMemoryError:
                    unchecked.append((candidate, trial))
                    if self.policy.deterministic:  # free memory must not sway it
                        break
                    continue
                except _REFUSALS as error:
                    dropped.append(Trial.refused(trial.name, error))
                    continue
                if flaw is None:
                    plan = self._chosen(
                        candidate, executable, replace(trial, checked=True), origin, dropped
                    )
                    return (
                        self._for_now(plan, "running a candidate that needs less")
                        if unchecked
                        else plan
                    )
                dropped.append(replace(trial, dropped=flaw.reason, checked=False, notes=(WRONG,)))
                if not flaw.wrong:
                    imprecise.append((flaw, candidate, trial))
                if flaw.repairable and (repaired := with_repair(candidate)):
                    repairs.append(repaired)
        if unchecked:
            return self._unchecked(unchecked, origin, dropped)
        if imprecise:
            flaw, candidate, trial = min(imprecise, key=lambda each: each[0].error)
            self._warn_of(flaw, f"nothing is as precise as promised, so {candidate.name} runs")
            others = [each for each in dropped if each.name != trial.name]
            trial = replace(trial, checked=False)
            return self._chosen(candidate, self.executable(candidate), trial, origin, others)
        raise self._nothing_runs(dropped)

    def _with_safer(
        self, entrants: Iterable[tuple[Candidate, Trial]]
    ) -> Iterator[tuple[Candidate, Trial]]:
        """Unusual geometry is kept from all but the plainest engines, if those can run it."""
        for candidate, trial in entrants:
            with contextlib.suppress(*_REFUSALS):
                if not self.policy.deterministic:
                    yield from untried(safer_than(candidate, self.problem, self.builder))
                yield candidate, replace(trial, checked=False)

    def _unchecked(
        self, entrants: Iterable[tuple[Candidate, Trial]], origin: Origin, dropped: list[Trial]
    ) -> Plan:
        """The first that can be loaded: cuBLAS and our kernels need room for that. Bars hold."""
        for each, its in self._with_safer(entrants):
            with contextlib.suppress(*_REFUSALS, OutOfMemoryError):
                if not (executable := self.executable(each)).program.suspect:
                    return self._for_now(
                        self._chosen(each, executable, its, origin, dropped),
                        "its choice is not checked yet",
                    )
        raise OutOfMemoryError(f"the GPU has no room to prepare the {self.problem}")

    def _for_now(self, plan: Plan, remedy: str) -> Plan:
        warn_of_memory(self.problem, remedy)
        return plan.for_now()

    def _warn_of(self, flaw: Flaw, what: str) -> None:
        warn_once(f"{what} {self.problem}", f"for the {self.problem}, {what}, though {flaw.reason}")

    def _nothing_runs(self, dropped: Iterable[Trial]) -> UnsupportedError:
        reasons = {trial.dropped: trial.name for trial in list(dropped)[::-1]}
        lines = [f"\n  {name}: {reason}" for reason, name in list(reasons.items())[::-1][:5]]
        why = "".join(lines) or " cuDNN has no engine for it"
        return UnsupportedError(f"cannot run the {self.problem}:{why}")

    def _as_pinned(self, candidate: Candidate) -> tuple[Executable, Flaw | None, bool]:
        """With its flaw, and whether it was checked. A bar that the check passes only warns."""
        executable = self.executable(candidate)
        suspect = executable.program.suspect
        try:
            with self.gate() as gate:
                flaw = self._flaw(gate, candidate, executable.program)
        except OutOfMemoryError:
            return executable, suspect, False
        return executable, flaw or (suspect and suspect._replace(wrong=False)), True

    def pinned(self, candidate: Candidate) -> Plan:
        """Programs rely on their pins, so only one that is plainly wrong is refused."""
        pin = candidate
        try:
            executable, flaw, checked = self._as_pinned(candidate)
            # Doubting zeros is slow on masked data, so only a pin gets that, and as a last resort.
            for repaired in filter(None, (with_repair(pin), with_repair(pin, RepairZeros))):
                if flaw and (flaw.wrong or flaw.repairable):
                    with contextlib.suppress(*_REFUSALS):
                        if (mended := self._as_pinned(repaired))[1] is None:
                            candidate, (executable, flaw, checked) = repaired, mended
            if flaw and flaw.wrong:
                raise WrongResultError(flaw.reason)
        except OutOfMemoryError:
            raise
        except _REFUSALS as error:
            refusal = self._nothing_runs([Trial(pin.name, dropped=str(error))])
            others = "".join(f"\n  {name}" for name in self._alternatives(pin))
            raise UnsupportedError(f"{refusal}\nThese can run it:{others or ' none'}") from None
        if flaw:
            self._warn_of(flaw, f"the pin {candidate.name} runs")
        trial = Trial(candidate.name, checked=checked and not flaw)
        plan = self._chosen(candidate, executable, trial, "pinned")
        return plan if checked else self._for_now(plan, "its pin is not checked yet")

    def _alternatives(self, pin: Candidate) -> list[str]:
        """A few candidates that can run, those most like the pin first."""
        groups = like(pin, self.problem, self.builder)

        def runs(candidate: Candidate) -> bool:
            with contextlib.suppress(*_REFUSALS):
                return candidate != pin and not self.executable(candidate).program.suspect
            return False

        return [c.name for group in groups for c in itertools.islice(filter(runs, group), 8)]

    def from_ranking(self, ranking: Ranking, origin: Origin) -> Plan | None:
        """The first of a ranking that fits the limit and passes."""
        trials = ranking.trials
        fitting = (t for t in trials if not t.dropped and self.policy.fits(t.workspace or 0))
        entrants = ((each, trial) for trial in fitting if (each := known(trial.name)))
        try:
            plan = self.first_fit(entrants, origin)
        except UnsupportedError:
            return None
        seen = {trial.name: trial for trial in plan.choice.ranking}
        whole = tuple(seen.pop(trial.name, trial) for trial in trials)
        plan.choice = replace(plan.choice, ranking=(*seen.values(), *whole))
        return plan
