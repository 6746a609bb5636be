"""`--confirm`: what a run interleaved with the baseline's commit does to a verdict."""

import pytest
from synthetic_runs import STACK, measurement, run, save

from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.model import Commit, Stack
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import judge
from mambatile_suites.versus import confirmation

BASE = run(measurement(), measurement(case="other"))


@pytest.fixture
def confirmed(tmp_path, monkeypatch):
    """The verdict on a case that is 10% slower than stored, after a rematch in which it takes `seconds`."""

    def verdict(seconds, base=BASE, **details):
        def take_turns(sides, options, *_):
            assert (sides, options) == (("0123abcd" * 5, "."), ["--impl=mambatile", "--case=short"])
            if seconds is None:
                raise CannotJudgeError("0123abcd cannot be timed:\nno such option")
            return run(measurement(seconds=110e-6, seed=2)), run(measurement(seconds=seconds, seed=3, **details))

        monkeypatch.setattr(confirmation, "open_side", lambda name, *_: name)
        monkeypatch.setattr(confirmation, "take_turns", take_turns)
        path = save(tmp_path / "run.json", run(measurement(seconds=110e-6, seed=1), measurement(case="other")))
        confirmation.confirm(path, judge(read_run(path), base), [], None)
        return read_run(path), judge(read_run(path), base)

    return verdict


def test_a_slowdown_that_the_old_commit_shares_is_not_the_codes(confirmed):
    new, verdict = confirmed(110e-6)
    assert verdict.status == Status.PASSED
    assert "1 cleared by the baseline's commit" in verdict.headline
    assert "but the code is not the cause" in verdict.findings[0].summary
    # That says nothing about another baseline, or about a stricter threshold.
    assert judge(new, run(*BASE.measurements, commit=Commit("f" * 40))).status == Status.FAILED
    assert judge(new, BASE, 0.01).status == Status.FAILED


def test_a_slowdown_against_the_old_commit_is_confirmed(confirmed):
    _, verdict = confirmed(121e-6)
    assert verdict.status == Status.FAILED
    assert (
        verdict.findings[0].details[1].startswith("Confirmed by a run interleaved with the baseline's commit, 0123abcd")
    )


@pytest.mark.parametrize("details", [{"other_processes": 1}, {"fault": "off by one"}])
def test_a_rematch_that_is_disturbed_or_wrong_clears_nothing(confirmed, details):
    assert confirmed(110e-6, **details)[1].status == Status.FAILED


@pytest.mark.parametrize(
    ("seconds", "header", "cause"),
    [
        (110e-6, {"commit": Commit("0123abcd" * 5, dirty=True)}, "not measured on a clean commit"),
        (110e-6, {"stack": Stack("older", STACK.components, {})}, "of another stack"),
        (None, {}, "cannot be timed: no such option"),
    ],
)
def test_where_there_can_be_no_rematch_the_verdict_stands_and_says_why(confirmed, seconds, header, cause):
    new, verdict = confirmed(seconds, run(*BASE.measurements, **header))
    assert verdict.status == Status.FAILED
    assert cause in new.header.steps[-1].summary
