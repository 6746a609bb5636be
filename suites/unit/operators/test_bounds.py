"""What the two bounds catch, and what they let through."""

import faulty
import pytest
import torch
from hypothesis import given

from mambatile_reference.scan import scan
from mambatile_suites.operators.scan import expectation
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.expectation import expect
from mambatile_suites.operators.scan.inputs import make_inputs
from mambatile_suites.operators.scan.strategies import cases

SLOW = "b1-l400-h4-p16-n16-bf16-slow-D-init"


def fault_of(function, name):
    inputs = make_inputs(Case.parse(name), "cpu")
    return expect(inputs).judge(function(**inputs), tf32=False).fault


@given(cases())
def test_the_scan_rounded_once_passes(case):
    inputs = make_inputs(case.but(options=case.options - {"varlen"}), "cpu")
    y, state = scan(**{name: value for name, value in inputs.items() if name != "return_final_states"})
    y = y.to(inputs["x"].dtype)
    outcome = expect(inputs).judge((y, state.float()) if inputs["return_final_states"] else y, tf32=False)
    assert outcome.fault is None
    assert outcome.tensor_share < 0.5


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (faulty.one_wrong_element, "wrong in 1 of 25600 elements, within batch 0, token 5, head 1, channel 3"),
        (faulty.one_nan, "token 100, head 0, channel 0: nan"),
        (faulty.one_percent_low, "The output has a relative L2 error of 1.0"),
        (faulty.remembers_one_chunk, "The final state is wrong"),
        (faulty.narrow_state, "of torch.bfloat16 on cpu, not (1, 4, 16, 16) of torch.float32"),
        (lambda **inputs: faulty.sound(**inputs)[0], "It returned Tensor, not the pair"),
    ],
)
def test_a_fault_is_found_and_placed(function, words):
    assert words in fault_of(function, SLOW)


def test_the_published_recipe_cannot_see_a_short_memory():
    assert fault_of(faulty.remembers_one_chunk, SLOW.replace("-slow", "")) is None


def test_a_small_loss_in_one_quiet_head_does_not_hide_behind_loud_ones():
    inputs = make_inputs(Case.parse("b1-l400-h4-p16-n16-bf16-slow"), "cpu")
    inputs["x"][:, :, 2] /= 1024
    out, final = faulty.sound(**inputs)
    out[:, :, 2] *= 0.99
    assert "in head 2" in expect(inputs).judge((out, final), tf32=False).fault


def test_float32_without_tf32_is_held_to_more_digits():
    inputs = make_inputs(Case.parse(SLOW.replace("bf16", "fp32")), "cpu")
    out, final = faulty.sound(**inputs)
    result = (out.half().float(), final)
    assert expect(inputs).judge(result, tf32=True).fault is None
    assert expect(inputs).judge(result, tf32=False).fault


def test_infinity_passes_only_where_the_true_output_overflows():
    inputs = make_inputs(Case.parse("b1-l8-h1-p4-n4-fp16-slow-D"), "cpu")
    inputs["D"][:] = 1e5
    out, final = faulty.sound(**inputs)
    assert 0 < out.isinf().sum() < out.numel()
    assert expect(inputs).judge((out, final), tf32=False).fault is None
    assert expect(inputs).judge((out * torch.inf, final), tf32=False).fault


def test_two_results_inside_the_bounds_can_still_be_too_far_apart():
    inputs = make_inputs(Case.parse(SLOW.replace("bf16", "fp32")), "cpu")
    (out, final), wanted = faulty.sound(**inputs), expect(inputs)
    high, low = (out * 1.0015, final), (out * 0.9985, final)
    assert [wanted.judge(result, tf32=True).fault for result in (high, low)] == [None, None]
    assert wanted.judge(high, tf32=True, other=low, widen=1.5).fault


@pytest.mark.parametrize("packed", ["", "-packed"])
def test_the_windows_of_a_long_case_hold_what_the_whole_scan_gives(monkeypatch, packed):
    inputs = make_inputs(Case.parse(f"b2-l1000-h4-g2-p4-n6-fp32-slow-D-z-init{packed}"), "cpu")
    whole, state = expect(inputs).parts
    monkeypatch.setattr(expectation, "WHOLE_SCAN", 600)
    monkeypatch.setattr(expectation, "BLOCK", 2000)
    *windows, last = expect(inputs).parts
    assert [window.start for window in windows] == [0, 404, 808]
    for name in ("exact", "magnitude", "spread"):
        torch.testing.assert_close(getattr(last, name), getattr(state, name))
        for window in windows:
            torch.testing.assert_close(getattr(window, name), getattr(whole, name).narrow(1, window.start, 192))
    assert "not finite" in expect(inputs).judge(faulty.one_nan(**inputs), tf32=False).fault
