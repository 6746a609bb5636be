"""docs/bisect.sh, with a stand-in `mambatile` that exits as the checked-out commit tells it to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32" or not shutil.which("git"), reason="needs sh and git")

RECIPE = ["sh", str(Path(__file__).parents[3] / "docs/bisect.sh"), "../good.json", "--case", "a"]
# A commit's file `statuses` has bench's status, then compare's for each try. The last one repeats.
STAND_IN = """#!/bin/sh
read -r bench first second third < statuses
if [ "$1" = bench ]; then echo >> ../tries; exit "$bench"; fi
case $(($(wc -l < ../tries))) in 1) exit "$first" ;; 2) exit "${second:-$first}" ;; *) exit "${third:-$first}" ;; esac
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "mambatile").write_text(STAND_IN)
    (tmp_path / "mambatile").chmod(0o755)
    (tmp_path / "good.json").touch()
    (tmp_path / "project").mkdir()
    for name in [name for name in os.environ if name.startswith("GIT_")]:  # a hook's would name the real repository
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path / "project")


def git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("statuses", "answer"),
    [
        ("0 0", 0),
        ("0 1 1", 1),
        ("0 1 0", 0),  # a slowdown that does not recur
        ("0 3 1 1", 1),
        ("0 3 3 1", 125),
        ("0 3 3 3", 125),
        ("0 2", 125),
        ("1 1", 125),  # wrong numbers, or Python died
        ("2 0", 125),
        ("139 0", 125),  # git would stop at this status
    ],
)
def test_only_a_slowdown_seen_twice_is_bad_and_what_cannot_be_judged_is_skipped(project, statuses, answer):
    Path("statuses").write_text(statuses + "\n")
    assert subprocess.run(RECIPE, capture_output=True).returncode == answer


def test_a_missing_good_run_stops_the_search(project):
    Path("../good.json").unlink()
    assert subprocess.run(RECIPE, capture_output=True).returncode == 255


def test_git_finds_the_slow_commit_past_one_that_is_broken(project):
    git("init")
    for number, statuses in enumerate(["0 0", "0 0", "0 0", "1 1", "0 0", "0 1", "0 1"]):
        Path("statuses").write_text(statuses + "\n")
        git("add", "statuses")
        git("commit", "--allow-empty", "-m", f"commit {number}")
    git("bisect", "start", "HEAD", "HEAD~6")
    assert "bisect: skip" in git("bisect", "run", *RECIPE)
    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "commit 5\n"
