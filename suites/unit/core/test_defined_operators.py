import pickle
import re
from pathlib import Path
from statistics import median

import outside
import pytest
import torch

from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning.search import Search, Study
from mambatile_suites import testing
from mambatile_suites.bench.job import Entry
from mambatile_suites.bench.measure import measure_case
from mambatile_suites.bench.spaces import KeywordSpace, shape_of
from mambatile_suites.check import suite
from mambatile_suites.core import project, registry
from mambatile_suites.core.status import CannotJudgeError, Status

CPU = torch.device("cpu")
CASE = "tally-rows40-width16-bins3-fp32-scaled"


@pytest.fixture(autouse=True)
def offered(monkeypatch):
    monkeypatch.setattr(registry, "_handed_in", {})
    project.offer(["outside:TALLY"])


def first_fault(function, operator):
    for name in [*testing.fixed_cases(function, operator), *testing.drawn_cases(20, 0, operator)]:
        try:
            testing.assert_equivalent(function, name, CPU)
        except AssertionError as error:
            return str(error)
    return None


def defined(reference, **more):
    more = {"inputs": lambda case, dtype: {"x": torch.randn(case.rows, dtype=dtype)}} | more
    return registry.load(testing.define_operator("toy", reference=reference, **{"sizes": {"rows": 256}} | more))


@pytest.mark.parametrize("operator", ["tally", "tallygrad"])
def test_a_sound_kernel_passes(operator):
    assert first_fault(outside.sound, operator) is None


@pytest.mark.parametrize(
    ("name", "operator", "message"),
    [
        ("forgets_the_scale", "tally", "scaled.*Result 0 is wrong"),
        ("forgets_to_write", "tally", "The argument totals is wrong"),
        ("leaves_empty_bins_unwritten", "tally", "Result 1 is wrong"),
        ("ignores_strides", "tally", "strided"),
        ("ends_at_128_rows", "tally", r"rows129.*The worst is at \[128, "),
        ("passes_through_bfloat16", "tally", "fp16.*Result 0"),
        ("returns_one_result", "tally", "The result is not among the reference's"),
        ("has_half_the_gradient", "tallygrad", "The gradient of x is wrong"),
    ],
)
def test_each_planted_fault_is_found(name, operator, message):
    assert re.search(message, first_fault(getattr(outside, name), operator), re.DOTALL)


@pytest.mark.slow
def test_the_command_shrinks_a_failure_and_its_replay_names_the_operator():
    request = suite.CheckRequest(["outside:forgets_the_scale"], [], 0, 0, operators=["outside:TALLY"], workers=1)
    step, [result, gradients] = suite.check(request, CPU)
    assert (step.status, gradients.verdict, gradients.how.endswith("gradients")) == (Status.FAILED, "WRONG", True)
    assert re.fullmatch(
        "mambatile check --impl outside:forgets_the_scale --operator outside:TALLY "
        r"--case tally-rows1-width1-bins1-\w+-scaled",
        result.failures[0].replay,
    )


def test_a_case_keeps_to_its_sizes_and_can_be_sent_to_a_worker():
    case = registry.parse_case("tally-rows5000-width2-bins8-bf16")
    assert pickle.loads(pickle.dumps(case)) == case
    with pytest.raises(CannotJudgeError, match="has bins 2, which is not among the operator's"):
        registry.parse_case("tally-rows5-width2-bins2-bf16")
    with pytest.raises(CannotJudgeError, match="starts with no operator's name"):
        registry.parse_case("taly-rows5-width2-bins2-bf16")


def test_inputs_follow_from_the_seed_and_leave_the_global_generator_alone():
    before = torch.get_rng_state()
    first, again, other = (testing.make_inputs(name, CPU)["x"] for name in (CASE, CASE, f"{CASE}-s1"))
    assert (first.equal(again), first.equal(other), torch.get_rng_state().equal(before)) == (True, False, True)


def test_the_formula_in_the_cases_own_dtype_passes_and_three_percent_do_not():
    def attention(x):
        return (x @ x.mT / 8).softmax(-1) @ x

    operator = defined(
        attention,
        inputs=lambda case, dtype: {"x": torch.randn(case.rows, case.width, dtype=dtype)},
        sizes={"rows": range(1, 70), "width": range(1, 40)},
    )
    assert first_fault(attention, operator) is None
    with pytest.raises(AssertionError):
        testing.assert_equivalent(lambda x: attention(x) * 1.03, "toy-rows64-width32-bf16", CPU)


def test_with_no_slack_one_more_rounding_is_a_fault():
    defined(lambda x: x.flip(0), slack=0)
    testing.assert_equivalent(lambda x: x.flip(0), "toy-rows256-fp32", CPU)
    with pytest.raises(AssertionError):
        testing.assert_equivalent(lambda x: x.flip(0) * (1 + 2**-22), "toy-rows256-fp32", CPU)


