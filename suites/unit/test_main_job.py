"""bench, accept, compare and run from end to end, on the CPU."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from commands import mambatile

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
    for private in (f'"{socket.gethostname()}"', str(project), sys.prefix + "/", str(Path(__file__).parents[2])):
        assert private not in text


def test_pytest_benchmarks_own_tool_reads_it(project):
    command = [sys.executable, "-m", "pytest_benchmark", "compare", str(baseline(project))]
    assert CASE in subprocess.check_output(command, text=True, cwd=project)


def test_a_slowdown_is_measured_again_and_fails_the_run(project):
    status, output = mambatile("run", *USERS, "--examples", 0, "--out", "slow", cwd=project, PLANTED="slow")
    assert "Measuring again, in a new process" in output, output
    assert "slower" in (project / "slow/report.md").read_text()
    assert status in (1, 3), output  # 3 if the machine's own speed moved as much, which a busy one's can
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
    ],
)
def test_what_cannot_be_judged_is_exit_2_with_its_cause(tmp_path, arguments, cause):
    status, output = mambatile(*arguments, cwd=tmp_path)
    assert (status, cause in output, "Traceback" in output) == (2, True, False), output
