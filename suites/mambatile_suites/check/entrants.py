"""From a request to its entrants: each implementation and operator, with the cases that it gets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from mambatile.runtime.launch import Gpu, gpu_of
from mambatile.runtime.workers import Pool, Worker
from mambatile_reference.peers import MAMBA_SSM
from mambatile_suites.check.budget import within_budget
from mambatile_suites.check.examine import Outcome
from mambatile_suites.check.plan import Planner, Visit, default_draws, draw
from mambatile_suites.check.results import LEAST_CASES, Tally
from mambatile_suites.check.subject import Subject, configurations, gpu_for, launches_kernels
from mambatile_suites.core import registry, selection
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import (
    BACKENDS,
    CUTE,
    OURS,
    TORCH,
    Implementation,
    Language,
    UnavailableError,
    of_installed_peers,
)
from mambatile_suites.core.kept import REGRESSIONS, read_kept
from mambatile_suites.core.registry import resolve
from mambatile_suites.core.status import CannotJudgeError

COMPILING_SECONDS, PLAIN_SECONDS = 180.0, 60.0  # for one case: on a GPU or an interpreter, and otherwise
MOST_HANGS = 3


@dataclass(frozen=True)
class CheckRequest:
    impls: list[str]  # none: each of our backends
    cases: Sequence[NamedCase]  # none: the kept, the fixed and drawn ones
    examples: int | None  # None: the operator's share of the budget, until one fails
    seed: int
    timeout: float | None = None  # seconds for one case, compiling included
    operators: Sequence[str] = ()  # none: all for our backends, and for the rest their own with its gradients
    timed: Sequence[str] = ()  # the operators of the grid that follows, to which a user's functions then belong
    declared: str = ""
    kept: Sequence[NamedCase] = ()
    workers: int | None = None
    configuration: int | Literal["all"] | None = None
    budgeted: bool = False  # the main job's: the brief coverage, and on a GPU only what its budget of kernels allows


@dataclass
class Entrant:
    tally: Tally
    implementation: Implementation
    visits: list[Visit]
    timeout: float
    left_out: int = 0

    def hangs(self) -> list[NamedCase]:
        return [each.case for each in self.tally.findings if each.timed_out]

    def is_settled(self) -> bool:
        """Whether more cases would tell nothing new."""
        return bool(self.tally.findings) or any(
            each.outcome is Outcome.NO_GRADIENTS for each in list(self.tally.seen.values())
        )

    def would_hang(self, case: NamedCase) -> bool:
        """Whether it has every option that several hangs have in common."""
        hangs = self.hangs()
        return len(hangs) >= MOST_HANGS and frozenset.intersection(*(each.options for each in hangs)) <= case.options


def entrants_of(request: CheckRequest, device: torch.device, notes: list[str], pool: Pool) -> list[Entrant]:
    subjects = list(_subjects(request, device, notes))
    if (absence := MAMBA_SSM.absence()) and any(registry.load(e.operator).is_compared_with_triton for e in subjects):
        notes.append(f"Nothing was compared with Triton: {absence}")
    entrants = list(_entrants(request, device, _planners(subjects, device, pool)))
    if request.configuration is not None:
        entrants = [each for entrant in entrants for each in _pinned(entrant, request.configuration, device)]
    if request.budgeted and device.type == "cuda":
        _apply_budget(entrants, gpu_of(device), notes)
    return entrants


def _planners(subjects: list[Subject], device: torch.device, pool: Pool) -> dict[Subject, Planner]:
    """On a CPU, a user's function that turns out to launch kernels is planned for as mamba_ssm is."""
    planners = {}
    for subject in subjects:
        operator = registry.load(subject.operator)
        has_triton = not MAMBA_SSM.absence() and operator.is_compared_with_triton
        planners[subject] = Planner(operator, subject.resolve(device), device, has_triton)

    def probe(worker: Worker, subject: Subject) -> bool:
        try:
            return worker.call(launches_kernels, subject, planners[subject].probes(), timeout=PLAIN_SECONDS)
        finally:
            worker.renew()  # so that a replay needs none of these calls

    users = [each for each in subjects if registry.is_users(each.impl) and device.type == "cpu"]
    for subject, found in pool.map(probe, users):
        if found is True:
            interpreted = replace(planners[subject].implementation, language=Language.FOUND_OUT)
            planners[subject] = replace(planners[subject], implementation=interpreted)
    return planners


def _apply_budget(entrants: list[Entrant], gpu: Gpu, notes: list[str]) -> None:
    planned = sum(len(entrant.visits) for entrant in entrants)
    chosen = within_budget({each.tally.subject: each.visits for each in entrants}, read_kept(REGRESSIONS), gpu)
    for entrant in entrants:
        entrant.visits = chosen[entrant.tally.subject]
        entrant.tally.least = min(entrant.tally.least, len(entrant.visits))
    count, kernels = sum(map(len, chosen.values())), sum(visit.kernels for each in chosen.values() for visit in each)
    notes.append(f"These {count} cases compile {kernels} of our kernels. `mambatile check` runs all {planned}.")


