"""What a default run checks: the same cases on any machine, and on a GPU within a number of kernels."""

import sys
import time
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from mambatile.runtime.launch import Gpu
from mambatile.runtime.workers import Pool
from mambatile_suites.check import subject, suite
from mambatile_suites.check.budget import KERNEL_BUDGET, kernels_of, within_budget
from mambatile_suites.check.entrants import _apply_budget, entrants_of
from mambatile_suites.check.examine import Depth, Examination
from mambatile_suites.check.isolation import Session
from mambatile_suites.check.plan import CASE_BUDGET, default_draws
from mambatile_suites.check.subject import Subject
from mambatile_suites.core import implementation, recording, registry
from mambatile_suites.core.kept import REGRESSIONS, read_kept
from mambatile_suites.core.status import Status
from mambatile_suites.operators.scan.implementations import CUTE_CASES, CUTE_GRADIENT_CASES

H100, KEPT = Gpu("H100", 90, 132), read_kept(REGRESSIONS)


def test_a_machine_on_which_each_case_takes_an_hour_judges_them_all(monkeypatch):
    clock = [0.0]

    def examine(*_):
        clock[0] += 3600
        return Examination(compared_with_triton=True)

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Session, "examine", examine)
    request = suite.CheckRequest(["mambatile-torch"], [], None, 0, operators=["step"])
    step, [result] = suite.check(request, torch.device("cpu"))
    operator = registry.load("step")
    assert (step.status, result.passed) == (Status.PASSED, len(operator.fixed) + 1 + 100 + len(operator.covering()))


def test_the_operators_share_one_budget_of_cases():
    """If this fails, the fixed cases have outgrown it, and the main job on a CPU takes longer than the docs say."""
    everyone = [registry.load(name) for name in registry.names()]
    assert sum(len(operator.fixed) + default_draws(everyone) for operator in everyone) <= CASE_BUDGET
    assert default_draws([*everyone, everyone[-1]]) < default_draws(everyone) < default_draws(everyone[:2])


@pytest.fixture(scope="module")
def entrants():
    if sys.platform != "linux":
        pytest.skip("needs cuTile and CuTe DSL")
    with (
        mock.patch.object(implementation, "cutile_absence", return_value=None),
        mock.patch.object(implementation, "cute_obstacle", return_value=None),
        mock.patch.object(recording, "has_hopper_kernel", return_value=True),
        mock.patch.object(subject, "gpu_of", return_value=H100),
        mock.patch("mambatile_suites.check.entrants.gpu_of"),
        mock.patch("mambatile_suites.check.entrants._apply_budget"),
        Pool(1) as pool,
    ):
        return entrants_of(suite.CheckRequest([], [], None, 0, budgeted=True), torch.device("cuda"), [], pool)


@pytest.fixture(scope="module")
def budgeted(entrants):
    copies = [replace(each) for each in entrants]
    _apply_budget(copies, H100, [])
    return copies


@pytest.fixture(scope="module")
def plans(entrants):
    return {each.tally.subject: each.visits for each in entrants}


@pytest.fixture(scope="module")
def chosen(plans):
    return within_budget(plans, KEPT, H100)


def test_each_case_of_the_scan_runs_on_both_kinds_of_cutile_kernels_and_on_neither_twice(plans):
    for visit in plans[Subject("mambatile")]:
        ours = kernels_of(Subject("mambatile"), visit.case, H100)
        for pinned in (Subject("mambatile-fused"), Subject("mambatile-three-kernel")):
            assert (visit in plans[pinned]) == (kernels_of(pinned, visit.case, H100) != ours)


def test_the_main_job_checks_every_configuration_of_the_hopper_kernel_and_prefill_on_cutile_too(chosen):
    assert {visit.case for visit in chosen[Subject("mambatile-cute")]} >= {*CUTE_CASES}
    assert {visit.case for visit in chosen[Subject("mambatile-cute", "grad")]} >= {*CUTE_GRADIENT_CASES}
    assert Subject("mambatile-cutile", "prefill") in chosen


def test_scheduling_loses_no_case_and_lets_no_two_of_the_largest_wait_for_each_other(entrants, budgeted):
    for everyone in (entrants, budgeted):
        jobs = suite._scheduled(suite._jobs(everyone))
        scheduled = Counter((entrant.tally.subject, visit) for job in jobs for entrant, visit in job)
        assert scheduled == Counter((each.tally.subject, visit) for each in everyone for visit in each.visits)
        assert sum(any(visit.memory > 20 * 2**30 for _, visit in job) for job in jobs) == 1


def test_most_cases_that_compile_nothing_run_beside_those_that_do(budgeted):
    compiles = [any(visit.kernels for _, visit in job) for job in suite._scheduled(suite._jobs(budgeted))]
    at_the_end = compiles[::-1].index(True)
    assert 0.2 < at_the_end / compiles.count(False) < 0.4


def test_the_main_job_fills_its_budget_of_kernels_and_stays_within_it(chosen):
    compiling = {each: visits for each, visits in chosen.items() if each.impl != "mambatile-torch"}
    kernels = [kernels_of(each, visit.case, H100) for each, visits in compiling.items() for visit in visits]
    assert KERNEL_BUDGET - 5 <= len(frozenset().union(*kernels)) <= KERNEL_BUDGET
    assert not {each: len(visits) for each, visits in chosen.items() if len(visits) < 10}


def test_every_operator_keeps_its_large_and_kept_cases_some_draws_and_triton(plans, chosen):
    for name in registry.names():
        ours, operator = Subject("mambatile", name), registry.load(name)
        cases = {visit.case for visit in chosen[ours]}
        assert cases >= {visit.case for visit in plans[ours] if visit.memory or visit.case in KEPT}
        assert len(cases - {*operator.fixed, *operator.large, *operator.covering(brief=True), *KEPT}) >= 4
        assert any(visit.with_triton for visit in chosen[ours]) == operator.is_compared_with_triton


def test_the_scan_still_reaches_every_feature_and_property(plans, chosen):
    scan, ours = registry.load("scan"), Subject("mambatile")
    planned, kept = ({word for visit in each[ours] for word in scan.reached_by(visit.case)} for each in (plans, chosen))
    assert kept == planned
    assert any(visit.depth == Depth.FULL and "packed" in visit.case.options for visit in chosen[ours])


def test_one_more_operator_takes_its_share_from_the_others(plans):
    added = replace(Subject("mambatile", "grad"), declared="another")
    others = [visit._replace(case=visit.case.but(headdim=48)) for visit in plans[Subject("mambatile", "grad")]]
    chosen = within_budget(plans | {added: [visit for visit in others if not visit.memory]}, KEPT, H100)
    assert len(chosen[added]) >= 5
    assert sum(visit.kernels for visits in chosen.values() for visit in visits) <= KERNEL_BUDGET
