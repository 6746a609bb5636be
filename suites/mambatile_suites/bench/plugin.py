"""The pytest plugin that offers a draft's measurements as tests, and keeps the host's name out of the JSON."""

import os
import platform
from pathlib import Path
from typing import Any

import pytest

from mambatile_suites.gate.model import Measurement, Run
from mambatile_suites.gate.runfile import read_run


class Draft:
    def __init__(self, run: Run) -> None:
        self.commit = run.header.commit
        self.measurements = {(each.impl, each.case): each for each in run.measurements}

    @pytest.fixture
    def measurement(self, impl: str, case: str) -> Measurement:
        return self.measurements[impl, case]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize(("impl", "case"), list(self.measurements))

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        python = {
            "python_implementation": platform.python_implementation(),
            "python_version": platform.python_version(),
        }
        return {"system": platform.system(), "machine": platform.machine(), **python, "cpu": {"count": os.cpu_count()}}

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_commit_info(self) -> dict[str, Any]:
        return {"id": self.commit.id, "dirty": self.commit.dirty}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--draft", type=Path, help="The measurements that `mambatile bench` made.")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Draft(read_run(config.getoption("draft"))))
