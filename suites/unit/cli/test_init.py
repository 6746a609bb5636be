"""From `mambatile init` to a gated run, and the pytest marker, in a user's repository."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from commands import mambatile
from repositories import commit, enter_new, git

from mambatile_suites.core.grids import select
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.scaffold.files import write_all

KERNEL = """
from outside import my_norm
def forward(x, weight, bias, **more):
    return my_norm(x, weight, bias, **more)
"""
ACTION = "acme/mambatile@" + "a" * 40


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    enter_new(tmp_path / "project", monkeypatch)
    monkeypatch.setattr(sys, "path", sys.path[:])


def init(*impls, declared="", operators=()):
    return list(write_all(impls, operators, declared, [], ACTION))


@pytest.mark.slow
def test_after_init_no_command_needs_an_option_and_a_renamed_module_keeps_its_baseline():
    commit("Start", {"python/acme/__init__.py": "", "python/acme/norm.py": KERNEL, "python/acme/other.py": ""})
    status, printed = mambatile("init", "--impl", "acme.norm:forward", "--supports", "rows=1:64 width=1:64")
    assert (status, "Put mambatile's repository in the place of OWNER" in printed) == (0, True), printed
    status, printed = mambatile("run")
    assert (status, "acme-forward passed" in printed, "speed not gated" in printed) == (0, True, True), printed
    assert mambatile("accept", "--reason", "first", "--threshold", "9999%")[0] == 0
    [baseline] = Path("baselines").glob("cpu/*/user-main.json")
    stored = json.loads(baseline.read_text())
    for each in stored["benchmarks"]:
        each["stats"]["data"] = [1e-11] * len(each["stats"]["data"])
    baseline.write_text(json.dumps(stored))

    git("mv", "python/acme/norm.py", "python/acme/renamed.py")
    Path("pyproject.toml").write_text(Path("pyproject.toml").read_text().replace("acme.norm", "acme.renamed"))
    status, printed = mambatile("run", "--no-check", "--require-baseline", "--threshold", "9000%", cwd="python")
    assert (status, "Failed: acme-forward is" in printed) == (1, True), printed


@pytest.mark.parametrize("before", [b"", b'\xef\xbb\xbf[project]\r\nname = "caf\xc3\xa9"', b"[tool.ruff]\n"])
def test_the_table_is_added_and_nothing_is_replaced(before):
    Path("pyproject.toml").write_bytes(before)
    Path("mambatile-grid.toml").write_text("mine")
    assert init("outside:my_scan", "outside:my_step")[0] == "Kept mambatile-grid.toml, which exists."
    after = Path("pyproject.toml").read_bytes()
    assert after.startswith(before)
    assert after.count(b"\r\n") == after.count(b"\n") * (b"\r" in before)
    listed = tomllib.loads(after.decode("utf-8-sig"))["tool"]["mambatile"]["implementations"]
    assert [each["operator"] for each in listed.values()] == ["scan", "step"]
    with pytest.raises(CannotJudgeError, match="already"):
        init("outside:my_norm")
    assert (Path("pyproject.toml").read_bytes(), Path("mambatile-grid.toml").read_text()) == (after, "mine")


def test_the_starter_grid_stays_inside_the_declaration():
    init("outside:my_scan", declared="dtypes=fp16 dstate=32")
    cases = [case for on_gpu in (True, False) for case in select("mambatile-grid.toml", on_gpu=on_gpu)]
    assert {(case.dtype, case.dstate) for case in cases} == {("fp16", 32)}


@pytest.mark.parametrize(
    ("impl", "settings", "cause"),
    [("absent:f", "", "cannot be loaded"), ("mambatile", "", "your own"), ("outside:my_scan", "tool = {}", "yourself")],
)
def test_after_an_error_nothing_is_written(impl, settings, cause):
    commit("Start", {"pyproject.toml": settings})
    with pytest.raises(CannotJudgeError, match=cause):
        init(impl)
    assert git("status", "--short") == ""


def test_the_marker_makes_a_test_of_each_case():
    init(
        "outside:forgets_the_scale", operators=["outside:TALLY"], declared="rows=5 width=3 dtypes=bf16 gradients=false"
    )
    Path("test_mine.py").write_text("""
import outside, pytest
from mambatile_suites.testing import supports

@pytest.mark.mambatile(examples=2)
def test_project(): ...

@supports(rows=2, width=8, dtypes="bf16", without="views", gradients=False)
def refuses_a_bias(x, weight, bias, **more):
    if bias is not None:
        raise NotImplementedError("no bias")
    return outside.my_norm(x, weight, bias, **more)

@pytest.mark.mambatile(impl=refuses_a_bias, examples=0)
def test_function(mambatile_case):
    assert mambatile_case.width == 8
""")
    command = [sys.executable, "-m", "pytest", "-p", "mambatile_suites.pytest_plugin", "-v", "--tb=no"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "-1"}
    lines = subprocess.run(command, env=variables, capture_output=True, text=True).stdout.splitlines()
    outcomes = {words[0]: words[1] for words in (line.split() for line in lines if line.startswith("test_mine.py::"))}
    assert set(outcomes.values()) == {"PASSED", "FAILED", "SKIPPED"}, lines
    for name, outcome in outcomes.items():
        is_wrong = "tally" in name and "scaled" in name
        assert outcome == ("FAILED" if is_wrong else "SKIPPED" if "-bias" in name else "PASSED"), name
