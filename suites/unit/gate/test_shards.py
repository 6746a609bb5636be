import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from synthetic_runs import H100, STACK, calibration, document, measurement, run, save
from typer.testing import CliRunner

from mambatile_suites.bench.job import BenchRequest
from mambatile_suites.bench.plan import plan
from mambatile_suites.cli.app import application
from mambatile_suites.core.grids import select
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.baselines import Lookup, baseline_path
from mambatile_suites.gate.model import Checked, Commit, Device, Failure, Shard, Skip, Stage
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.shards import split
from mambatile_suites.report.tables import floor_distances

OWN_STACK = replace(STACK, name="made-up")  # which no shipped baseline has
CASES = ["a", "b", "c"]
MERGED, STORED = Path("results/run.json"), Path("baselines/nvidia-h100-80gb-hbm3/made-up/quick.json")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mambatile(*arguments):
    commands = application(("merge", "compare", "accept"))
    result = CliRunner().invoke(commands, list(map(str, arguments)), env={"COLUMNS": "400"})
    assert "Traceback" not in result.output
    return result.exit_code, result.output


def made(cases, slowdown=1.0, machine=1.0, seed=0, **changes):
    measured = [measurement(case=case, seconds=100e-6 * slowdown, seed=seed) for case in cases]
    return run(*measured, **{"stack": OWN_STACK, "calibration": calibration(copy=machine), **changes})


def shard(index, *, narrowed=False, cases=None, **changes):
    """Shard 1 has the cases a and c, and shard 2 has b."""
    changes = {"shard": Shard(index, 2, CASES, narrowed), "seed": index, **changes}
    return save(Path(f"parts/{index}/run.json"), made(cases or CASES[index - 1 :: 2], **changes))


@pytest.mark.parametrize("count", [1, 2, 3, 5, 14])
def test_the_shards_of_a_grid_hold_each_case_once(count):
    grid = select("quick")
    parts = [split(grid, f"{index}/{count}", False)[1] for index in range(1, count + 1)]
    assert sorted(case.name for part in parts for case in part) == sorted(case.name for case in grid)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_the_work_of_two_shards_differs_by_less_than_the_largest_case():
    parts = [split(select("published"), f"{index}/3", False)[1] for index in (1, 2, 3)]
    work = [sum(case.length * case.dstate for case in part) for part in parts]
    assert max(work) - min(work) < 2**18 * 512


@pytest.mark.parametrize("text", ["0/2", "3/2", "1/0", "1", "", "-1/2", "1/2/3", "1/15"])
def test_a_shard_that_cannot_exist_is_refused(text):
    with pytest.raises(CannotJudgeError, match="--shard"):
        split(select("quick"), text, False)


def test_a_shard_is_planned_against_its_own_part_of_the_named_stacks_baseline():
    short, long = (case.name for case in select("smoke"))
    save(baseline_path(Path("baselines"), "CPU", "other", "smoke"), made([short, long], device=Device("cpu", "CPU")))
    request = BenchRequest([], "smoke", [], Lookup(stack="other"), False, MERGED, "2/2")
    job, base = plan(request, torch.device("cpu"), OWN_STACK)
    assert job.header.shard == Shard(2, 2, [short, long], narrowed=False)
    assert [each.case.name for each in job.entries] == [each.case for each in base.run.measurements] == [long]


def test_merged_shards_are_one_run_in_the_grids_order_that_can_be_accepted():
    check = Checked("mambatile", "cuTile", 60, 0, 60, 0.1, 0.1, [])
    first = shard(1, checked=[check], steps=[Stage("check", 0, "fine")], skipped=[Skip("peer", "a", "unsupported", "")])
    second = shard(2, device=replace(H100, power_limit_watts=500.0), skipped=[Skip("peer", "b", "unsupported", "")])
    status, output = mambatile("merge", second, first, "--summary", "summary.md")
    assert (status, "60 checked cases and 3 benchmarks" in output) == (0, True)
    merged = read_run(MERGED)
    assert [each.case for each in merged.measurements] == CASES
    assert merged.measurements[1] == read_run(second).measurements[0]
    assert [skip.case for skip in merged.header.skipped] == ["a", "b"]
    assert "Power limit: 500 W on shard 2/2, 700 W on the first" in Path("results/report.html").read_text("utf-8")
    assert Path("summary.md").read_text("utf-8").strip() == Path("results/report.md").read_text("utf-8").strip()
    assert mambatile("accept", "--reason", "first")[0] == 0
    assert mambatile("merge", "parts", "--require-baseline")[0] == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"commit": Commit("f" * 40)}, "Their commit: ffffffffffff"),
        ({"commit": Commit("0123abcd" * 5, dirty=True)}, "uncommitted"),
        ({"grid": "models"}, "Their grid"),
        ({"stack": STACK}, "Their stack"),
        ({"device": replace(H100, name="NVIDIA H200")}, "Their device"),
        ({"gated": ["other"]}, "Their gated implementations"),
        ({"shard": Shard(2, 3, CASES, False)}, "Their number of shards"),
        ({"shard": Shard(2, 2, [*CASES, "d"], False)}, "different lists of cases"),
        ({"shard": Shard(1, 2, CASES, False)}, "Shard 1/2 is there twice"),
        ({"shard": Shard(3, 2, CASES, False)}, "not a shard of its cases"),
        ({"shard": None}, "is a whole run"),
        ({"cases": ["a"]}, "each case of their grid once"),
    ],
)
def test_a_foreign_or_doubled_shard_is_exit_2_and_nothing_is_written(changes, cause):
    status, output = mambatile("merge", shard(1), shard(2, **changes))
    assert (status, cause in output, MERGED.parent.exists()) == (2, True, False), output


