import pytest
import torch
from hypothesis import given

from mambatile_reference.scan import scan, steps
from mambatile_suites.core.grids import select
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.grids import GRIDS
from mambatile_suites.operators.scan.inputs import make_inputs
from mambatile_suites.operators.scan.strategies import cases


@given(cases())
def test_a_name_gives_its_case_back(case):
    assert Case.parse(case.name) == case


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("b1-l8-h2-n4-bf16-fastt", "unknown part 'fastt'"),
        ("b1-l8-h2-bf16", "lacks its dstate"),
        ("b1-l8-l9-h2-n4-bf16", "length twice"),
        ("b1-l0-h2-n4-bf16", "length of 0"),
        ("b1-l8-h4-g3-n4-bf16", "3 groups"),
        ("b1-l8-h4-n4-bf16-D-Dp", "both D and Dp"),
        ("b1-l8-h4-n4-bf16-varlen", "varlen without packed"),
        ("b2-l8-h4-n4-bf16-packed-varlen", "batch of 1"),
        ("b1-l8-h4-n4-bf16-at3", "without being packed"),
        ("b1-l8-h4-n4-bf16-packed-at3.9", "at most its length, 8"),
    ],
)
def test_a_bad_name_is_refused_with_its_cause(name, cause):
    with pytest.raises(CannotJudgeError, match=cause):
        Case.parse(name)


def test_the_published_grid_has_the_36_points_and_the_quick_one_samples_it():
    published, quick = select("published"), select("quick")
    points = {(case.dstate, case.length) for case in published}
    assert points == {(dstate, 2**power) for dstate in (64, 128, 256, 512) for power in range(10, 19)}
    assert {case.dstate for case in quick if case in published} == {64, 128, 256, 512}
    assert len(set(quick) & set(published)) >= 8
    assert len(set(quick) & set(select("models"))) == 2


def test_no_grid_has_a_case_twice():
    assert all(len(set(map(Case.parse, names))) == len(names) for names in GRIDS.values())


def test_dropping_an_option_leaves_the_other_inputs_as_they_were():
    full, fewer = (make_inputs(Case.parse(f"b1-l9-h2-n4-fp32-slow{more}"), "cpu") for more in ("-D-z-init", "-init"))
    assert all(torch.equal(full[name], value) for name, value in fewer.items() if torch.is_tensor(value))


@pytest.mark.parametrize("options", ["", "-bias", "-softplus", "-bias-softplus"])
@pytest.mark.parametrize(("decay", "low", "high"), [("none", 0, 0), ("slow", 1e-4, 30), ("extreme", 3000, 1e7)])
def test_a_regime_decays_as_it_says_whatever_the_options(decay, low, high, options):
    inputs = make_inputs(Case.parse(f"b1-l128-h6-n4-fp32-{decay}{options}"), "cpu")
    d = steps(inputs["dt"], inputs.get("dt_bias"), "softplus" in options, (0, float("inf")))
    over_a_chunk = (-inputs["A"] * d).sum(1)
    assert low <= over_a_chunk.min() <= over_a_chunk.max() <= high


def test_the_limit_clamps_at_both_ends():
    inputs = make_inputs(Case.parse("b1-l64-h1-n4-fp32-slow-limit"), "cpu")
    assert inputs["dt"].min() < inputs["dt_limit"][0] < inputs["dt_limit"][1] < inputs["dt"].max()


def test_big_cases_overflow_float16_inside_while_the_output_fits():
    in_scores, in_state = (make_inputs(Case.parse(f"b1-l300-h2-n32-fp16-none-big-s{s}"), "cpu") for s in (0, 1))
    for inputs in (in_scores, in_state):
        del inputs["return_final_states"]
        assert scan(**inputs)[0].abs().max() < 65504
    assert scan(**in_state)[1].abs().max() > 65504
    assert ((in_scores["C"].double() * in_scores["B"]).sum(3) * in_scores["dt"]).abs().max() > 65504


def test_cuts_name_the_sequences_and_each_row_has_them_one_token_later():
    one = make_inputs(Case.parse("b1-l6-h1-n4-fp32-packed-varlen-at2.2.3"), "cpu")
    assert (one["seq_idx"].tolist(), one["cu_seqlens"].tolist()) == ([[0, 0, 2, 3, 3, 3]], [0, 2, 2, 3, 6])
    two = make_inputs(Case.parse("b2-l4-h1-n4-fp32-packed-at0.3"), "cpu")
    assert two["seq_idx"].tolist() == [[1, 1, 1, 2], [0, 1, 1, 1]]
    assert len(make_inputs(Case.parse("b1-l999-h1-n4-fp32-packed-varlen-seqs16"), "cpu")["cu_seqlens"]) == 17


@pytest.mark.parametrize("misaligned", ["", "-misaligned"])
@pytest.mark.parametrize(
    ("layout", "strides"),
    [
        ("sliced", (32, 4, 1)),
        ("proj", (42, 4, 1)),
        ("strided", (16, 8, 2)),
        ("permuted", (1, 20, 5)),
        ("cropped", (36, 12, 1)),
    ],
)
def test_a_layout_changes_the_strides_and_not_the_values(layout, strides, misaligned):
    name = "b2-l5-h2-p4-n12-bf16-slow-Dp-z-bias-init-packed"
    plain, laid = (make_inputs(Case.parse(name + more), "cpu") for more in ("", f"-{layout}{misaligned}"))
    assert all(torch.equal(laid[key], value) for key, value in plain.items() if torch.is_tensor(value))
    assert laid["x"].stride()[1:] == strides
    assert laid["x"].data_ptr() % 16 == 2 * bool(misaligned)


def test_a_wide_projection_takes_offsets_past_31_bits():
    x = make_inputs(Case.parse("b1-l4096-h2-n16-bf16-wide"), "meta")["x"]
    assert x.stride(1) * 3500 > 2**31
