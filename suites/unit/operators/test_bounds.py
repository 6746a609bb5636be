"""What the two bounds catch, and what they let through."""

from unittest import mock

import faulty
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mambatile_reference.scan import scan
from mambatile_suites.core import bounds
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.expectation import Expectation
from mambatile_suites.operators.scan.inputs import make_inputs
from mambatile_suites.operators.scan.strategies import cases

SLOW = "b1-l400-h4-p16-n16-bf16-slow-D-init"


def fault_of(function, name):
    inputs = make_inputs(Case.parse(name), "cpu")
    return Expectation(inputs).judge(function(**inputs), tf32=False).fault


@given(cases())
def test_the_scan_rounded_once_passes(case):
    inputs = make_inputs(case.but(options=case.options - {"varlen"}), "cpu")
    y, state = scan(**{name: value for name, value in inputs.items() if name != "return_final_states"})
    y = y.to(inputs["x"].dtype)
    outcome = Expectation(inputs).judge((y, state.float()) if inputs["return_final_states"] else y, tf32=False)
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
    assert "in head 2" in Expectation(inputs).judge((out, final), tf32=False).fault


def test_float32_without_tf32_is_held_to_more_digits():
    inputs = make_inputs(Case.parse(SLOW.replace("bf16", "fp32")), "cpu")
    out, final = faulty.sound(**inputs)
    result = (out.half().float(), final)
    assert Expectation(inputs).judge(result, tf32=True).fault is None
    assert Expectation(inputs).judge(result, tf32=False).fault


def test_infinity_passes_only_where_the_true_output_overflows():
    inputs = make_inputs(Case.parse("b1-l8-h1-p4-n4-fp16-slow-D"), "cpu")
    inputs["D"][:] = 1e5
    out, final = faulty.sound(**inputs)
    assert 0 < out.isinf().sum() < out.numel()
    assert Expectation(inputs).judge((out, final), tf32=False).fault is None
    assert Expectation(inputs).judge((out * torch.inf, final), tf32=False).fault


def test_two_results_inside_the_bounds_can_still_be_too_far_apart():
    inputs = make_inputs(Case.parse(SLOW.replace("bf16", "fp32")), "cpu")
    (out, final), wanted = faulty.sound(**inputs), Expectation(inputs)
    high, low = (out * 1.0015, final), (out * 0.9985, final)
    assert [wanted.judge(result, tf32=True).fault for result in (high, low)] == [None, None]
    assert wanted.judge(high, tf32=True, other=low, widen=1.5).fault


@given(cases(), st.sampled_from([1, 2**14, 2**23]))
def test_the_chunked_reference_equals_the_token_by_token_scan(case, block):
    inputs = make_inputs(case.but(options=case.options - {"varlen", "nofinal", "padded"}), "cpu")
    y, state = scan(**{name: value for name, value in inputs.items() if name != "return_final_states"})
    with mock.patch.object(bounds, "BLOCK", block):
        *outs, final = Expectation(inputs).reference.blocks()
    magnitude = torch.cat([each.magnitude for each in outs], 1)
    assert ((torch.cat([each.exact for each in outs], 1) - y).abs() <= 1e-11 * magnitude + 1e-290).all()
    assert ((final.exact - state.transpose(1, 2)).abs() <= 1e-11 * final.magnitude + 1e-290).all()


@pytest.mark.parametrize("token", [0, 1000, 8192, 16383])
def test_every_token_of_a_long_case_is_compared(monkeypatch, token):
    monkeypatch.setattr(bounds, "BLOCK", 2**16)
    monkeypatch.setattr(bounds, "KEPT", 0)
    inputs = make_inputs(Case.parse("b1-l16384-h1-p4-n4-fp32-slow-D"), "cpu")
    out, final = faulty.sound(**inputs)
    assert Expectation(inputs).judge((out, final), tf32=False).fault is None
    out[0, token] = 0
    assert f"within batch 0, token {token}, head 0" in Expectation(inputs).judge((out, final), tf32=True).fault


def test_a_fault_that_spans_blocks_is_one_finding_and_a_small_loss_names_its_block(monkeypatch):
    monkeypatch.setattr(bounds, "BLOCK", 2**14)
    inputs = make_inputs(Case.parse("b1-l4096-h1-p16-n4-bf16-slow-D"), "cpu")
    out, final = faulty.sound(**inputs)
    lost, low = out.clone(), out.clone()
    lost[0, 500:3500], low[0, 1024:2048] = torch.nan, 0.99 * out[0, 1024:2048]
    wanted = Expectation(inputs)
    assert "48000 of 65536 elements, within batch 0, token 500 to 3499" in wanted.judge((lost, final), False).fault
    assert "at token 1024 to 2047; the bound" in wanted.judge((low, final), False).fault


def test_a_nan_in_the_inputs_does_not_excuse_the_other_heads():
    inputs = make_inputs(Case.parse(SLOW), "cpu")
    inputs["dt"][0, 9, 0] = torch.nan
    assert "head 1, channel 3" in Expectation(inputs).judge(faulty.one_wrong_element(**inputs), False).fault


def test_a_tensor_subclass_is_no_result():
    class Lazy(torch.Tensor):
        pass

    inputs = make_inputs(Case.parse(SLOW), "cpu")
    out, final = faulty.sound(**inputs)
    assert "Lazy" in Expectation(inputs).judge((out.as_subclass(Lazy), final), False).fault
