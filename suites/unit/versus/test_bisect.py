from pathlib import Path

import pytest
from commands import mambatile
from repositories import commit, enter_new, git
from synthetic_runs import measurement, run

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.versus.bisection import Answer, answer_for, ends, search

RUNS = {
    "same": run(measurement(seed=1)),
    "slow": run(measurement(seconds=150e-6, seed=2)),
    "noisy": run(measurement(seconds=150e-6, seed=3, other_processes=1)),
    "wrong": run(measurement(fault="off by one")),
    "other": run(measurement(case="other")),
}
KERNEL = """
from outside import my_norm
def norm(x, weight, bias, **more):
    return my_norm(x, weight, bias, **more) * FACTOR
"""


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    enter_new(tmp_path / "project", monkeypatch)


@pytest.mark.parametrize(
    ("tries", "answer"),
    [
        ("same", Answer.GOOD),
        ("slow slow", Answer.SLOWER),
        ("slow same", Answer.GOOD),
        ("noisy slow slow", Answer.SLOWER),
        ("noisy noisy slow", Answer.UNKNOWN),
        ("other", Answer.UNKNOWN),
        ("wrong", Answer.WRONG),
    ],
)
def test_only_a_slowdown_that_is_seen_twice_counts(tries, answer):
    runs = map(RUNS.get, tries.split())
    assert answer_for(runs.__next__, run(measurement()), 0.03)[0] is answer
    assert not list(runs)


@pytest.mark.parametrize(
    ("history", "found"),
    [
        ("GOOD GOOD GOOD WRONG GOOD SLOWER SLOWER", [5]),
        ("GOOD SLOWER SLOWER SLOWER WRONG WRONG", [4]),
        ("GOOD GOOD UNKNOWN SLOWER SLOWER", [2, 3]),
        ("GOOD SLOWER", [1]),
    ],
)
def test_the_search_finds_the_first_commit_with_the_last_ones_symptom(history, found):
    answers = {commit(f"commit {number}"): Answer[word] for number, word in enumerate(history.split())}
    commits = list(answers)
    assert search(commits[0], commits[-1], lambda each: (answers[each], "")) == [commits[each] for each in found]
    assert git("symbolic-ref", "HEAD") == "refs/heads/main"


def test_there_must_be_something_to_search_for():
    first, last = commit("first"), commit("last")
    with pytest.raises(CannotJudgeError, match="nothing to search for"):
        search(first, last, lambda each: (Answer.GOOD, ""))
    with pytest.raises(CannotJudgeError, match="Name the good one first"):
        ends(last, first)


@pytest.mark.slow
def test_the_command_builds_each_commit_in_a_clone_and_names_the_culprit():
    good = commit("Start", {"lib/acme/kernel.in": KERNEL.replace("FACTOR", "1"), ".gitignore": "__init__.py"})
    commit("Double it", {"lib/acme/kernel.in": KERNEL.replace("FACTOR", "2")})
    commit("Reword it")
    Path("lib/acme/kernel.in").write_text("not committed")
    options = ["--source", "lib", "--build", "cp lib/acme/kernel.in lib/acme/__init__.py"]
    status, printed = mambatile("bisect", good, "--impl", "acme:norm", "--case", "norm-r2-w8-fp32", *options)
    assert (status, printed.splitlines()[-1].endswith(" Double it")) == (0, True), printed
    assert git("status", "--short", "--ignored") == "M lib/acme/kernel.in"
