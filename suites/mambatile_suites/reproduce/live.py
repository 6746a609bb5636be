"""Measuring the parts of a reproduction on this GPU."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from mambatile_reference.peers.tilegym import LARGEST_CHUNK
from mambatile_suites.bench import process, tuning
from mambatile_suites.bench.job import BenchRequest, Entry, Job
from mambatile_suites.bench.plan import plan, stored_records
from mambatile_suites.bench.precompile import precompile
from mambatile_suites.bench.timer import Timer
from mambatile_suites.core.claim import BENCHMARK
from mambatile_suites.gate.baselines import Lookup
from mambatile_suites.gate.model import Run, Stack
from mambatile_suites.gate.resume import read_earlier
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.timing import unsteadiness
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.grids import GRIDS
from mambatile_suites.reproduce import ablation
from mambatile_suites.reproduce.evidence import (
    ABLATION,
    AUTO,
    CHUNKS,
    FUSED,
    MODELS,
    OPTIONS,
    PEERS,
    PUBLISHED,
    REPEAT,
    THREE_KERNEL,
    TILEGYM,
    path_of,
)
from mambatile_suites.reproduce.verdict import disagreements

MAIN = [AUTO, THREE_KERNEL, *PEERS]
IMPLS = {PUBLISHED: MAIN, REPEAT: MAIN, ABLATION: [THREE_KERNEL, FUSED]}  # the other parts time ours and the peers


@dataclass(frozen=True)
class Setup:
    device: torch.device
    stack: Stack
    out: Path
    baselines: Path | None
    tuned: bool
    threshold: float

    def measure(self, parts: list[str], resume: bool) -> None:
        """Write each part's run file. After an interruption the later ones say that all is missing."""
        with ExitStack() as stack:
            timers = [stack.enter_context(Timer()) for _ in parts]  # each part has a process of its own
            self.tune_peers(parts)
            jobs = [self.job(part) for part in parts]
            earlier = [read_earlier(job.out, job.header) if resume else None for job in jobs]
            for job, run in zip(jobs, earlier, strict=True):
                process.write_start(job, run)
            wanted = [process.unfinished(*each) for each in zip(jobs, earlier, strict=True)]
            precompile([entry for entries in wanted for entry in entries], self.device)
            for job, timer, run, entries in zip(jobs, timers, earlier, wanted, strict=True):
                print(f"{job.out}: {len(entries)} of {len(job.entries)} measurements to make", flush=True)
                if not self._time(job, timer, run):
                    return
            if REPEAT in parts:
                self._settle(jobs[parts.index(PUBLISHED)], jobs[parts.index(REPEAT)], timers[0])

    def tune_peers(self, parts: list[str]) -> None:
        """An untuned peer would make any ratio meaningless, so one that lacks a record is searched first."""
        names = [name for part in parts if part not in (ABLATION, REPEAT) for name in GRIDS[part]]
        cases, folders = [Case.parse(name) for name in names], stored_records(self.baselines, self.device)
        studies = [
            study
            for space in tuning.spaces(PEERS, self.device)
            for study in tuning.studies(space, tuning.unserved(space, cases, folders, self.device), self.device)
        ]
        tuning.search(studies, self.device)

    def job(self, part: str) -> Job:
        grid, path = PUBLISHED if part == REPEAT else part, path_of(self.out, part)
        impls, peers = (IMPLS[part], ()) if part in IMPLS else ([AUTO], PEERS)
        request = BenchRequest(impls, grid, [], Lookup(self.baselines), self.tuned, path, peers=peers)
        job, _ = plan(request, self.device, self.stack)
        entries = [variant for entry in job.entries for variant in _variants(entry, part)]
        planned = [*(entry.pair for entry in entries), *((skip.impl, skip.case) for skip in job.header.skipped)]
        # Only ours is gated, so that the file can be the baseline of `mambatile run` on its grid.
        header = replace(job.header, grid=part, planned=planned, gated=job.header.gated[:1])
        return replace(job, entries=entries, header=header, profiled=part in (PUBLISHED, MODELS, OPTIONS))

    def _time(self, job: Job, timer: Timer, earlier: Run | None) -> bool:
        if not process.time_job(job, self.device, timer, earlier):
            return False
        measured = read_run(job.out).measurements
        noisy = [(each.impl, each.case) for each in measured if unsteadiness(each, self.threshold)]
        return process.measure_again(job, noisy, self.device, timer)

    def _settle(self, first: Job, second: Job, timer: Timer) -> None:
        """Measure a point once more if the two runs differ on it. Either may have been disturbed, so both are."""
        suspects = disagreements(read_run(first.out), read_run(second.out), self.threshold)
        if process.measure_again(first, suspects, self.device, timer):
            process.measure_again(second, suspects, self.device, timer)


def _variants(entry: Entry, part: str) -> Iterator[Entry]:
    assert isinstance(entry.case, Case)
    if part == CHUNKS:  # leave out the sizes that would only repeat another
        size = entry.case.chunk_size
        if (entry.impl == AUTO and size != BENCHMARK.chunk_size) or (entry.impl == TILEGYM and size > LARGEST_CHUNK):
            return
    if entry.impl != THREE_KERNEL or not (tuned := entry.configuration):
        yield entry
        return
    if tuned["layout"]["chunk"] != BENCHMARK.chunk_size:
        tuned = tuned | {"layout": tuned["layout"] | {"chunk": BENCHMARK.chunk_size}}
        entry = replace(entry, configuration=tuned, source=f"{entry.source}, at chunk {BENCHMARK.chunk_size}")
    yield entry
    if part == ABLATION:
        from mambatile.ssd.three_kernel import Config  # cuTile has no wheel for some platforms

        for name, configuration in ablation.variants(tuned, asdict(Config())).items():
            yield replace(entry, configuration=configuration, source=ABLATION, variant=name)
