"""The pytest plugin of a benchmark process: it runs a job's entries, and completes pytest-benchmark's JSON."""

import contextlib
import os
import pickle
import platform
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest
import torch

from mambatile_suites.benchmarks.job import Entry, Job
from mambatile_suites.benchmarks.measure import calibrate, kernel_seconds, measure_case
from mambatile_suites.gate.model import Header, Measurement, Skip
from mambatile_suites.gate.runfile import KEY, header_json, write_document
from mambatile_suites.implementations import default_device
from mambatile_suites.progress import Progress


class Bench:
    """Measures all of a case's implementations when the first is asked for, so that they can take turns."""

    def __init__(self, job: Job) -> None:
        self.job, self.device = job, default_device()
        self.profiling = self.device.type == "cuda"
        self.calibration = calibrate(self.device)
        self.results: dict[str, dict[str, Measurement | Skip]] = {}
        self.progress = Progress("Timing", len({entry.case for entry in job.entries}))

    def result(self, impl: str, case: str) -> Measurement | Skip:
        if case not in self.results:
            self.results[case] = measure_case([e for e in self.job.entries if e.case.name == case], self.device)
            with contextlib.suppress(RuntimeError):  # after a CUDA error, which is on record already
                torch.cuda.empty_cache()
            self.progress.advance(case)
        return self.results[case][impl]

    @pytest.fixture(scope="session")
    def bench(self) -> Iterator["Bench"]:
        with self.progress:
            yield self

    def pytest_keyboard_interrupt(self) -> None:
        self.profiling = False  # whoever interrupted may not wait long for the file

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize(("impl", "case"), [(entry.impl, entry.case.name) for entry in self.job.entries])

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        """pytest-benchmark's own has the host's name."""
        python = {
            "python_implementation": platform.python_implementation(),
            "python_version": platform.python_version(),
        }
        return {"system": platform.system(), "machine": platform.machine(), **python, "cpu": {"count": os.cpu_count()}}

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_commit_info(self) -> dict[str, Any]:
        return {"id": self.job.header.commit.id, "dirty": self.job.header.commit.dirty}

    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        entries = {(entry.impl, entry.case.name): entry for entry in self.job.entries}
        for benchmark in output_json["benchmarks"]:
            entry = entries[benchmark["params"]["impl"], benchmark["params"]["case"]]
            entry = replace(entry, configuration=benchmark["extra_info"]["configuration"])
            benchmark["extra_info"]["kernel_seconds"] = self._profile(entry)
        output_json[KEY] = header_json(self.header())

    def header(self) -> Header:
        skips = [each for results in self.results.values() for each in results.values() if isinstance(each, Skip)]
        header = self.job.header
        return replace(header, calibration=self.calibration, skipped=[*header.skipped, *skips])

    def _profile(self, entry: Entry) -> dict[str, float]:
        try:
            return kernel_seconds(entry, self.device) if self.profiling else {}
        except Exception:  # an extra, which must not cost the measurements: the profiler may not be permitted
            return {}

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if not self.job.out.exists() or not self.job.out.stat().st_size:  # it writes nothing without a benchmark
            write_document(self.job.out, {"benchmarks": [], "datetime": datetime.now(UTC).isoformat()}, self.header())


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--job", type=Path, help="The job that `mambatile bench` wrote.")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Bench(pickle.loads(config.getoption("job").read_bytes())))
