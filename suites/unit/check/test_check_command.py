import re
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from commands import mambatile

from mambatile.runtime.toolchain import cutile_has_wheel
from mambatile.runtime.workers import Ending, Pool, Worker, WorkerError
from mambatile_reference.peers import MAMBA_SSM, Peer
from mambatile_suites.check import entrants, suite
from mambatile_suites.check.examine import Examination, Outcome
from mambatile_suites.check.isolation import Session
from mambatile_suites.check.plan import Visit
from mambatile_suites.check.results import Finding, Tally, conclude
from mambatile_suites.check.subject import Subject, examine
from mambatile_suites.core import registry
from mambatile_suites.core.implementation import UnavailableError
from mambatile_suites.core.kept import keep, read_kept
from mambatile_suites.core.registry import resolve
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.operators.scan import operator
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.grad_case import GradCase

CPU = torch.device("cpu")
SMALL = "b1-l140-h2-p16-n16-fp16-slow-D-init"


@pytest.fixture
def without_peers(monkeypatch):
    monkeypatch.setattr(Peer, "installed_version", lambda self: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")


@pytest.mark.skipif(not cutile_has_wheel() or bool(MAMBA_SSM.absence()), reason="needs cuTile and mamba_ssm")
@pytest.mark.slow
def test_the_kernels_are_interpreted_and_held_to_triton_unless_triton_is_wrong():
    overflowing = "b1-l140-h1-p16-n16-fp16-none-big-s1"
    cases = [SMALL, overflowing, "grad-b1-l40-h1-p16-n16-fp32-slow-D-z-init"]
    status, output = mambatile("check", "--verbose", "--impl", "mambatile", *(f"--case={each}" for each in cases))
    assert status == 0, output
    assert "mambatile (cuTile, interpreted): right" in output
    assert "2 cases agree with the reference, 1 of them with Triton too" in output
    assert f"Triton on {overflowing}" in output
    assert re.search(r"interpreted, gradients\): right\s+1 case.*, 1 of them with Triton too", output)


@pytest.fixture
def fixed(without_peers, monkeypatch):
    def only(*names):
        scan = operator.OPERATOR
        gradients = replace(scan.gradients, coverage=None, fixed=[GradCase.parse(f"grad-{name}") for name in names])
        few = replace(scan, coverage=None, fixed=[*map(Case.parse, names)], gradients=gradients)
        monkeypatch.setattr(registry, "built_in", lambda: few.modes)
        monkeypatch.setattr(entrants, "REGRESSIONS", Path("none"))

    return only


@pytest.mark.slow
def test_a_failure_is_shrunk_and_its_command_replays_it_and_keeps_it(fixed, tmp_path):
    fixed("b2-l200-h4-g2-p16-n16-fp32-slow-D-z-init-packed-at5.70-s3")
    step, [result] = suite.check(suite.CheckRequest(["faulty:forgets_the_gate"], [], 0, 0, operators=["scan"]), CPU)
    assert step.status == Status.FAILED
    [failure] = result.failures
    assert failure.case == "b1-l1-h1-p1-n1-fp32-slow-z"

    kept = tmp_path / "kept.txt"
    kept.write_text("# no line end")
    status, output = mambatile(*shlex.split(failure.replay)[1:], "--keep", kept)
    assert status == 1
    assert "within batch 0, token 0, head 0, channel 0" in output
    assert [case.name for case in read_kept(kept)] == [failure.case]
    assert keep(kept, [failure.case]) == []


@pytest.mark.slow
def test_a_failure_that_needs_earlier_calls_is_replayed_with_them(fixed):
    names = ["b1-l8-h4-p4-n4-fp32-slow", "b1-l8-h4-g2-p4-n4-fp32-slow"]
    fixed(*names)
    request = suite.CheckRequest(["zoo:keeps_groups_by_heads"], [], 0, 0, operators=["scan"], workers=1)
    _, [result] = suite.check(request, CPU)
    [failure] = result.failures
    assert failure.message.startswith("Only after other calls")
    assert failure.replay.endswith(f"--workers 1 --case {names[0]} --case {names[1]}")


@pytest.mark.slow
def test_gradients_are_checked_by_default_and_a_function_without_any_is_told_so(fixed):
    fixed("b1-l1-h1-p1-n1-fp32-slow-init")
    impls = ["zoo:ignores_the_final_states_gradient", "faulty:detached"]
    step, results = suite.check(suite.CheckRequest(impls, [], 0, 0, workers=1), CPU)
    assert [(each.impl, each.how, each.verdict) for each in results] == [
        (impls[0], "user's function", "right"),
        (impls[0], "user's function, gradients", "WRONG"),
        (impls[1], "user's function", "right"),
    ]
    assert step.status == Status.FAILED
    assert step.notes[-1].startswith(f"Gradients were not checked: {impls[1]} has no gradients to check.")


@pytest.mark.parametrize(("optional", "status"), [(True, Status.PASSED), (False, Status.CANNOT_JUDGE)])
def test_absent_gradients_are_no_pass_where_they_were_asked_for(optional, status):
    forward = Tally(Subject("theirs:f"), "", seen={Case.parse(SMALL): Examination()})
    seen = {GradCase.parse(f"grad-{SMALL}"): Examination(Outcome.NO_GRADIENTS, "Detached.")}
    step, _ = conclude([forward, Tally(Subject("theirs:f", "grad"), "", seen=seen, optional=optional)], [])
    assert step.status == status
    assert ("the gradients of theirs:f were not checked" if optional else "has no gradients to check") in step.summary


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("crashes_when_gated", r"It failed: crashed \(exit status 9\)"),
        ("stays_broken_once_gated", r"It raised RuntimeError at faulty.py:\d+: the device is lost"),
    ],
)
def test_a_crash_or_a_sticky_error_fails_its_case_and_costs_no_other(without_peers, function, message):
    cases = [Case.parse(f"{SMALL}-z"), Case.parse(SMALL)]
    step, [result] = suite.check(suite.CheckRequest([f"faulty:{function}"], cases, 0, 0, workers=1), CPU)
    assert (step.status, result.passed) == (Status.FAILED, 1)
    [failure] = result.failures
    assert failure.case == cases[0].name
    assert re.fullmatch(message, failure.message)


