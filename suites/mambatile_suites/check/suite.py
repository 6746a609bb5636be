"""The equivalence suite: cases are drawn here, and worker processes examine them.

Workers, because on a GPU most new shapes compile, one process compiles one kernel at a time, and a kernel that
crashes or hangs must cost only its own case.
"""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from mambatile.runtime.tuning.search import default_workers
from mambatile.runtime.workers import Pool, Worker
from mambatile_suites.check.entrants import COMPILING_SECONDS, Entrant, entrants_of
from mambatile_suites.check.entrants import CheckRequest as CheckRequest
from mambatile_suites.check.examine import Depth, Examination, Outcome
from mambatile_suites.check.isolation import Memory, Session
from mambatile_suites.check.plan import LEAST_MEMORY, Visit
from mambatile_suites.check.results import Finding, conclude
from mambatile_suites.check.shrink import Investigation
from mambatile_suites.check.subject import Subject, warm_up
from mambatile_suites.core.progress import Progress
from mambatile_suites.core.status import terminable
from mambatile_suites.gate.model import Checked, Stage

USABLE_MEMORY = 0.7  # of the GPU's; the rest is for the workers' contexts and the small cases
INTERLEAVED = 0.7  # of the jobs that compile nothing

Job = list[tuple[Entrant, Visit]]
Task = Callable[[Worker], object]


class Interrupted(KeyboardInterrupt):
    """The check was interrupted. This holds what it had found."""

    def __init__(self, step: Stage, results: list[Checked]) -> None:
        self.step, self.results = step, results


def check(request: CheckRequest, device: torch.device, extra: Sequence[Task] = ()) -> tuple[Stage, list[Checked]]:
    """Run the suite, and the `extra` tasks when the workers would be idle: after a user's cases, or before ours."""
    notes: list[str] = []
    on_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else 0
    run = Run(request, Memory(int(USABLE_MEMORY * memory)))
    extra = [partial(run.aside, task=task) for task in extra]
    with terminable(), Pool(request.workers or default_workers(device), preload=Subject.__module__) as pool:
        if on_gpu and not request.impls and not request.cases:
            pool.warm_up(warm_up, COMPILING_SECONDS)  # while the cases are drawn
            pool.start(extra)
            extra = ()
        entrants = entrants_of(request, device, notes, pool)
        try:
            run.judge(pool, entrants, extra)
        except KeyboardInterrupt:
            run.stopped.set()
    for entrant in entrants:
        entrant.tally.unfinished = run.stopped.is_set()
        if entrant.left_out:
            impl, hangs = entrant.tally.subject.impl, len(entrant.hangs())
            entrant.tally.notes.append(f"{impl} hung on {hangs} cases, so {entrant.left_out} like them were not run.")
    step, results = conclude([entrant.tally for entrant in entrants], notes)
    if run.stopped.is_set():
        raise Interrupted(step, results)
    return step, results


@dataclass
class Run:
    request: CheckRequest
    memory: Memory
    sessions: dict[Worker, Session] = field(default_factory=dict)
    stopped: threading.Event = field(default_factory=threading.Event)

    def judge(self, pool: Pool, entrants: list[Entrant], extra: Sequence[Task]) -> None:
        jobs = _jobs(entrants) if self.request.cases else _scheduled(_jobs(entrants))
        tasks: list[Task] = [*(partial(self.work, job=job) for job in jobs), *extra]
        with Progress("Checking", len(tasks)) as progress:
            for _ in pool.map(lambda worker, task: task(worker), tasks):
                progress.advance()
        if not self.request.cases:
            list(pool.map(self.explain, [entrant for entrant in entrants if entrant.tally.findings]))

    def aside(self, worker: Worker, task: Task) -> None:
        with self.memory.holding(1):  # so that a case which needs the whole GPU waits for it
            task(worker)

    def work(self, worker: Worker, job: Job) -> None:
        session = self._session(worker)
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
            session, supports = self._session(worker), entrant.implementation.supports
            investigation = Investigation(session, tally.subject, supports, self._timeout(entrant), tally.expected)
            tally.findings[0] = investigation.explain(tally.findings[0])

    def _session(self, worker: Worker) -> Session:
        return self.sessions.setdefault(worker, Session(worker, self.stopped))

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
        return any(visit.with_triton for _, visit in job), _compiling(job), not job[0][1].optional

    small = sorted((job for job in jobs if not job[0][1].memory), key=urgency, reverse=True)
    return [*filter(None, chains), *_interleaved(small)]


def _compiling(job: Job) -> int:
    """Return roughly how many kernels it compiles, or 0 where they were not counted."""
    return sum(visit.kernels * (3 if visit.depth == Depth.FULL else 1) for _, visit in job)


def _interleaved(jobs: list[Job]) -> list[Job]:
    """Spread most of the jobs that compile nothing among the others. The rest fill the end.

    A GPU serves one process at a time, so if all workers had such jobs at once they would spin, waiting for each other.
    """
    long: list[Job] = []
    short = deque[Job]()
    for job in jobs:
        (long if any(visit.kernels or visit.with_triton for _, visit in job) else short).append(job)
    pace, ordered, due = INTERLEAVED * len(short) / max(1, sum(map(_compiling, long))), [], 0.0
    for job in long:
        count, due = divmod(due + pace * _compiling(job), 1)
        ordered += [job, *(short.popleft() for _ in range(int(count)))]
    return [*ordered, *short]
