import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from repositories import commit, git

from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.model import Commit, Details, Device, Header, Measurement, Run, Stack
from mambatile_suites.gate.verdict import judge
from mambatile_suites.versus.sides import Code, Side, open_side, pooled, take_turns

DETAILS = Details("graph", "mine", "family", 8, 64, 1e-3, None, [1e-5], 0, rounds=2)
HEADER = Header("quick", [("mine:f", "a")], ["mine:f"], Device("cuda", "Toy"), Stack("any", [], {}), Commit(None))


def turn(seconds=1.0, **details):
    return Run("2026-01-01", HEADER, [Measurement("mine:f", "a", [seconds] * 6, replace(DETAILS, **details))])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A repository whose committed module says "old", and whose working tree says "new"."""
    (tmp_path / "repository/src").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "repository")
    monkeypatch.setenv("PYTHONPATH", str(Path("src").resolve()))  # as an editable install would
    Path("src/mine.py").write_text("print('old')")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m old"):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    Path("src/mine.py").write_text("print('new')")
    return tmp_path


def test_a_commit_runs_its_own_code_and_the_working_tree_is_left_alone(project):
    sides = [open_side(name, project / "scratch", Code(["mine:f"])) for name in ("HEAD", ".")]
    assert [side.run("-c", "import mine").stdout.strip() for side in sides] == ["old", "new"]


def test_each_side_has_its_own_settings_or_else_the_working_trees(project):
    settings = '[tool.mambatile]\nsource = ["{}"]\nimplementations = {{ stable = "{}:f" }}'
    commit("Name it", {"pyproject.toml": settings.format("src", "mine")})
    git("mv", "src", "lib")
    git("mv", "lib/mine.py", "lib/renamed.py")
    commit("Rename it", {"pyproject.toml": settings.format("lib", "renamed")})
    assert open_side("HEAD~", project / "first", Code(["stable"])).run("-c", "import mine").stdout == "new\n"
    assert open_side("HEAD", project / "second", Code()).run("-c", "import renamed").stdout == "new\n"
    with pytest.raises(CannotJudgeError, match="At HEAD~2, renamed is imported from nowhere"):
        open_side("HEAD~2", project / "third", Code())


def test_a_package_under_python_is_found_on_both_sides(project):
    commit("Add it", {"python/acme/__init__.py": "print('old')"})
    Path("python/acme/__init__.py").write_text("print('new')")
    sides = [open_side(name, project / "scratch", Code(["acme:f"])) for name in ("HEAD", ".")]
    assert [side.run("-c", "import acme").stdout.strip() for side in sides] == ["old", "new"]


def test_a_build_that_fails_is_shown(project):
    with pytest.raises(CannotJudgeError, match="At HEAD, the build failed:\nno compiler"):
        open_side("HEAD", project / "scratch", Code(["mine:f"], build="echo no compiler&& exit 3"))


def test_code_that_does_not_come_from_the_commit_is_refused(project):
    with pytest.raises(CannotJudgeError, match=r"At HEAD, pytest is imported from .*not from that commit"):
        open_side("HEAD", project / "scratch", Code(["pytest:f"]))


def test_a_side_that_is_neither_a_commit_nor_an_environment_is_refused(project):
    with pytest.raises(CannotJudgeError, match="'nothing' is neither a virtual environment nor a commit"):
        open_side("nothing", project / "scratch", Code())


def test_a_turn_that_dies_is_not_replaced_by_an_old_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "")
    (tmp_path / "mambatile_suites.py").write_text("raise SystemExit('no such GPU')")
    (tmp_path / "turn-1-base.json").write_text("{}")
    side = Side("broken", Path(sys.executable), tmp_path)
    with pytest.raises(CannotJudgeError, match="broken cannot be timed:\nno such GPU"):
        take_turns((side, side), [], tmp_path)


def test_both_turns_count():
    base = pooled(turn(), turn())
    assert (len(base.measurements[0].seconds), base.measurements[0].details.rounds) == (12, 4)
    statuses = [
        judge(pooled(*turns), base).status
        for turns in (
            (turn(1.01), turn(0.99)),
            (turn(1.1), turn(1.1)),
            (turn(), turn(fault="off by one")),
            (turn(), turn(other_processes=1)),
            (turn(), replace(turn(), measurements=[])),
        )
    ]
    assert statuses == [Status.PASSED, Status.FAILED, Status.FAILED, Status.NOISY, Status.CANNOT_JUDGE]