@pytest.mark.parametrize(("shortages", "counts"), [(1, (1, 0)), (2, (0, 1))])
def test_a_case_that_finds_no_memory_is_tried_once_more(without_peers, monkeypatch, shortages, counts):
    monkeypatch.setenv("SHORTAGES", str(shortages))
    _, [result] = suite.check(suite.CheckRequest(["faulty:short_of_memory"], [Case.parse(SMALL)], 0, 0), CPU)
    assert (result.passed, result.unsupported) == counts


def test_each_operator_of_an_implementation_has_a_label_of_its_own(without_peers):
    with Pool(1) as pool:
        found = entrants.entrants_of(suite.CheckRequest(["mambatile-torch"], [], 0, 0), CPU, [], pool)
    assert [each.tally.how for each in found] == [
        "PyTorch chunked",
        "PyTorch chunked, gradients",
        "PyTorch, causal_conv1d_fn",
        "PyTorch, causal_conv1d_fn, gradients",
        "PyTorch, speculative_conv1d_update",
        "PyTorch, causal_conv1d_varlen",
        "PyTorch, causal_conv1d_update",
        "PyTorch, speculative_state_update",
        "PyTorch, mamba_split_conv1d_scan_combined",
        "PyTorch, mamba_split_conv1d_scan_combined, gradients",
        "PyTorch, rmsnorm_fn",
        "PyTorch, rmsnorm_fn, gradients",
        "PyTorch chunked, mamba_chunk_scan_varlen",
        "PyTorch, selective_state_update",
    ]


def test_a_hang_fails_its_case_and_the_next_runs():
    subject, session = Subject("faulty:hangs_when_gated"), Session(Worker(preload=Subject.__module__))
    try:
        faults = [
            session.examine(subject, Visit(Case.parse(SMALL + more)), timeout).fault
            for more, timeout in (("", 120), ("-z", 1), ("", 120))
        ]
    finally:
        session.worker.close()
    assert faults == [None, "It gave no answer within 1 s. If it is only slow, raise --timeout.", None]


def test_a_hang_is_no_verdict_unless_another_case_is_wrong():
    tally = Tally(Subject("any"), "", findings=[Finding(Case.parse(SMALL), "It gave no answer", timed_out=True)])
    step, [result] = conclude([tally], [])
    assert (step.status, result.verdict) == (Status.CANNOT_JUDGE, "not judged")
    tally.findings.append(Finding(Case.parse(f"{SMALL}-z"), "The output is wrong"))
    assert conclude([tally], [])[0].status == Status.FAILED


