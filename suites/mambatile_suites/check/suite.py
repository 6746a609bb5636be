"""The equivalence suite: cases are drawn here, and worker processes examine them.

Workers, because on a GPU most new shapes compile, one process compiles one kernel at a time, and a kernel that
crashes or hangs must cost only its own case.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch

from mambatile.runtime.launch import Gpu, gpu_of
from mambatile.runtime.tuning.search import default_workers
from mambatile.runtime.workers import Pool, Worker
from mambatile_reference.peers import MAMBA_SSM
from mambatile_suites.check.budget import within_budget
from mambatile_suites.check.examine import Depth, Examination, Outcome
from mambatile_suites.check.isolation import Memory, Session
from mambatile_suites.check.plan import LEAST_MEMORY, Planner, Visit, default_draws, draw
from mambatile_suites.check.results import LEAST_CASES, Finding, Tally, conclude
from mambatile_suites.check.shrink import Investigation
from mambatile_suites.check.subject import Subject, configurations, gpu_for, warm_up
from mambatile_suites.core import registry
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import (
    BACKENDS,
    OURS,
    TORCH,
    Implementation,
    UnavailableError,
    of_installed_peers,
)
from mambatile_suites.core.kept import REGRESSIONS, read_kept
from mambatile_suites.core.progress import Progress
from mambatile_suites.core.registry import resolve
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.model import Checked, Stage

COMPILING_SECONDS, PLAIN_SECONDS = 180.0, 60.0  # for one case: on a GPU or an interpreter, and otherwise
MOST_HANGS = 3
USABLE_MEMORY = 0.7  # of the GPU's; the rest is for the workers' contexts and the small cases


@dataclass(frozen=True)
class CheckRequest:
    impls: list[str]  # none: each of our backends
    cases: Sequence[NamedCase]  # none: the kept, the fixed and drawn ones
    examples: int | None  # None: the operator's share of the budget, until one fails
    seed: int
    timeout: float | None = None  # seconds for one case, compiling included
    operators: Sequence[str] = ()  # none: all for our backends, and the scan and its gradients for the rest
    declared: str = ""
    kept: Sequence[NamedCase] = ()
    workers: int | None = None
    configuration: int | Literal["all"] | None = None
    budgeted: bool = False  # on a GPU, only the cases that the main job's budget of kernels allows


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


Job = list[tuple[Entrant, Visit]]
Task = Callable[[Worker], object]


def check(request: CheckRequest, device: torch.device, extra: Sequence[Task] = ()) -> tuple[Stage, list[Checked]]:
    """Run the suite. The workers do the `extra` tasks as they run out of cases."""
    notes: list[str] = []
    if absence := MAMBA_SSM.absence():
        notes.append(f"Nothing was compared with Triton: {absence}")
    on_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else 0
    run = Run(request, Memory(int(USABLE_MEMORY * memory)))
    with Pool(request.workers or default_workers(device), preload=Subject.__module__) as pool:
        if on_gpu and not request.impls and not request.cases:
            pool.warm_up(warm_up, COMPILING_SECONDS)  # while the cases are drawn
        entrants = list(_entrants(request, device, notes))
        if request.configuration is not None:
            entrants = [each for entrant in entrants for each in _pinned(entrant, request.configuration, device)]
        if request.budgeted and on_gpu:
            _apply_budget(entrants, gpu_of(device), notes)
        jobs = _jobs(entrants) if request.cases else _scheduled(_jobs(entrants))
        tasks: list[Task] = [*(partial(run.work, job=job) for job in jobs), *extra]
        with Progress("Checking", len(tasks)) as progress:
            for _ in pool.map(lambda worker, task: task(worker), tasks):
                progress.advance()
        if not request.cases:
            list(pool.map(run.explain, [entrant for entrant in entrants if entrant.tally.findings]))
    for entrant in entrants:
        if entrant.left_out:
            impl, hangs = entrant.tally.subject.impl, len(entrant.hangs())
            entrant.tally.notes.append(f"{impl} hung on {hangs} cases, so {entrant.left_out} like them were not run.")
    return conclude([entrant.tally for entrant in entrants], notes)


def _apply_budget(entrants: list[Entrant], gpu: Gpu, notes: list[str]) -> None:
    planned = sum(len(entrant.visits) for entrant in entrants)
    chosen = within_budget({each.tally.subject: each.visits for each in entrants}, read_kept(REGRESSIONS), gpu)
    for entrant in entrants:
        entrant.visits = chosen[entrant.tally.subject]
        entrant.tally.least = min(entrant.tally.least, len(entrant.visits))
    count, kernels = sum(map(len, chosen.values())), sum(visit.kernels for each in chosen.values() for visit in each)
    notes.append(f"These {count} cases compile {kernels} of our kernels. `mambatile check` runs all {planned}.")


@dataclass
class Run:
    request: CheckRequest
    memory: Memory
    sessions: dict[Worker, Session] = field(default_factory=dict)

    def work(self, worker: Worker, job: Job) -> None:
        session = self.sessions.setdefault(worker, Session(worker))
        for entrant, visit in job:
            tally = entrant.tally
            if visit.optional and entrant.is_settled():
                continue
            if entrant.would_hang(visit.case) and not self.request.cases:
                entrant.left_out += 1
            elif visit.memory > self.memory.size and not self.request.cases:
                need = f"{visit.case.name} needs {visit.memory / 2**30:.0f} GiB, more than this GPU has to spare."
                tally.seen[visit.case] = Examination(Outcome.UNSUPPORTED, need)
            else:
                before = tuple(each.case for subject, each in session.history if subject == tally.subject)
                tally.seen[visit.case] = found = self._examine(session, entrant, visit)
                if found.fault and not tally.expected(visit.case, found.fault):
                    tally.findings.append(
                        Finding(visit.case, found.fault, before, timed_out=found.outcome is Outcome.TIMEOUT)
                    )

    def explain(self, worker: Worker, entrant: Entrant) -> None:
        """Shrink the simplest failure, and put it first."""
        tally, large = entrant.tally, {visit.case for visit in entrant.visits if visit.memory}
        tally.findings.sort(key=lambda each: (each.timed_out, each.case in large, len(each.case.name)))
        if tally.findings[0].case not in large:
            session, supports = self.sessions.setdefault(worker, Session(worker)), entrant.implementation.supports
            investigation = Investigation(session, tally.subject, supports, self._timeout(entrant), tally.expected)
            tally.findings[0] = investigation.explain(tally.findings[0])

    def _examine(self, session: Session, entrant: Entrant, visit: Visit) -> Examination:
        """Another worker's large case may have taken the memory, so a case that finds none gets a turn without them."""
        for size in (visit.memory, self.memory.size):
            with self.memory.holding(size):
                found = session.examine(entrant.tally.subject, visit, self._timeout(entrant))
            if found.outcome is not Outcome.OUT_OF_MEMORY:
                return found
        if found.crowded:
            return Examination(
                Outcome.NOT_JUDGED, f"{visit.case.name} found too little GPU memory free of other processes"
            )
        return found

    def _timeout(self, entrant: Entrant) -> float:
        """Once it has hung, it cannot pass, and the other cases need not each wait as long."""
        if not entrant.hangs() or self.request.timeout:
            return entrant.timeout
        return min(entrant.timeout, max([10, *(3 * each.seconds for each in list(entrant.tally.seen.values()))]))


