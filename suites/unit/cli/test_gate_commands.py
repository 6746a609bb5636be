import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from synthetic_runs import STACK, document, measurement, run, save, typical
from typer.testing import CliRunner

from mambatile_suites.cli import accept
from mambatile_suites.cli.app import application
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.comparison import Comparison
from mambatile_suites.gate.model import Shard
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.report import report_paths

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
    headline, cause, *_, replay = result.output.rpartition("\n\n")[2].splitlines()
    assert headline == "Failed: mambatile is 5.0% slower on short."
    assert "30.0 µs -> 31." in cause
    assert replay.endswith("--baseline base.json --impl mambatile --case short")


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
    result = mambatile("accept", "--reason", "slower, and worth it", "--allow-slower")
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
    result = mambatile("accept", measure(run(measurement(seconds=30e-6))), "--reason", "part")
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
    done = subprocess.run([sys.executable, "-c", program, "report", "-v", path], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b" us" in done.stdout
    assert "长" in Path("results/report.html").read_text(encoding="utf-8")


def accepts(made, *flags):
    return mambatile("accept", measure(made), "--reason", "why", *flags).exit_code


def test_a_slower_run_is_stored_only_on_request():
    assert accepts(typical()) == 0
    before = STORED.read_bytes()
    result = mambatile("accept", measure(typical(3.0)), "--reason", "why")
    assert (result.exit_code, STORED.read_bytes()) == (1, before)
    assert "200.0% slower on long" in result.output
    assert "--allow-slower" in result.output


def test_small_losses_are_counted_from_the_best_accepted_time():
    assert [accepts(typical(factor)) for factor in (1.1, 1.0, 1.02, 1.02**2)] == [0, 0, 0, 1]
    assert accepts(typical(1.02**2), "--allow-slower") == 0
    assert [accepts(typical(1.02**power)) for power in (3, 4)] == [0, 1]


@pytest.mark.parametrize(("name", "first", "step"), [("peak_bytes", 2**30, 1.04), ("error", 1e-3, 1.2)])
def test_so_are_memory_and_error(name, first, step):
    amounts = [type(first)(first * step**power) for power in range(3)]
    assert [accepts(run(measurement(**{name: amount}))) for amount in amounts] == [0, 0, 1]


def test_a_new_stack_does_not_start_the_count_anew():
    save(STORED.parents[1] / "older/quick.json", typical())
    assert [accepts(typical(8.0)), accepts(typical())] == [1, 0]


def test_an_impossible_time_is_not_accepted():
    assert accepts(run(measurement(seconds=2e-6))) == 2


@pytest.mark.parametrize(("details", "status"), [({}, 0), ({"other_processes": 1}, 3)])
def test_a_dry_run_judges_a_shard_and_writes_nothing(details, status):
    path = measure(run(measurement(**details), shard=Shard(1, 2, ["short", "long"], False)))
    assert mambatile("accept", path, "--dry-run").exit_code == status
    assert not Path("baselines").exists()


def test_two_accepts_at_once_take_turns(monkeypatch):
    """The smaller run must see what the larger has stored, although it came while that one was being judged."""
    whole = measure(typical()).replace("whole.json")
    part = measure(run(measurement(seconds=30e-6)))
    write, outcomes = accept.write_document, []

    def second():
        with pytest.raises(CannotJudgeError, match="lacks 3 measurements"):
            accept.command(part, "part")
        outcomes.append("refused")

    rival = threading.Thread(target=second)

    def write_late(*arguments):
        monkeypatch.setattr(accept, "write_document", write)
        rival.start()
        rival.join(1)
        write(*arguments)

    monkeypatch.setattr(accept, "write_document", write_late)
    assert accept.command(whole, "whole") == 0
    rival.join(30)
    assert (outcomes, len(read_run(STORED).measurements)) == (["refused"], 4)


def test_report_repeats_the_verdict_that_the_run_was_given():
    path = measure(typical(2.0))
    Comparison(typical(), 0.5, ["--baseline", "perf/quick.json"]).store(path)
    result = mambatile("report")
    assert result.exit_code == 1
    assert "--baseline perf/quick.json --threshold 50% --impl mambatile --case long" in result.output
    assert mambatile("report", "--threshold", "150%").exit_code == 0
    assert mambatile("report", "--base", path).exit_code == 0
    assert mambatile("accept", "--reason", "first").exit_code == 0
    assert "perf/" not in STORED.read_text()


def test_a_report_that_fails_leaves_no_earlier_one_in_its_place():
    assert mambatile("report", measure(typical())).exit_code == 0
    assert mambatile("report", "absent.json").exit_code == 2
    assert not [path for path in report_paths(Path("results")) if path.exists()]


@pytest.mark.parametrize(("slowdown", "status"), [(1.0, 0), (2.0, 1)])
def test_a_closed_pipe_changes_no_verdict(slowdown, status):
    files = save(Path("a"), typical()), save(Path("b"), typical(slowdown))
    reader, writer = os.pipe()
    os.close(reader)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "mambatile_suites", "compare", *files]
    done = subprocess.run(command, env=environment, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")