def test_after_three_hangs_only_the_cases_like_them_are_left_out():
    entrant = suite.Entrant(Tally(Subject("any"), ""), None, [], 60)
    like, unlike = Case.parse("b1-l8-h1-n4-bf16-z-bias"), Case.parse(SMALL)
    for name in (f"{SMALL}-z", "b1-l8-h1-n4-bf16-z", "b1-l9-h1-n4-bf16-D-z"):
        assert not entrant.would_hang(like)
        entrant.tally.findings.append(Finding(Case.parse(name), "It gave no answer", timed_out=True))
    assert (entrant.would_hang(like), entrant.would_hang(unlike)) == (True, False)


@pytest.mark.slow
def test_too_few_supported_cases_are_no_pass(without_peers):
    step, [result] = suite.check(suite.CheckRequest(["faulty:supports_one_token"], [], 0, 0, workers=1), CPU)
    assert (step.status, result.verdict) == (Status.CANNOT_JUDGE, "not judged")
    assert 0 < result.passed < 15
    assert "--supports" in step.summary


def test_all_unsupported_is_no_pass_and_a_missing_peer_is_named(without_peers):
    step, [result] = suite.check(suite.CheckRequest(["faulty:supports_nothing"], [Case.parse(SMALL)], 0, 0, 60), CPU)
    assert (step.status, result.passed, result.unsupported) == (Status.CANNOT_JUDGE, 0, 1)
    assert step.notes[0].startswith("Nothing was compared with Triton: mamba_ssm is not installed")
    with pytest.raises(UnavailableError, match="tilegym is not installed"):
        resolve("tilegym", CPU)


@pytest.mark.skipif(bool(MAMBA_SSM.absence()), reason="needs mamba_ssm")
def test_triton_gets_no_strided_indices():
    case = "step-b2-h2-g2-p25-n256-fp16-statefp16-z-softplus-untied-pool-strided-misaligned-s24"
    status, output = mambatile("check", "--impl", "mambatile-torch", "--case", case)
    assert status == 0, output
    assert "1 of them with Triton too" in output
    assert not resolve("mamba_ssm", CPU, "step").supports.allows(registry.parse_case(case))


@pytest.mark.parametrize(
    ("triton_alone", "kernel_alone", "outcome"),
    [
        (Ending.CRASHED, Outcome.PASSED, Outcome.PASSED),
        (False, Outcome.PASSED, Outcome.PASSED),  # a CUDA error, which leaves the process alive
        (Ending.CRASHED, Outcome.WRONG, Outcome.WRONG),
        (True, Outcome.PASSED, Outcome.CRASHED),  # the kernel crashes only now and then
        (Ending.TIMEOUT, Outcome.PASSED, Outcome.CRASHED),
    ],
)
def test_a_crash_is_tritons_only_if_it_crashes_by_itself(triton_alone, kernel_alone, outcome):
    def call(function, *arguments, timeout):
        with_both = Ending.CRASHED if arguments[-1] is True else Examination(kernel_alone)
        result = with_both if function is examine else triton_alone
        if isinstance(result, Ending):
            raise WorkerError("it ended", "", result)
        return result

    session = Session(SimpleNamespace(call=call, renew=lambda: None))
    found = session.examine(Subject("mambatile"), Visit(Case.parse(SMALL), with_triton=True), 1)
    assert found.outcome is outcome
    assert bool(found.triton_error) == (outcome is not Outcome.CRASHED)


def test_a_triton_that_never_runs_is_no_pass():
    tally = Tally(
        Subject("mambatile"), "interpreted", seen={Case.parse(SMALL): Examination(triton_error="TypeError: no")}
    )
    step, _ = conclude([tally], [])
    assert step.status == Status.CANNOT_JUDGE
    assert step.remarks == [f"Triton raised on 1 of the cases, such as {SMALL}: TypeError: no"]
    tally.seen[Case.parse(f"{SMALL}-z")] = Examination(compared_with_triton=True)
    assert conclude([tally], [])[0].status == Status.PASSED


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mambatil", "or your module:function"),
        ("no_such_module:f", "No module named 'no_such_module'"),
        ("faulty:nothing", "has no attribute 'nothing'"),
        ("faulty:os", "is module, not a function"),
    ],
)
def test_a_bad_implementation_is_refused_with_its_cause(name, cause):
    with pytest.raises(CannotJudgeError, match=re.escape(cause)):
        resolve(name, CPU)
