"""What a run consists of: its features, a declaration's limits, the peers' known faults and the API for pytest."""

import importlib
import json

import pytest
import torch
import zoo
from hypothesis import given

from mambatile.runtime.toolchain import cutile_has_wheel
from mambatile_reference.peers import MAMBA_SSM, Peer
from mambatile_suites import testing
from mambatile_suites.check.examine import Depth, Examination
from mambatile_suites.check.plan import Planner, draw
from mambatile_suites.check.results import Tally, conclude
from mambatile_suites.check.subject import Subject, configurations, examine
from mambatile_suites.core import registry
from mambatile_suites.core.case import DTYPES
from mambatile_suites.core.device import default_device
from mambatile_suites.core.implementation import Implementation, of_installed_peers, recognise
from mambatile_suites.core.kept import read_kept
from mambatile_suites.core.registry import operator_of, parse_case
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.core.supports import parse_supports, supports
from mambatile_suites.operators.scan.case import DECAYS, OPTIONS, Case
from mambatile_suites.operators.scan.fixed import FEATURES, FIXED, LARGE
from mambatile_suites.operators.scan.known_faults import KNOWN
from mambatile_suites.operators.scan.operator import OPERATOR

NARROW = (
    "dtypes=bf16 headdim=64,128 heads=4:64:4 chunk_size=64,128 whole_chunks=true options=D,initial_states without=views"
)


def known_faults(impl):
    return of_installed_peers([fault for fault in KNOWN if fault.peer == impl])


def reached(cases):
    words = {word for case in cases for word in (*case.options, case.dtype, case.decay)}
    return words | {name for name, has in FEATURES.items() if any(map(has, cases))}


def test_the_fixed_cases_reach_everything_but_what_only_the_large_ones_can():
    missing = {*FEATURES, *OPTIONS, *DTYPES, *DECAYS} - reached(FIXED + OPERATOR.covering(brief=True))
    assert missing == {"over 2^31 elements", "512K tokens", "batch x heads over 65535", "wide", "stream", "graph"}
    assert missing <= reached(LARGE)


def test_a_run_on_a_gpu_has_the_large_cases_and_every_property():
    visits = Planner(OPERATOR, Implementation("any", "", None), torch.device("cuda"), True).default(
        [], [], exhaustive=True
    )
    assert [visit.case for visit in visits] == LARGE + FIXED + OPERATOR.covering()
    assert {"packed", "batch over 1"} <= reached([visit.case for visit in visits if visit.depth == Depth.FULL])
    assert not any(visit.with_triton for visit in visits if visit.memory)


def test_a_seed_draws_the_same_different_cases_again():
    drawn = draw(OPERATOR, 20, seed=5)
    assert len(set(drawn)) == 20
    assert drawn == draw(OPERATOR, 20, seed=5) != draw(OPERATOR, 20, seed=6)


def test_a_seeds_cases_do_not_depend_on_the_constants_in_the_users_source(tmp_path, monkeypatch):
    before = draw(OPERATOR, 200, seed=0)
    (tmp_path / "their_kernel.py").write_text(f"SIZES = {list(range(101, 1000))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("their_kernel")
    assert draw(OPERATOR, 200, seed=0) == before


@given(testing.cases(parse_supports(NARROW)))
def test_draws_stay_inside_a_declaration(case):
    assert Case.parse(case.name) == case
    assert (case.dtype, case.heads % 4, case.length % case.chunk_size) == ("bf16", 0, 0)
    assert {case.headdim, case.chunk_size} <= {64, 128}
    tensors = {name: value for name, value in testing.make_inputs(case, "cpu").items() if torch.is_tensor(value)}
    assert tensors.keys() <= {"x", "dt", "A", "B", "C", "D", "initial_states"}
    assert all(tensor.is_contiguous() for tensor in tensors.values())


def test_the_related_calls_stay_inside_a_declaration_too():
    lengths = []

    @supports(length=range(64, 999, 64), dtypes=torch.float32)
    def strict(**inputs):
        lengths.append(inputs["x"].shape[1])
        return zoo.plain_chunks(**inputs)

    testing.assert_equivalent(strict, "b1-l192-h2-p4-n4-c64-fp32-slow-packed-at30", "cpu")
    assert set(lengths) == {64, 128, 192}
    with pytest.raises(NotImplementedError, match="outside what"):
        testing.assert_equivalent(strict, "b1-l100-h2-p4-n4-fp32", "cpu")
    assert all("-fp32" in name for name in testing.fixed_cases(strict))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("dtypes=fp8", "'fp8', which is none of"),
        ("headdims=64", "'headdims', which is none of batch"),
        ("without=gate", "'gate', which is none of"),
        ("headdim=", "--supports has 'headdim='"),
        ("headdim=9:3", "whole numbers from 1 up"),
        ("deterministic=perhaps", "--supports has"),
    ],
)
def test_a_bad_declaration_is_refused_with_its_cause(text, cause):
    with pytest.raises(CannotJudgeError, match=cause):
        parse_supports(text).check(Case)