def test_nan_leaves_an_element_unspecified_and_nothing_but_nan_is_no_pass():
    defined(lambda x: x.sqrt())
    testing.assert_equivalent(lambda x: x.abs().sqrt(), "toy-rows256-fp32", CPU)
    defined(lambda x: x * torch.nan)
    with pytest.raises(NotImplementedError, match="nothing but NaN"):
        testing.assert_equivalent(lambda x: x * 2, "toy-rows256-fp32", CPU)


def test_a_bound_that_would_pass_anything_is_no_pass():
    defined(lambda x: (1e4 * x).sin())
    with pytest.raises(NotImplementedError, match="moves too far"):
        testing.assert_equivalent(lambda x: x * 0, "toy-rows256-bf16", CPU)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"reference": lambda x: x.unknown()}, "The reference of toy raised AttributeError at test_defined"),
        ({"reference": lambda x: 3}, "returns int"),
        ({"reference": lambda x: None}, "returns nothing"),
        ({"inputs": lambda case, dtype: [1]}, "are list"),
        ({"sizes": {}}, "has no size"),
        ({"sizes": {"seed": 4}}, "'seed' cannot be a part of a case's name"),
        ({"options": ["top-2"]}, "'top-2' cannot be"),
        ({"models": [{"row": 4}]}, "has 'row', which is none of rows"),
        ({"writes": ["y"]}, "names 'y'"),
        ({"where": lambda case: False}, "has no case"),
    ],
)
def test_a_fault_of_the_definition_is_named_and_blames_no_kernel(more, cause):
    def use():
        defined(**{"reference": lambda x: x} | more)
        testing.assert_equivalent(lambda x: x, "toy-rows256-bf16", CPU)

    with pytest.raises(CannotJudgeError, match=cause):
        use()


def test_no_operator_can_take_anothers_name():
    operator = testing.define_operator("norm", reference=abs, inputs=dict, sizes={"rows": 1})
    with pytest.raises(CannotJudgeError, match="Two operators are called 'norm'"):
        registry.load(operator)


def test_an_entry_point_offers_an_operator(monkeypatch, tmp_path):
    (folder := tmp_path / "outside-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[mambatile.operators]\ntally = outside:TALLY\n")
    monkeypatch.setenv(project.OPERATORS, "")
    assert "tally" not in registry.names()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_entry_points", registry._entry_points.__wrapped__)
    assert registry.load("tallygrad") is outside.TALLY.gradients


def test_a_prepare_step_follows_new_values_and_is_not_timed(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(outside.time, "sleep", lambda seconds: clock.__setitem__(0, clock[0] + 1000))
    real = outside.time.perf_counter
    monkeypatch.setattr("mambatile.runtime.timing.time.perf_counter", lambda: real() + clock[0])
    testing.assert_equivalent(outside.prepared, CASE, CPU)
    forward, backward = (
        measure_case([Entry("outside:prepared", registry.parse_case(name))], CPU, tmp_path / "culprit")[0]
        for name in (CASE, CASE.replace("tally", "tallygrad"))
    )
    assert (forward.details.fault, backward.details.fault) == (None, None)
    assert forward.details.how.endswith("with an untimed prepare step")
    assert max(forward.seconds) < 1000 <= median(backward.seconds)  # its gradient flows through the step


def test_the_search_rejects_a_wrong_candidate_of_a_users_function(tmp_path):
    space = KeywordSpace("outside:tuned", "tally")
    study = Study(space, [shape_of(space, registry.parse_case(CASE))])
    Search(CPU, Gpu("toy", 90, 1), tmp_path, workers=1).run([study])
    assert {each["keywords"]["factor"] for each, _ in study.rejected} == {2}
    assert {"keywords": {"pause": 0.0, "factor": 1}} in [each for each, _ in study.timed]
    assert len(study.winners) == len(list(tmp_path.glob("outside_tuned-*.json"))) == 1


def test_the_manuals_example_works_as_it_is_written():
    page = (Path(__file__).parents[3] / "docs/operators.md").read_text(encoding="utf-8")
    code, names = re.search(r"```python\n(.*?)   ```", page, re.DOTALL)[1], {}
    exec(re.sub("^   ", "", code, flags=re.MULTILINE), names)
    registry.load(names["SOFTMAX"])
    testing.assert_equivalent(names["softmax"], "softmaxgrad-rows37-width64-bf16-masked", CPU)
    with pytest.raises(AssertionError):
        testing.assert_equivalent(lambda x, mask: x.softmax(-1), "softmax-rows37-width64-bf16-masked", CPU)
