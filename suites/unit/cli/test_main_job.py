"""bench, accept, compare and run from end to end, on the CPU."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from commands import mambatile
from synthetic_runs import save, typical
from typer.testing import CliRunner

from mambatile_suites.check import suite
from mambatile_suites.cli.app import application

CASE = "b1-l32-h2-p8-n8-fp32-slow-D-init"
USERS = ("--impl", "faulty:switchable", "--case", CASE)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder with a baseline of their own function."""
    folder = tmp_path_factory.mktemp("project")
    for command in (("bench", *USERS), ("accept", "--reason", "first")):
        status, output = mambatile(*command, cwd=folder)
        assert status == 0, output
    return folder


def baseline(project):
    [path] = project.glob("baselines/cpu/*/smoke.json")
    return path


def test_a_run_file_has_samples_and_provenance_and_nothing_of_this_machine(project):
    text = baseline(project).read_text()
    [benchmark] = json.loads(text)["benchmarks"]
    assert benchmark["params"] == {"impl": "faulty:switchable", "case": CASE}
    assert len(benchmark["stats"]["data"]) == 64
    assert benchmark["extra_info"]["error"] < 1e-5
    assert "torch" in json.loads(text)["mambatile"]["stack"]["packages"]
    for private in (f'"{socket.gethostname()}"', str(project), sys.prefix + "/", str(Path(__file__).parents[3])):
        assert private not in text


def test_pytest_benchmarks_own_tool_reads_it(project):
    command = [sys.executable, "-m", "pytest_benchmark", "compare", str(baseline(project))]
    assert CASE in subprocess.check_output(command, text=True, cwd=project)


@pytest.mark.slow
def test_a_slowdown_is_measured_again_and_fails_the_run(project):
    shutil.copytree(baseline(project).parent, project / "perf/cpu/an-older-stack")
    arguments = "run", *USERS, "--no-check", "--baselines", "perf", "--out", "slow"
    status, output = mambatile(*arguments, cwd=project, PLANTED="slow")
    assert "Measuring again, in a new process" in output, output
    assert "slower" in (project / "slow/report.md").read_text()
    assert status in (1, 3), output  # 3 if the machine's own speed moved as much, which a busy one's can
    assert mambatile("report", project / "slow/run.json", cwd=project / "slow")[0] == status
    replay = shlex.split(re.search("Replay: mambatile (.*)", output)[1])
    assert mambatile(*replay, cwd=project, PLANTED="slow")[0] in (1, 3)
    assert mambatile("compare", baseline(project), baseline(project))[0] == 0


def test_wrong_numbers_fail_a_benchmark_and_cannot_be_accepted(project):
    status, output = mambatile("bench", *USERS, "--out", "wrong.json", cwd=project, PLANTED="wrong")
    assert status == 1, output
    assert mambatile("accept", "wrong.json", "--reason", "oops", cwd=project)[0] == 1


def test_on_a_cpu_the_benchmark_of_ours_says_what_it_timed(tmp_path):
    status, output = mambatile("bench", "--case", CASE, cwd=tmp_path)
    assert status == 0, output
    assert "mambatile (PyTorch chunked)" in output
    assert "No GPU speed was measured" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("run", "--require-gpu"), "A GPU is required"),
        (("tune",), "A GPU is required"),
        (("bench", "--grid", "quik"), "There is no grid 'quik'"),
        (("run", "--baseline", "absent.json"), "Cannot read absent.json"),
        (("run", "--baselines", "basleines"), "basleines, which is not a folder"),
    ],
)
def test_what_cannot_be_judged_is_exit_2_with_its_cause(tmp_path, arguments, cause):
    status, output = mambatile(*arguments, cwd=tmp_path)
    assert (status, cause in output, "Traceback" in output) == (2, True, False), output


# A user's own folder, outside git. Its kernel is right on the benchmark's case, and imports its core only when called.
KERNEL = """
from mambatile_suites.testing import supports

@supports(gradients=False, length=[32], heads=[2], groups=[1], headdim=[8], dstate=[8], batch=[1])
def scan(**inputs):
    from core import scan
    return scan(**inputs)
"""
MINE = ("--impl", "mine:scan", "--case", CASE)


def users_folder(folder, core):
    (folder / "mine.py").write_text(KERNEL)
    (folder / "core.py").write_text(f"from faulty import {core} as scan")
    return folder


@pytest.mark.slow
def test_a_failed_check_ends_with_its_cause_and_survives_every_resume(tmp_path):
    folder = users_folder(tmp_path, "forgets_the_gate")
    status, output = mambatile("run", *MINE, "--examples", 0, cwd=folder)
    assert status == 1, output
    for command in ("bench", "run"):
        status, output = mambatile(command, *MINE, "--resume", cwd=folder)
        assert status == 1, output
        *_, cause, replay = [line for line in output.splitlines() if line.startswith("  ")]
        assert cause.startswith("  The worst is at")
        assert replay.startswith("  Replay: mambatile check --impl mine:scan --case ")
    assert mambatile("accept", "--reason", "hidden", cwd=folder)[0] == 1


@pytest.mark.slow
def test_an_edited_kernel_is_not_resumed_and_its_last_pass_is_set_aside(tmp_path):
    assert mambatile("bench", *MINE, cwd=users_folder(tmp_path, "sound"))[0] == 0
    before = (tmp_path / "results/run.json").read_bytes()
    status, output = mambatile("bench", *MINE, "--resume", cwd=users_folder(tmp_path, "one_percent_low"))
    assert (status, "source files" in output) == (2, True), output
    assert mambatile("accept", "--reason", "stale", cwd=tmp_path)[0] == 2
    assert (tmp_path / "results/run.json.previous").read_bytes() == before
    status, output = mambatile("bench", *MINE, "--resume", cwd=users_folder(tmp_path, "sound"))
    assert (status, "Timing: 0/0" in output) == (0, True), output


def test_a_run_that_is_interrupted_in_its_check_is_no_pass(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(suite, "check", interrupt)
    save(Path("results/run.json"), typical())
    app = application(("run", "report"))
    assert CliRunner().invoke(app, ["run", *USERS]).exit_code == 2
    result = CliRunner().invoke(app, ["report"])
    assert (result.exit_code, "interrupted" in result.output) == (2, True)