def _entrants(request: CheckRequest, device: torch.device, notes: list[str]) -> Iterator[Entrant]:
    drawn: dict[str, list[NamedCase]] = {}
    kept = [*request.kept, *read_kept(REGRESSIONS)]
    subjects = list(_subjects(request, device, notes))
    checked = [registry.load(name) for name in dict.fromkeys(subject.operator for subject in subjects)]
    draws = default_draws(checked) if request.examples is None else request.examples
    for subject in subjects:
        operator, implementation = registry.load(subject.operator), subject.resolve(device)
        has_triton = not MAMBA_SSM.absence() and MAMBA_SSM.name in operator.peers
        planner = Planner(operator, implementation, device, has_triton)
        known = of_installed_peers(implementation.known_faults)
        if request.cases:
            visits, least = planner.chosen([case for case in request.cases if type(case) is operator.case]), 1
        else:
            if operator.name not in drawn:
                drawn[operator.name] = draw(operator, draws, request.seed)
            shown = [registry.parse_case(each.case) for each in known if device.type == "cuda" or not each.needs_gpu]
            own = [case for case in (*kept, *shown) if type(case) is operator.case]
            visits = planner.default(own, drawn[operator.name], exhaustive=request.examples is not None)
            least = min(LEAST_CASES, len(operator.fixed) + len(drawn[operator.name]))
            if not request.impls and (repeats := implementation.repeats_ours):
                visits = [visit for visit in visits if not repeats(visit.case, gpu_for(visit.case, device))]
                least = min(least, len(visits))
        is_default = operator.name in _default_modes()
        how = implementation.how + f", {operator.function}" * (not is_default) + ", gradients" * operator.is_gradients
        usual = COMPILING_SECONDS if device.type == "cuda" or implementation.interpreted else PLAIN_SECONDS
        is_extra = is_default and operator.is_gradients and replace(subject, operator=registry.DEFAULT) in subjects
        tally = Tally(subject, how, least, known, optional=is_extra and subject.impl not in BACKENDS)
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
    asked = list(dict.fromkeys([registry.operator_of(case).name for case in request.cases] or request.operators))
    is_pinned = request.configuration is not None
    impls = request.impls or ([OURS] if is_pinned else _defaults(device, notes))
    for impl in impls:
        if ":" in impl and len(asked) > 1 and set(asked) != set(_default_modes()):
            raise CannotJudgeError(f"{impl} is one function, so it cannot be checked as {' and '.join(asked)}.")
        has_all = impl in (OURS, TORCH)
        # The cuTile backends share one backward pass.
        is_covered = is_pinned or (impl in BACKENDS and not has_all and OURS in impls)
        usual = [registry.DEFAULT] if is_covered else registry.names() if has_all else _default_modes()
        for operator in asked or usual:
            if request.impls or has_all or operator == registry.DEFAULT:
                yield Subject(impl, operator, request.declared)


