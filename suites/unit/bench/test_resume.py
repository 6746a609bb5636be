"""A benchmark that dies, hangs or is interrupted keeps what it measured, and `--resume` goes on from there."""

import json
import os
import time
from dataclasses import replace

import pytest
import torch
from faulty import sound
from synthetic_runs import measurement, run, save

from mambatile.runtime.workers import WorkerError
from mambatile_suites.bench import measure
from mambatile_suites.bench.job import Entry, Job
from mambatile_suites.bench.process import time_job
from mambatile_suites.bench.timer import Timer
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.findings import missing
from mambatile_suites.gate.model import Commit, Device, Skip
from mambatile_suites.gate.resume import finished_cases, read_earlier
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import judge
from mambatile_suites.operators.scan.case import Case

CPU = torch.device("cpu")
CASES = [Case.parse(f"b1-l{length}-h1-p4-n4-fp32-slow") for length in (4, 5, 6, 7, 8)]
SOUND, FRAIL = "faulty:sound", f"{__name__}:frail"


def frail(**inputs):
    if inputs["x"].shape[1] == 5:
        os._exit(9)
    return sound(**inputs)


def job_of(folder, impls, cases):
    entries = [Entry(impl, case) for case in cases for impl in impls]
    header = run(planned=[entry.pair for entry in entries], gated=impls, device=Device("cpu", "CPU")).header
    return Job(entries, replace(header, calibration=None), folder / "run.json")


class InProcess:
    """A timing process that needs no start. It raises what `mishaps` has for a case's length."""

    def __init__(self, **mishaps):
        self.mishaps, self.timed = mishaps, []

    def call(self, function, *arguments, timeout=None):
        if function is measure.measure_case:
            entries, _, culprit_file = arguments
            self.timed.append(length := entries[0].case.length)
            if (mishap := self.mishaps.get(f"l{length}")) and entries[-1].impl != SOUND:
                culprit_file.write_text(entries[-1].name)
                raise mishap
        return function(*arguments)

    def restart(self):
        pass


@pytest.mark.slow
def test_a_crash_costs_one_measurement_and_names_its_cause(tmp_path):
    job = job_of(tmp_path, [SOUND, FRAIL], CASES[:3])
    with Timer() as timer:
        assert time_job(job, CPU, timer)
    result = read_run(job.out)
    assert len(result.measurements) == 5
    reason = "It ended the benchmark process: crashed (exit status 9)"
    assert result.header.skipped == [Skip(FRAIL, CASES[1].name, "error", reason)]
    assert judge(result, None).status == Status.FAILED


def test_an_implementation_that_keeps_hanging_is_given_up(tmp_path):
    job, hang = job_of(tmp_path, [SOUND, FRAIL], CASES[:4]), WorkerError("no answer within 600 s", "")
    time_job(job, CPU, InProcess(l4=hang, l5=hang, l6=hang))
    result = read_run(job.out)
    assert [each.impl for each in result.measurements] == [SOUND] * 4
    assert [skip.kind for skip in result.header.skipped] == ["error"] * 3 + ["unavailable"]


def test_an_interrupted_run_says_what_is_missing_and_resumes_with_that_alone(tmp_path):
    job = job_of(tmp_path, ["mambatile-torch"], CASES[:3])
    assert not time_job(job, CPU, InProcess(l6=KeyboardInterrupt()))
    first = read_run(job.out)
    assert (missing(first), judge(first, None).status) == ([job.entries[2].pair], Status.CANNOT_JUDGE)

    timer = InProcess()
    assert time_job(job, CPU, timer, read_earlier(job.out, job.header))
    second = read_run(job.out)
    assert (timer.timed, second.measurements[:2], missing(second)) == ([6], first.measurements, [])
    assert "2 cases kept" in second.header.steps[0].summary
    assert all("median" in each["stats"] for each in json.loads(job.out.read_text())["benchmarks"])


def test_a_parent_that_is_killed_leaves_a_file_with_its_finished_cases(tmp_path, monkeypatch):
    job, seen = job_of(tmp_path, [SOUND], CASES[:2]), []
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)  # so that saving is never put off

    class Watching(InProcess):
        def call(self, function, *arguments, timeout=None):
            if function is measure.measure_case:
                seen.append(len(read_run(job.out).measurements))
            return super().call(function, *arguments)

    time_job(job, CPU, Watching())
    assert seen == [0, 1]


def test_noisy_and_out_of_memory_cases_are_measured_again_and_unsupported_ones_are_not():
    skipped = [Skip("tilegym", "large", "out-of-memory", ""), Skip("tilegym", "odd", "unsupported", "")]
    earlier = run(measurement(), measurement(case="shared", other_processes=1), skipped=skipped)
    assert finished_cases(earlier) == {"short", "odd"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"commit": Commit("f" * 40)}, "Commit"),
        ({"device": Device("cuda", "NVIDIA H200")}, "Device"),
        ({"planned": []}, "the cases or implementations"),
    ],
)
def test_another_run_is_never_resumed(tmp_path, change, cause):
    earlier = run(measurement())
    with pytest.raises(CannotJudgeError, match=f"differs in: {cause}"):
        read_earlier(save(tmp_path / "run.json", earlier), replace(earlier.header, **change))
