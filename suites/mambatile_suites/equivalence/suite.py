"""The equivalence suite. Hypothesis draws and shrinks here, and worker processes examine the cases.

Workers, because on a GPU most new shapes compile, one process compiles one kernel at a time, and a kernel that
crashes or hangs must cost only its own case.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

import hypothesis
import torch

from mambatile.runtime.tuning.search import default_workers
from mambatile.runtime.workers import Pool, Worker, WorkerError
from mambatile_reference.peers import MAMBA_SSM
from mambatile_suites.cases.case import DECAYS, DTYPES, Case
from mambatile_suites.cases.strategies import ANCHORS, cases
from mambatile_suites.equivalence.examine import examine
from mambatile_suites.equivalence.results import Examination, Tally, conclude
from mambatile_suites.gate.model import Checked, Step
from mambatile_suites.implementations import OURS, TORCH, UnavailableError, resolve
from mambatile_suites.progress import Progress

SHRINK_SECONDS = 30.0
STRATA = list(itertools.product(DTYPES, DECAYS))  # each gets its share of the examples, so that none is left to luck


@dataclass(frozen=True)
class Request:
    impls: list[str]  # none: our kernels and our PyTorch backend
    cases: list[Case]  # none: the anchors, and drawn ones
    examples: int
    seed: int
    timeout: float  # seconds for one case, compiling included


def check(request: Request, device: torch.device) -> tuple[Step, list[Checked]]:
    notes: list[str] = []
    tallies = [Tally(name, resolve(name, device).how) for name in request.impls or _defaults(device, notes)]
    if absence := MAMBA_SSM.absence():
        notes.append(f"Nothing was compared with Triton: {absence}")
    jobs: list[Case | tuple[str, str]] = [
        *(request.cases or ANCHORS),
        *([] if request.cases or not request.examples else STRATA),
    ]
    suite = Suite(request, tallies, with_triton=not absence, every_decay=device.type == "cuda")
    with Pool(min(len(jobs), default_workers(device))) as pool, Progress("Checking", len(jobs)) as progress:
        for job, _ in pool.map(suite.work, jobs):
            progress.advance(job.name if isinstance(job, Case) else "-".join(job))
    return conclude(tallies, notes)


def _defaults(device: torch.device, notes: list[str]) -> list[str]:
    from mambatile.runtime.toolchain import cutile_has_wheel

    try:
        resolve(OURS, device)
    except UnavailableError:
        if cutile_has_wheel():
            raise
        notes.append("The cuTile kernels were not checked: cuTile has no wheel for this platform.")
        return [TORCH]
    return [OURS, TORCH]


class _FaultError(Exception):
    pass


@dataclass
class Suite:
    request: Request
    tallies: list[Tally]
    with_triton: bool
    every_decay: bool  # on a GPU a shape costs its compilation, and more data for it next to nothing

    def work(self, worker: Worker, job: Case | tuple[str, str]) -> None:
        for tally in self.tallies:
            if not isinstance(job, Case):
                self._search(worker, tally, job)
            elif self._first_fault(worker, tally, [job]):
                tally.failures.append(job)

    def _search(self, worker: Worker, tally: Tally, stratum: tuple[str, str]) -> None:
        failing: dict[Case, Case] = {}  # by drawn case
        last: list[Case] = []
        deadline = math.inf

        @hypothesis.seed(self.request.seed * len(STRATA) + STRATA.index(stratum))
        @hypothesis.settings(
            max_examples=1 + math.ceil(self.request.examples / len(STRATA)),  # the first is always the simplest
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(cases(*stratum))
        def agrees(case: Case) -> None:
            nonlocal deadline
            # Past the deadline every new case counts as sound, which ends the shrinking where it stands.
            if case not in failing and time.monotonic() < deadline:
                others = [replace(case, decay=decay) for decay in DECAYS] if self.every_decay else []
                if wrong := self._first_fault(worker, tally, [case, *others]):
                    failing[case] = wrong
                    deadline = min(deadline, time.monotonic() + SHRINK_SECONDS)
            if case in failing:
                last[:] = [failing[case]]
                raise _FaultError

        if not self._has_shrunk_failure(tally):
            with contextlib.suppress(_FaultError):
                agrees()
            tally.failures += last

    def _has_shrunk_failure(self, tally: Tally) -> bool:
        return any(case not in ANCHORS for case in tally.failures)

    def _first_fault(self, worker: Worker, tally: Tally, candidates: Iterable[Case]) -> Case | None:
        for case in candidates:
            if case not in tally.seen:
                # Once the verdict is certain, Triton would only slow the shrinking down.
                with_triton = self.with_triton and not any(each.fault for each in list(tally.seen.values()))
                tally.seen[case] = self._examine(worker, tally.impl, case, with_triton)
            if tally.seen[case].fault:
                return case
        return None

    def _examine(self, worker: Worker, impl: str, case: Case, with_triton: bool) -> Examination:
        try:
            return worker.call(examine, impl, case, with_triton, timeout=self.request.timeout)
        except WorkerError as error:
            if "CUDA" in error.reason:  # such an error may stick to the process
                worker.stop()
            return Examination(fault=f"It failed: {error.reason}")
