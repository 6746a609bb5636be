"""The check's power on backward passes, its declarations and its API. `python -m zoo 0 grad` runs the whole zoo."""

from unittest import mock

import pytest
import torch
import zoo
from faulty import detached
from zoo import backward_edits

from mambatile_suites import testing
from mambatile_suites.check.examine import Depth, Examiner, Outcome
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.supports import Supports, parse_supports
from mambatile_suites.operators.scan import grad_scales
from mambatile_suites.operators.scan.coverage import GRADIENTS
from mambatile_suites.operators.scan.grad_case import GradCase
from mambatile_suites.operators.scan.grad_fixed import FEATURES, FIXED, LARGE
from mambatile_suites.operators.scan.grad_inputs import HARNESS

SMALL = GradCase.parse("grad-b2-l70-h2-p8-n8-c32-fp32-slow-D-z-bias-init")


def examine(name, case, depth=Depth.ONE_CALL, supports=Supports()):  # noqa: B008
    return Examiner(getattr(zoo, name), supports, True, torch.device("cpu")).examine(case, depth)


def test_the_fixed_cases_catch_each_fault_in_the_steps_and_the_decays(monkeypatch):
    monkeypatch.setattr(grad_scales, "_clamp_stops_on_a_limit", lambda: False)
    unseen = {*backward_edits.STEPS, *backward_edits.DECAYS}
    for case in (case for case in FIXED if case.headdim * case.dstate <= 512):
        unseen -= {name for name in unseen if examine(name, case).fault}
    assert not unseen


@pytest.mark.parametrize("stops", [False, True])
def test_a_step_of_zero_may_lack_its_gradient_only_where_pytorchs_clamp_gives_it_none(stops, monkeypatch):
    monkeypatch.setattr(grad_scales, "_clamp_stops_on_a_limit", lambda: stops)
    case = SMALL.but(options={"idle"}, seed=7 + stops)  # the examiner keeps the last case's reference
    assert (examine("a_step_of_0_is_masked", case).fault is None) == stops
    assert "nan" in examine("ddt_divides_by_the_step", case).fault


def test_sound_backward_passes_pass_the_fixed_cases():
    for index, case in enumerate(FIXED):
        name = zoo.SOUND_GRADIENTS[index % len(zoo.SOUND_GRADIENTS)]
        assert examine(name, case).fault is None, (name, case.name)


@pytest.mark.parametrize("name", zoo.SOUND_GRADIENTS)
def test_sound_backward_passes_stay_finite_where_a_share_of_a_gradient_would_overflow(name):
    case = "grad-b5-l2-h6-g2-p16-n16-fp16-extreme-Dp-softplus-init-cropped-packed-int64-dycropped-loud-s932"
    assert examine(name, GradCase.parse(case)).fault is None


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("saves_in_a_global", "With another call between its forward and its backward pass"),
        ("overwrites_what_it_saved", "In a second backward pass"),
        ("last_bit_of_dA_is_random", "it gave other bits"),
    ],
)
def test_a_property_catches_what_equality_cannot(name, words):
    assert examine(name, SMALL).fault is None
    assert words in examine(name, SMALL, Depth.FULL).fault


def test_gradients_that_vanish_with_one_option_are_a_fault_and_not_an_absence():
    found = examine("packed_calls_are_detached", SMALL.but(options={"packed"}))
    assert found.fault.endswith("it has gradients.")
    assert (
        Examiner(detached, Supports(), True, torch.device("cpu")).examine(SMALL, Depth.ONE_CALL).outcome
        is Outcome.NO_GRADIENTS
    )


def test_the_fixed_and_the_large_cases_reach_every_feature():
    cases = [*FIXED, *LARGE, *GRADIENTS.brief]
    assert [name for name, has in FEATURES.items() if not any(map(has, cases))] == []


def test_a_declaration_narrows_the_gradients_that_are_asked_for():
    assert parse_supports("gradients=x,B").fit(SMALL).wanted == ("x", "B")
    assert parse_supports("gradients=false").fit(SMALL) is None
    fitted = (declared := parse_supports("final_gradient=false")).fit(SMALL)
    assert examine("final_state_is_detached", SMALL).fault
    found = examine("final_state_is_detached", fitted, supports=declared)
    assert (found.fault, found.unsupported) == (None, None)
    with pytest.raises(CannotJudgeError, match="dy"):
        parse_supports("gradients=dy").check(GradCase)


def test_no_sizes_are_searched_for_the_gradients_of_a_kernel_that_has_none():
    with mock.patch.object(GradCase, "obeys", return_value=False) as tried:
        assert parse_supports("gradients=false").fit(SMALL) is None
        assert not tried.called
        assert parse_supports("gradients=x").fit(SMALL) is None
        assert tried.call_count > 1000


def test_gradients_of_ones_own_inputs_can_be_asserted():
    inputs = testing.make_inputs(SMALL.but(options={"nofinal"}), "cpu")
    x = inputs["x"].requires_grad_()
    [dx] = torch.autograd.grad(zoo.own_backward(**HARNESS.arguments_of(inputs)), x, inputs["dout"])
    testing.assert_gradients({"x": dx}, inputs)
    with pytest.raises(AssertionError, match="The gradient of x"):
        testing.assert_gradients({"x": 0.99 * dx}, inputs)
    with pytest.raises(ValueError, match="Give one or more of x, dt, A, B, C"):
        testing.assert_gradients({"z": dx}, inputs)
    with pytest.raises(ValueError, match="no cotangent"):
        testing.assert_gradients({"x": dx}, HARNESS.arguments_of(inputs))