def test_a_missing_shard_is_exit_2_and_the_summary_names_it():
    assert mambatile("merge", shard(2), "--summary", "new/summary.md")[0] == 2
    assert "Cannot judge\n\nMissing shard: 1/2" in Path("new/summary.md").read_text("utf-8")
    Path("empty").mkdir()
    assert mambatile("merge", "empty")[0] == mambatile("merge", "absent")[0] == 2


def test_a_merge_can_be_repeated_in_place_but_never_replaces_a_shard():
    before = shard(1).read_bytes(), shard(2).read_bytes()
    assert [mambatile("merge", "parts", "--out", out)[0] for out in ("parts/1", "parts", "parts")] == [2, 0, 0]
    assert (Path("parts/1/run.json").read_bytes(), Path("parts/2/run.json").read_bytes()) == before


def test_a_lone_shard_is_no_baseline():
    status, output = mambatile("accept", shard(1), "--reason", "first", "--allow-fewer")
    assert (status, "only the shard 1/2" in output, Path("baselines").exists()) == (2, True, False)
    assert mambatile("compare", shard(1), save(MERGED, made(CASES)))[0] == 2
    assert "Passed (shard 1/2 only)" in mambatile("compare", shard(1), shard(1))[1]


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ({}, {}, 0),
        ({}, {"slowdown": 1.08}, 1),
        ({}, {"slowdown": 1.08, "machine": 1.08}, 3),
        ({"machine": 1.08}, {"slowdown": 1.08}, 1),  # one slow machine does not excuse another's case
        ({"checked": [Checked("mambatile", "", 1, 0, 0, 0, 0, [Failure("x", "wrong", "replay")])]}, {}, 1),
        ({}, {"planned": [("mambatile", "b"), ("mambatile", "c")]}, 2),
    ],
)
def test_each_case_is_judged_by_the_machine_that_measured_it(first, second, status):
    save(STORED, made(CASES))
    assert mambatile("merge", shard(1, **first), shard(2, **second))[0] == status


def test_a_merged_baseline_and_its_floors_keep_each_machines_calibration():
    mambatile("merge", shard(1), shard(2, slowdown=0.5, machine=0.5))
    assert [row[2] for row in floor_distances(read_run(MERGED)).rows] == ["5.0x"] * 3
    status, output = mambatile("compare", MERGED, save(Path("whole.json"), made(CASES)))
    assert status == 3
    assert "For the baseline's shard 1: The machine held still" in output
    assert "For the baseline's shard 2: The machine moved" in output


@pytest.mark.parametrize(("narrowed", "status"), [(False, 2), (True, 0)])
def test_a_case_that_no_shard_has_is_missed_unless_the_cases_were_chosen(narrowed, status):
    save(STORED, made([*CASES, "vanished"]))
    assert mambatile("merge", shard(1, narrowed=narrowed), shard(2, narrowed=narrowed))[0] == status


def test_an_interrupted_shard_leaves_the_whole_incomplete():
    second = shard(2)
    second.write_text(json.dumps(json.loads(second.read_text()) | {"benchmarks": []}))
    status, output = mambatile("merge", shard(1), second)
    assert (status, "ended before it measured mambatile on b" in output) == (2, True)


def test_a_baseline_that_is_required_can_be_another_stacks():
    assert mambatile("merge", shard(1), shard(2), "--require-baseline")[0] == 2
    demanding = shard(2, steps=[Stage("baseline", 2, "there is none")])
    assert mambatile("merge", shard(1), demanding)[0] == 2
    save(STORED.parents[1] / "older/quick.json", made(CASES))
    assert mambatile("merge", shard(1), demanding)[0] == 0
    assert mambatile("merge", shard(1), demanding, "--baseline-stack", "olde")[0] == 2


def test_a_merge_that_fails_leaves_no_earlier_pass_and_loses_nothing():
    assert mambatile("merge", shard(1), shard(2))[0] == 0
    before = MERGED.read_bytes()
    assert mambatile("merge", shard(1))[0] == 2
    assert not [path for path in MERGED.parent.iterdir() if path.suffix in (".json", ".html", ".md", ".xml")]
    assert MERGED.with_name("run.json.previous").read_bytes() == before
    assert mambatile("accept", "--reason", "stale")[0] == 2


def test_a_file_from_before_shards_opens_as_a_whole_run():
    old = document(made(CASES))
    del old["mambatile"]["shard"], old["mambatile"]["machines"]
    Path("old.json").write_text(json.dumps(old))
    assert read_run(Path("old.json")) == made(CASES)