def _entrants(request: CheckRequest, device: torch.device, planners: dict[Subject, Planner]) -> Iterator[Entrant]:
    drawn: dict[str, list[NamedCase]] = {}
    of_ours: dict[str, list[Visit]] = {}
    kept = [*request.kept, *read_kept(REGRESSIONS)]
    subjects = list(planners)
    checked = [registry.load(name) for name in dict.fromkeys(subject.operator for subject in subjects)]
    draws = default_draws(checked) if request.examples is None else request.examples
    for subject, planner in planners.items():
        operator, implementation = planner.operator, planner.implementation
        known = of_installed_peers(implementation.known_faults)
        if request.cases:
            visits, least = planner.chosen([case for case in request.cases if type(case) is operator.case]), 1
        else:
            if operator.name not in drawn:
                drawn[operator.name] = draw(operator, draws, request.seed)
            shown = [registry.parse_case(each.case) for each in known if device.type == "cuda" or not each.needs_gpu]
            own = [case for case in (*kept, *shown, *implementation.cases) if type(case) is operator.case]
            visits = planner.default(own, drawn[operator.name], request.examples is not None, request.budgeted)
            least = min(LEAST_CASES, len(operator.fixed) + len(drawn[operator.name]))
            if not request.impls and (repeats := implementation.repeats_ours):
                shared = {visit.case for visit in of_ours.get(operator.name, [])}
                visits = [e for e in visits if not (e.case in shared and repeats(e.case, gpu_for(e.case, device)))]
                least = min(least, len(visits))
                if not visits:
                    continue
        if subject.impl == OURS:
            of_ours[operator.name] = visits
        forward = registry.forward_of(operator.name).name
        how = implementation.how + f", {operator.function.__name__}" * (forward != registry.DEFAULT)
        how += ", gradients" * operator.is_gradients
        usual = COMPILING_SECONDS if device.type == "cuda" or implementation.interpreted else PLAIN_SECONDS
        is_extra = operator.is_gradients and replace(subject, operator=forward) in subjects
        tally = Tally(subject, how, least, known, optional=is_extra and subject.impl not in BACKENDS)
        tally.excluded = set() if request.cases else planner.excluded()
        yield Entrant(tally, implementation, visits, request.timeout or usual)


def _pinned(entrant: Entrant, wanted: int | str, device: torch.device) -> Iterator[Entrant]:
    """One for each configuration, with the cases that have so many."""
    subject = entrant.tally.subject
    replace(subject, configuration=0).resolve(device)
    counts = {
        visit.case: len(configurations(subject, visit.case, device)) for visit in entrant.visits if not visit.memory
    }
    most = max(counts.values(), default=0)
    if wanted != "all" and wanted not in range(most):
        raise CannotJudgeError(f"--configuration is {wanted}, but these cases have {most}, numbered from 0.")
    for index in range(most) if isinstance(wanted, str) else [wanted]:
        visits = [visit._replace(with_triton=False) for visit in entrant.visits if counts.get(visit.case, 0) > index]
        pinned = replace(subject, configuration=index)
        yield replace(entrant, tally=Tally(pinned, pinned.resolve(device).how), visits=visits)


def _subjects(request: CheckRequest, device: torch.device, notes: list[str]) -> Iterator[Subject]:
    # A name is that of one mode, and `module:OBJECT` brings its gradients along.
    named = [
        each.name for name in request.operators for each in registry.load(name).modes[: None if ":" in name else 1]
    ]
    asked = list(dict.fromkeys([registry.operator_of(case).name for case in request.cases] or named))
    if strays := [
        case for case in request.cases if named and not selection.is_among(registry.operator_of(case).name, named)
    ]:
        own = registry.operator_of(strays[0]).name
        raise CannotJudgeError(f"{strays[0].name} is a case of {own}, but --operator is {', '.join(named)}.")
    is_pinned = request.configuration is not None
    impls = request.impls or ([OURS] if is_pinned else _defaults(device, notes))
    for impl in impls:
        owners = selection.owners(impl, asked or request.timed)
        if asked:
            modes = [mode for mode in asked if selection.is_among(mode, owners)]
        elif is_pinned:
            modes = [registry.DEFAULT]
        elif impl in BACKENDS and impl not in (OURS, TORCH) and OURS in impls:
            modes = _beside_ours(impl)
        else:
            usual = [name for name in selection.forwards(request.timed) if name in owners]
            usual = usual or (owners[:1] if registry.is_users(impl) else _runnable(impl, device, notes))
            modes = [
                each.name for name in (owners if impl in BACKENDS else usual) for each in registry.load(name).modes
            ]
        if request.impls and not modes:
            raise CannotJudgeError(f"{impl} has no {' or '.join(asked)}: it computes {' and '.join(owners)}.")
        for mode in modes:
            if request.impls or impl in (OURS, TORCH) or mode in _beside_ours(impl):
                yield Subject(impl, mode, request.declared)


def _beside_ours(impl: str) -> list[str]:
    """Return the operators in which one of our backends has kernels that `mambatile` may pass over."""
    return [
        each.name
        for each in registry.built_in()
        if any(e.name == impl and e.repeats_ours for e in each.implementations)
    ]


def _runnable(impl: str, device: torch.device, notes: list[str]) -> list[str]:
    """Return a peer's usual operators, but for those that cannot run here while others can."""
    names, reasons = selection.usual(impl), {}
    for name in names:
        try:
            resolve(impl, device, name)
        except UnavailableError as error:
            reasons[name] = error
    if len(reasons) == len(names):
        return names
    notes += [f"{impl}'s {name} was not checked: {reason}" for name, reason in reasons.items()]
    return [name for name in names if name not in reasons]


def _defaults(device: torch.device, notes: list[str]) -> list[str]:
    from mambatile.runtime.toolchain import cutile_has_wheel

    try:
        resolve(OURS, device)
    except UnavailableError:
        if cutile_has_wheel():
            raise
        notes.append("The cuTile kernels were not checked: cuTile has no wheel for this platform.")
        return [TORCH]
    try:
        resolve(CUTE, device)
    except UnavailableError as error:
        notes.append(
            f"The Hopper kernel was not checked: {error}" + " The compile check compiles it." * (device.type == "cpu")
        )
        return [name for name in BACKENDS if name != CUTE]
    return list(BACKENDS)
