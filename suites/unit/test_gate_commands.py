import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from synthetic_runs import STACK, document, measurement, run, save, typical
from typer.testing import CliRunner

from mambatile_suites.cli.app import application
from mambatile_suites.gate.runfile import read_run

OWN_STACK = replace(STACK, name="made-up")  # which no shipped baseline has
STORED = Path("baselines/nvidia-h100-80gb-hbm3/made-up/quick.json")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mambatile(*arguments):
    return CliRunner().invoke(application(("compare", "accept", "report")), list(map(str, arguments)))


def measure(made):
    return save(Path("results/run.json"), replace(made, header=replace(made.header, stack=OWN_STACK)))


def test_compare_judges_the_samples_and_not_the_stored_median():
    base = save(Path("base.json"), typical())
    edited = document(typical())
    edited["benchmarks"][0]["stats"]["median"] *= 2
    Path("new.json").write_text(json.dumps(edited))
    assert mambatile("compare", base, "new.json").exit_code == 0
    edited["benchmarks"][0]["stats"]["data"] = [1.05 * each for each in edited["benchmarks"][0]["stats"]["data"]]
    Path("new.json").write_text(json.dumps(edited))
    result = mambatile("compare", base, "new.json")
    assert result.exit_code == 1
    assert result.output.splitlines()[-1] == "Failed: mambatile is 5.0% slower on short."


@pytest.mark.parametrize(
    ("threshold", "status"),
    [("0.2", 0), ("20%", 0), ("0.5%", 1), *((bad, 2) for bad in ("5", "0", "-1%", "nan", "inf%", "5,5%", ""))],
)
def test_a_threshold_is_a_fraction_or_a_percentage(threshold, status):
    result = mambatile("compare", save(Path("a"), typical()), save(Path("b"), typical(1.1)), "--threshold", threshold)
    assert result.exit_code == status
    assert ("--threshold is" in result.output) == (status == 2)


def test_a_missing_baseline_is_one_line_and_exit_2():
    result = mambatile("compare", "absent.json", measure(typical()))
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert "absent.json" in result.output


def test_an_accepted_run_keeps_its_reason_and_gates_the_next():
    measure(typical())
    assert "speed not gated" in mambatile("report").output
    assert mambatile("accept", "--reason", "first run").exit_code == 0
    stored = read_run(STORED)
    assert (stored.header.accepted.reason, stored.measurements) == ("first run", typical().measurements)

    measure(typical(1.1, seed=1))
    assert mambatile("report").exit_code == 1
    assert Path("results/report.md").read_text(encoding="utf-8").startswith("### Failed")
    result = mambatile("accept", "--reason", "slower, and worth it")
    assert result.exit_code == 0
    assert "slower on long" in result.output
    assert mambatile("report").exit_code == 0


def test_accept_writes_to_the_folder_that_is_named():
    assert mambatile("accept", measure(typical()), "--reason", "mine", "--baselines", "own").exit_code == 0
    assert Path("own", *STORED.parts[1:]).is_file()
    assert not STORED.exists()


@pytest.mark.parametrize(
    ("made", "status", "words"),
    [
        (run(measurement(fault="off")), 1, "is wrong"),
        (run(measurement(), planned=[("mambatile", "short"), ("tilegym", "short")]), 2, "ended before"),
        (run(), 2, "no measurement"),
        (run(measurement(other_processes=1)), 3, "another process"),
        (run(replace(measurement(), seconds=np.linspace(1e-4, 2e-4, 64).tolist())), 3, "a run just like it"),
    ],
)
def test_accept_refuses_a_wrong_incomplete_or_inconclusive_run(made, status, words):
    result = mambatile("accept", measure(made), "--reason", "why")
    assert result.exit_code == status
    assert words in result.output
    assert not Path("baselines").exists()


@pytest.mark.parametrize("reason", [" ", "..."])
def test_accept_needs_a_reason(reason):
    assert mambatile("accept", measure(typical()), "--reason", reason).exit_code == 2
    assert not Path("baselines").exists()


def test_a_baseline_shrinks_only_on_request():
    mambatile("accept", measure(typical()), "--reason", "whole")
    before = STORED.read_bytes()
    result = mambatile("accept", measure(run(measurement())), "--reason", "part")
    assert (result.exit_code, STORED.read_bytes()) == (2, before)
    assert "lacks 3 measurements" in result.output
    assert mambatile("accept", "--reason", "part", "--allow-fewer").exit_code == 0
    assert len(read_run(STORED).measurements) == 1


def test_a_history_folder_that_is_not_there_is_an_error():
    result = mambatile("report", measure(typical()), "--history", "absent")
    assert result.exit_code == 2
    assert "not a folder" in result.output


def test_reporting_needs_neither_torch_nor_a_unicode_terminal():
    path = measure(run(measurement(case="长")))
    program = "import sys; sys.modules['torch'] = None; from mambatile_suites.cli.app import main; main()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", program, "report", path], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b" us" in done.stdout
    assert "长" in Path("results/report.html").read_text(encoding="utf-8")
