"""The real nox and noxfile, in a copy of the checkout whose `run` command exits as it is told."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mambatile_suites.cli.app import COMMANDS

pytest.importorskip("nox")

ROOT = Path(__file__).parents[3]
RUN = """
import os
from mambatile_suites.core.status import Status

def command(status: int = 0, require_gpu: bool = False) -> Status:
    print(__file__, require_gpu, os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
    if status < 0:
        os.kill(os.getpid(), -status)
    return Status(status)
"""


@pytest.fixture
def checkout(tmp_path):
    for folder in ("kernels", "reference", "suites/mambatile_suites", "suites/stacks"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("noxfile.py", "pyproject.toml"):
        shutil.copy(ROOT / file, tmp_path)
    (tmp_path / "suites/mambatile_suites/cli/run.py").write_text(RUN, encoding="utf-8")
    with_driver(tmp_path, "None")
    return tmp_path


def with_driver(checkout, driver):
    with (checkout / "kernels/mambatile/runtime/driver.py").open("a", encoding="utf-8") as file:
        file.write(f"\nfind_driver = lambda: {driver}\n")


def nox(checkout, *arguments):
    variables = {**os.environ, "PIP_NO_INDEX": "1", "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, "-m", "nox", *arguments]
    return subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True, check=False)


def environments(checkout):
    return list(checkout.glob(".nox/*/pyvenv.cfg"))


@pytest.mark.parametrize("status", [0, 1, 2, 3])
def test_the_main_jobs_exit_status_comes_out_of_nox_unchanged(checkout, status):
    result = nox(checkout, "--no-venv", "--", "--status", str(status))
    assert result.returncode == status
    assert result.stdout.startswith(str(checkout))
    assert environments(checkout) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_killed_job_is_not_called_wrong_or_slower(checkout):
    result = nox(checkout, "--no-venv", "--", "--status=-9")
    assert result.returncode == 2
    assert "killed" in result.stderr


def test_a_missing_dependency_is_not_called_wrong_or_slower(checkout):
    (checkout / "suites/mambatile_suites/cli/run.py").write_text("import not_installed", encoding="utf-8")
    result = nox(checkout, "--no-venv")
    assert result.returncode == 2
    assert "not_installed" in result.stderr


@pytest.mark.parametrize(
    ("driver", "arguments", "message"),
    [
        ("None", ["--", "--require-gpu"], "no NVIDIA GPU is visible"),
        ("Driver('535.1', (12, 2), [Card('H100', 90)])", [], "driver 535.1"),
        ("None", ["--no-venv", "--", "--with", "torch==2.12.0"], "--no-venv installs nothing"),
    ],
)
def test_what_cannot_work_is_status_2_before_anything_is_installed(checkout, driver, arguments, message):
    with_driver(checkout, driver)
    result = nox(checkout, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert environments(checkout) == []


@pytest.mark.parametrize(("option", "seen"), [("--require-gpu", ["True", "0"]), ("--no-gpu", ["False", "-1"])])
def test_the_job_learns_what_was_asked_of_the_gpu(checkout, option, seen):
    with_driver(checkout, "Driver('580.1', (13, 0), [Card('H100', 90)])")
    assert nox(checkout, "--no-venv", "--", option).stdout.split()[-2:] == seen


def test_every_command_has_a_session_and_only_the_main_job_is_the_default(checkout):
    sessions = {name: mark for mark, name in re.findall(r"^([*-]) (\w+) ->", nox(checkout, "--list").stdout, re.M)}
    assert sessions == dict.fromkeys([*COMMANDS, "tests", "lint", "lock"], "-") | {"run": "*"}