def _default_modes() -> list[str]:
    return [mode.name for mode in registry.load(registry.DEFAULT).modes]


def _defaults(device: torch.device, notes: list[str]) -> list[str]:
    from mambatile.runtime.toolchain import cutile_has_wheel

    try:
        resolve(OURS, device)
    except UnavailableError:
        if cutile_has_wheel():
            raise
        notes.append("The cuTile kernels were not checked: cuTile has no wheel for this platform.")
        return [TORCH]
    return list(BACKENDS)


def _jobs(entrants: list[Entrant]) -> list[Job]:
    """Group the visits by case, so that one worker makes its reference and compiles Triton's kernels once.

    A large case keeps no reference, and has a job for each implementation.
    """
    turns = itertools.zip_longest(*([(entrant, visit) for visit in entrant.visits] for entrant in entrants))
    jobs: defaultdict[object, Job] = defaultdict(list)
    for index, (entrant, visit) in enumerate(filter(None, itertools.chain(*turns))):
        jobs[index if visit.memory else visit.case].append((entrant, visit))
    return list(jobs.values())


def _scheduled(jobs: list[Job]) -> list[Job]:
    """Order the jobs so that the workers stay busy to the end: the longest first.

    The large cases would wait for each other's memory, so they are chained into three jobs.
    """
    large = [job[0] for job in jobs if job[0][1].memory]
    least = [(entrant, visit) for entrant, visit in large if visit.memory == LEAST_MEMORY]
    chains = [[(entrant, visit) for entrant, visit in large if visit.memory > LEAST_MEMORY], least[::2], least[1::2]]

    def urgency(job: Job) -> tuple[bool, int, bool]:
        visits = [visit for _, visit in job]
        work = sum(visit.kernels * (3 if visit.depth == Depth.FULL else 1) for visit in visits)
        return any(visit.with_triton for visit in visits), work, not visits[0].optional

    return [*filter(None, chains), *sorted((job for job in jobs if not job[0][1].memory), key=urgency, reverse=True)]
