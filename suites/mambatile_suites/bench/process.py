"""Running a job case by case. Whatever becomes of either process, the run file holds what was measured."""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import torch

from mambatile.runtime.workers import Ending, WorkerError
from mambatile_suites.bench import measure, store
from mambatile_suites.bench.job import Entry, Job
from mambatile_suites.bench.timer import Timer
from mambatile_suites.core.progress import Progress
from mambatile_suites.core.status import CannotJudgeError, terminable
from mambatile_suites.gate.findings import Pair, fault
from mambatile_suites.gate.merge import replace_measurements
from mambatile_suites.gate.model import Calibration, Measurement, Run, Skip
from mambatile_suites.gate.resume import finished_cases, resumed_step
from mambatile_suites.gate.wording import listed

MOST_DEATHS = 3  # after which an implementation gets no more cases
DRAFT_SHARE = 0.02  # of the time, at most, goes into saving the run so far
LOG_LINES = 8


def unfinished(job: Job, earlier: Run | None) -> list[Entry]:
    """A case is measured whole or not at all, because its implementations are interleaved."""
    done = finished_cases(earlier) if earlier else set()
    return [entry for entry in job.entries if entry.case.name not in done]


def write_start(job: Job, earlier: Run | None) -> None:
    """Write the run that is being resumed, or else one that says that everything is missing."""
    store.write_draft(job.out, earlier or Run(datetime.now(UTC).isoformat(), job.header, []))


def time_job(job: Job, device: torch.device, timer: Timer, earlier: Run | None = None) -> bool:
    """Write the run file, going on from `earlier` if it is given. False if the run was interrupted."""
    try:
        calibration = timer.call(measure.calibrate, device)
    except WorkerError as error:
        raise CannotJudgeError(f"The benchmark process cannot start: {_account(error)}") from None
    with tempfile.TemporaryDirectory() as folder:
        bench = _Bench(job, device, timer, Path(folder, "culprit_file"), calibration, earlier)
        try:
            with terminable():
                bench.measure(unfinished(job, earlier))
                bench.profile()
            finished = True
        except KeyboardInterrupt:
            finished = False
            print("Interrupted. To go on from here, give the same command --resume.", file=sys.stderr, flush=True)
        finally:
            timer.restart()  # which frees the GPU
            store.write_draft(job.out, bench.run())
    store.complete(job.out)
    return finished


def measure_again(job: Job, suspects: list[Pair], device: torch.device, timer: Timer) -> bool:
    """Replace the suspects' cases in the job's run file by a new process's. False if that was interrupted."""
    cases = {case for _, case in suspects}
    if not cases:
        return True
    print(f"Measuring again, in a new process: {listed(sorted(cases))}", flush=True)
    # The peers run again too: they take turns with the suspect, and show whether the machine has moved.
    with tempfile.TemporaryDirectory() as folder:
        entries = [entry for entry in job.entries if entry.case.name in cases]
        second = replace(job, entries=entries, out=Path(folder, job.out.name))
        finished = time_job(second, device, timer)
        replace_measurements(job.out, second.out)
    return finished


class _Bench:
    def __init__(
        self,
        job: Job,
        device: torch.device,
        timer: Timer,
        culprit_file: Path,
        calibration: Calibration,
        earlier: Run | None,
    ) -> None:
        self.job, self.device, self.timer, self.culprit_file = job, device, timer, culprit_file
        self.header = replace(job.header, calibration=calibration)
        self.results: dict[Pair, Measurement | Skip] = {}
        self.deaths = Counter[str]()
        self.next_draft = 0.0
        if earlier and earlier.header.calibration:  # which a blank one lacks
            steps = [*job.header.steps, resumed_step(earlier, calibration)]
            self.header = replace(job.header, calibration=earlier.header.calibration, steps=steps)
            self.results = {(each.impl, each.case): each for each in earlier.header.skipped}
            self.results |= {(each.impl, each.case): each for each in earlier.measurements}

    def run(self) -> Run:
        results = [self.results[entry.pair] for entry in self.job.entries if entry.pair in self.results]
        skipped = [*self.header.skipped, *(each for each in results if isinstance(each, Skip))]
        measurements = [each for each in results if isinstance(each, Measurement)]
        return Run(datetime.now(UTC).isoformat(), replace(self.header, skipped=skipped), measurements)

    def measure(self, entries: list[Entry]) -> None:
        cases = list(dict.fromkeys(entry.case for entry in entries))
        with Progress("Timing", len(cases)) as progress:
            for case in cases:
                self._save_now_and_then()
                for result in self._measure_case([entry for entry in entries if entry.case == case]):
                    if not _is_wrong(self.results.get((result.impl, result.case))):  # a race may not recur
                        self.results[result.impl, result.case] = result
                progress.advance(case.name)

    def profile(self) -> None:
        cases: dict[str, list[tuple[Entry, Measurement]]] = {}
        for entry in self.job.entries if self.device.type == "cuda" and self.job.profiled else []:
            if isinstance(each := self.results.get(entry.pair), Measurement) and not each.details.kernel_seconds:
                cases.setdefault(each.case, []).append((entry, each))
        for measured in cases.values():
            self._save_now_and_then()
            try:
                profiled = self.timer.call(measure.profile, measured, self.device, timeout=self.job.timeout)
            except WorkerError as error:
                print(f"warning: some kernels were not profiled: {error.reason}", file=sys.stderr)
                return
            self.results |= {(each.impl, each.case): each for each in profiled}

    def _measure_case(self, entries: list[Entry]) -> Iterator[Measurement | Skip]:
        """Whoever takes the process down is left out, and the others start again in a new one."""
        for entry in entries:
            if self.deaths[entry.name] >= MOST_DEATHS:
                yield Skip(*entry.pair, "unavailable", f"not tried: it ended the process on {MOST_DEATHS} other cases")
        entries = [entry for entry in entries if self.deaths[entry.name] < MOST_DEATHS]
        while entries:
            self.culprit_file.write_text("", encoding="utf-8")
            try:
                limit = self.job.timeout
                yield from self.timer.call(measure.measure_case, entries, self.device, self.culprit_file, timeout=limit)
                return
            except WorkerError as error:
                self.timer.restart()
                print(f"warning: on {entries[0].case.name}: {_account(error)}", file=sys.stderr, flush=True)
                name = self.culprit_file.read_text(encoding="utf-8")
                self.deaths[name] += 1
                culprits = [entry for entry in entries if entry.name == name]
                yield from (_casualty(entry, error, blamed=bool(culprits)) for entry in culprits or entries)
                entries = [entry for entry in entries if culprits and entry not in culprits]

    def _save_now_and_then(self) -> None:
        if (start := time.monotonic()) >= self.next_draft:
            store.write_draft(self.job.out, self.run())
            self.next_draft = start + min(time.monotonic() - start, 1) / DRAFT_SHARE


def _is_wrong(result: Measurement | Skip | None) -> bool:
    return result.kind == "error" if isinstance(result, Skip) else bool(result and fault(result))


def _casualty(entry: Entry, error: WorkerError, blamed: bool) -> Skip:
    if error.ending is Ending.KILLED:
        return Skip(
            *entry.pair, "out-of-memory", "the benchmark process was killed, as when the host's memory runs out"
        )
    if blamed:
        return Skip(*entry.pair, "error", f"It ended the benchmark process: {error.reason}")
    return Skip(*entry.pair, "unavailable", f"the benchmark process ended while making the inputs: {error.reason}")


def _account(error: WorkerError) -> str:
    return "\n".join([error.reason, *error.log.strip().splitlines()[-LOG_LINES:]])
