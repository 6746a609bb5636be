"""The suite's power and its false alarms, in this process and on the fixed cases. `python -m zoo` runs the whole."""

import pytest
import torch
import zoo

from mambatile_suites.cases.case import Case
from mambatile_suites.cases.fixed import FIXED
from mambatile_suites.cases.supports import Supports
from mambatile_suites.equivalence.examine import Depth, Examiner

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


def test_a_running_sum_in_order_drifts_past_the_bound_after_extreme_decays():
    case = Case.parse("b1-l217-h6-g3-p128-n5-c192-fp16-extreme-bias-init-idle-packed-varlen-int64-s53")
    assert "token 186 to 189, head 0" in examine("running_sum_in_order", case).fault
    assert examine("short_formulas", case).fault is None