def test_a_bad_line_in_a_list_of_cases_is_named(tmp_path):
    (path := tmp_path / "kept.txt").write_text("b1-l8-h1-n4-bf16  # fine\nb1-l8\n")
    with pytest.raises(CannotJudgeError, match="line 2: The case 'b1-l8' lacks"):
        read_kept(path)


def test_the_assertions_name_the_fault():
    name = "b1-l70-h4-g2-p4-n4-bf16-slow"
    with pytest.raises(AssertionError, match=f"{name}\nThe output is wrong .* head 1 to 2"):
        testing.assert_equivalent(zoo.groups_are_tiled, name, "cpu")
    inputs = testing.make_inputs(name, "cpu")
    testing.assert_result(zoo.plain_chunks(**inputs), inputs)
    with pytest.raises(AssertionError, match="The final state is wrong"):
        testing.assert_result(zoo.groups_are_tiled(**inputs), inputs)


@pytest.mark.parametrize("known", [each for each in KNOWN if not each.needs_gpu], ids=lambda known: known.title)
def test_a_known_fault_shows_on_its_case_and_fails_no_build(known):
    if known not in known_faults(known.peer):
        pytest.skip(f"needs {known.peer} {known.version}")
    case = parse_case(known.case)
    subject = Subject(known.peer, operator_of(case).name)
    tally = Tally(subject, "", known=[known], seen={case: examine(subject, case, Depth.ONE_CALL, False)})
    assert tally.expected(case, tally.seen[case].fault) is known
    step, [result] = conclude([tally], [])
    assert (step.status, result.verdict, result.passed) == (Status.PASSED, "known faults", 0)
    assert known.title in step.notes[0]


def test_a_known_fault_excuses_no_other_version_implementation_or_symptom(monkeypatch):
    case, overflow = Case.parse(KNOWN[0].case), "The worst is at batch 0: inf, not 3 +/- 1."
    monkeypatch.setattr(Peer, "installed_version", lambda peer: peer.version)
    assert recognise(known_faults(MAMBA_SSM.name), case, overflow) is KNOWN[0]
    assert recognise(known_faults(MAMBA_SSM.name), case, overflow.replace("inf", "7")) is None
    assert recognise(known_faults(MAMBA_SSM.name), case.but(dtype="bf16"), overflow) is None
    assert known_faults("mambatile") == []
    mended = Tally(Subject(MAMBA_SSM.name), "", known=KNOWN[:1], seen={case: Examination()})
    assert "did not show" in conclude([mended], [])[0].notes[0]
    monkeypatch.setattr(Peer, "installed_version", lambda peer: "99.0")
    assert known_faults(MAMBA_SSM.name) == []


@pytest.mark.skipif(not cutile_has_wheel(), reason="needs cuTile")
def test_each_configuration_that_the_policy_may_choose_is_the_one_that_runs(monkeypatch):
    from mambatile.ssd import cutile

    case, ran, run = Case.parse("b1-l200-h1-p16-n16-fp16-slow-init"), [], cutile._launches
    monkeypatch.setattr(cutile, "_launches", lambda *arguments: ran.append(arguments[2]) or run(*arguments))
    choices = configurations(Subject("mambatile"), case, default_device())
    for index in range(len(choices)):
        assert examine(Subject("mambatile", configuration=index), case, Depth.ONE_CALL, False).held
    assert ran == choices
    assert len(set(ran)) >= 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="the zoo runs on a CPU")
def test_the_documented_pytest_suite_passes_on_a_sound_function(request):
    page = (request.config.rootpath / "docs/check.md").read_text()
    example = (
        page.rpartition("```python")[2].partition("```")[0].replace("my_package import", "zoo import plain_chunks as")
    )
    exec(example, tests := {})
    tests["test_fixed_cases"](testing.fixed_cases(zoo.plain_chunks)[0])
    tests["test_drawn_cases"]()
    tests["test_my_own_inputs"]()


def test_the_known_faults_cover_the_peers_failures_on_an_h100_and_each_has_been_seen(request):
    shown = set()
    for failure in json.loads((request.path.parents[1] / "support/h100_runs/peer_failures.json").read_text()):
        own = [known for known in KNOWN if known.peer == failure["impl"]]
        known = recognise(own, parse_case(failure["case"]), failure["message"])
        assert known, failure
        shown.add((known, failure["case"]))
    page = (request.config.rootpath / "docs/reference.md").read_text()
    for known in KNOWN:
        assert (known, known.case) in shown
        assert f"mambatile check --impl {known.peer} --case {known.case}`" in page


@pytest.mark.parametrize("operator", ["norm", "normgrad"])
def test_a_replayed_norm_of_many_rows_is_spared_tritons_interpreter(operator):
    planner = Planner(registry.load(operator), Implementation("any", "", None), torch.device("cpu"), True)
    cases = [registry.parse_case(f"{operator}-r{rows}-w4-fp32") for rows in (300, 33000)]
    assert [visit.with_triton for visit in planner.chosen(cases)] == [True, False]
