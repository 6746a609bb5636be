"""The suite's power and its false alarms, in this process and on the fixed cases. `python -m zoo` runs the whole."""

from functools import partial

import pytest
import torch
import zoo
from zoo.plain import InOrder

import mambatile
from mambatile_suites.check.examine import Depth, Examiner, _kept_reference
from mambatile_suites.core.bounds import Expected
from mambatile_suites.core.registry import parse_case
from mambatile_suites.core.supports import Supports
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.expectation import drifted_log_decays, exact_log_decays
from mambatile_suites.operators.scan.fixed import FIXED
from mambatile_suites.testing import assert_equivalent, supports

BY_A_PROPERTY = {
    "updates_the_initial_state": "It changed its input initial_states.",
    "reuses_its_output": "A later call overwrote",
    "keeps_A_by_address": "with new values in the same tensors",
    "last_bit_is_random": "it gave other bits",
    "future_leaks_1e_7": "With other values from token",
    "rows_leak_1e_7": "in every batch row but",
}


def examine(name, case, depth=Depth.FULL, supports=Supports()):  # noqa: B008
    return Examiner(getattr(zoo, name), supports, True, torch.device("cpu")).examine(case, depth)


def test_every_edit_applies():
    assert all(
        callable(getattr(zoo, name)) for name in [*zoo.FAULTS, *zoo.SOUND, *zoo.GRADIENT_FAULTS, *zoo.SOUND_GRADIENTS]
    )


def test_the_fixed_cases_catch_each_fault_in_steps_precision_and_packing():
    unseen = {*zoo.faults.STEPS, *zoo.faults.PRECISION, *zoo.faults.PACKED} - {"sequences_leak_1e_6"}
    functions = {name: Examiner(getattr(zoo, name), Supports(), True, torch.device("cpu")) for name in unseen}
    for case in sorted(FIXED, key=lambda case: case.heads * case.headdim * case.dstate * case.length):
        unseen -= {name for name in unseen if functions[name].examine(case, Depth.ONE_CALL).fault}
    assert not unseen


@pytest.mark.parametrize("name", BY_A_PROPERTY)
def test_a_property_catches_what_equality_cannot(name):
    case = Case.parse("b2-l100-h2-p8-n8-c64-fp32-slow-init")
    assert BY_A_PROPERTY[name] in examine(name, case).fault
    assert name == "updates_the_initial_state" or examine(name, case, Depth.ONE_CALL).fault is None


@pytest.mark.parametrize(
    ("name", "case", "words"),
    [
        (
            "sequences_leak_1e_6",
            "b1-l100-h2-p8-n8-c64-fp32-slow-packed-at70",
            "outside the sequence at tokens 70 to 99",
        ),
        ("initial_state_of_row_0", "b2-l100-h2-p8-n8-c64-fp32-slow", "continued from its final state"),
        ("one_token_ignores_the_initial_state", "b1-l2-h2-p8-n8-fp32-slow", "Cut before token 1"),
        ("exactly_one_chunk", "b1-l100-h2-p8-n8-c64-fp32-slow-packed-at36-s1", "tokens 36 to 99 of row 0 run alone"),
        ("squeezes_one_token", "b1-l2-h2-p8-n8-fp32-slow", "The output is (1, 2, 8)"),
    ],
)
def test_a_related_call_is_named_in_its_failure(name, case, words):
    assert words in examine(name, Case.parse(case)).fault


def test_other_bits_pass_once_they_are_declared():
    found = examine("last_bit_is_random", FIXED[0].but(dtype="fp32"), supports=Supports(deterministic=False))
    assert (found.fault, "same bits again" in found.held) == (None, False)


def test_sound_implementations_pass_the_fixed_cases():
    for index, case in enumerate(FIXED):
        for name in zoo.SOUND[index % 4 :: 4]:
            assert examine(name, case, Depth.FULL if index % 7 == 0 else Depth.ONE_CALL).fault is None, (
                name,
                case.name,
            )


DRIFTING = [
    "b1-l217-h6-g3-p128-n5-c192-fp16-extreme-bias-init-idle-packed-varlen-int64-s53",
    "grad-b2-l19-h3-p1-n1-fp16-extreme-bias-idle-s1",
]


@pytest.mark.parametrize("name", DRIFTING)
def test_a_running_sum_in_order_needs_the_drift_term_and_our_torch_backend_does_not(name, monkeypatch):
    case = parse_case(name)
    assert examine("running_sum_in_order", case).fault is None

    _kept_reference.cache_clear()
    monkeypatch.setattr(Expected, "with_drift", lambda part, drifted: part)
    assert " is wrong in " in examine("running_sum_in_order", case).fault
    # PyTorch's cumsum adds in order on a GPU, and in float64 on a CPU.
    cumsum = torch.Tensor.cumsum
    monkeypatch.setattr(
        torch.Tensor,
        "cumsum",
        lambda terms, *axis, **more: (InOrder.apply if terms.dtype == torch.float32 else cumsum)(terms, *axis, **more),
    )
    ours = Examiner(mambatile.mamba_chunk_scan_combined, Supports(), False, torch.device("cpu"))
    assert ours.examine(case, Depth.FULL).fault is None
    _kept_reference.cache_clear()


def test_the_drift_term_is_what_each_addition_can_lose():
    # After a sum of 2^20, float32 counts in eighths: a term of 1 may lose a sixteenth, and one of 0.01 itself.
    dt = torch.tensor([2.0**20, 0.01, 1.0], dtype=torch.float64).reshape(1, 3, 1)
    inputs = {"dt": dt, "A": -torch.ones(1), "chunk_size": 64}
    lost = drifted_log_decays(inputs) - exact_log_decays(inputs)
    assert lost.flatten().tolist() == pytest.approx([1 / 16, 0.01, 1 / 16], rel=1e-5)


def test_two_truncations_to_tf32_and_a_float16_result_are_within_the_bounds():
    case = "b2-l3-h72-g8-p1-n1-c96-fp16-none-D-misaligned-sparse-s57"  # one element loses just over 2 eps
    assert_equivalent(zoo.truncated_to_tf32, case, "cpu")
    with pytest.raises(AssertionError, match="wrong in"):
        assert_equivalent(supports(tf32=False)(partial(zoo.truncated_to_tf32)), case, "cpu")
