import math

import pytest
import torch
from serving import PLACES, inputs_of, on

import mambatile
from mambatile.runtime.launch import Gpu
from mambatile_reference import step as reference
from mambatile_reference.scan import scan
from mambatile_suites.core import registry
from mambatile_suites.core.recording import record
from mambatile_suites.operators.step.operator import OPERATOR

SMALL = "step-b3-h2-p4-n8-fp32-D-z-bias-softplus"


def test_the_reference_is_the_scan_over_one_token():
    given = inputs_of("step-b3-h4-g2-p5-n7-fp32-Dp-z-bias-softplus")
    token = {name: given[name][:, None] for name in ("x", "B", "C", "z")}
    heads = {"dt": given["dt"][:, None, :, 0], "A": given["A"][:, 0, 0], "dt_bias": given["dt_bias"][:, 0]}
    y, state = scan(**token, **heads, D=given["D"], initial_states=given["state"], dt_softplus=True)
    torch.testing.assert_close(reference.step(**given), (y[:, 0], state), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("slots", [[-1, 3, 0], [-1, -7, -1], [2**32, 3, -1], [0, -1, -1]])
def test_a_row_without_a_slot_leaves_the_state_alone(place, slots):
    with on(place) as device:
        given = inputs_of(SMALL, device) | {"state_batch_indices": torch.tensor(slots, device=device)}
        y, state = reference.step(**given | {"state_batch_indices": torch.tensor([s if s < 3 else -1 for s in slots])})
        y[[slot >= 3 for slot in slots]] = math.nan
        actual = mambatile.selective_state_update(**given), given["state"]
    torch.testing.assert_close(actual, (y.float(), state.float()), equal_nan=True)


@pytest.mark.parametrize("place", PLACES)
def test_mamba_1_shapes_update_the_callers_state(place):
    with on(place) as device:
        given = inputs_of("step-b2-h1-p24-n16-fp32-Dp-z-bias-softplus-untied", device)
        y, state = reference.step(**given)
        headless = {name: given[name][0] for name in ("A", "D", "dt_bias")}
        headless |= {name: given[name][:, 0] for name in ("state", "x", "dt", "B", "C", "z")}
        actual = mambatile.selective_state_update(**headless, dt_softplus=True), given["state"]
    torch.testing.assert_close(actual, (y[:, 0].float(), state.float()))


@pytest.mark.parametrize("place", PLACES)
def test_slots_past_the_batch_stay_as_they_are_and_an_empty_batch_is_fine(place):
    with on(place) as device:
        given = inputs_of(SMALL, device)
        for rows in (0, 2):
            before = given["state"].clone()
            fewer = {name: given[name][:rows] for name in ("x", "dt", "B", "C", "z")}
            assert mambatile.selective_state_update(**given | fewer).shape == (rows, 2, 4)
            assert (given["state"] != before).flatten(1).any(1).tolist() == [slot < rows for slot in range(3)]


@pytest.mark.parametrize("place", PLACES)
def test_the_step_gives_no_gradient_and_autograd_notices_the_changed_state(place):
    with on(place) as device:
        given = inputs_of(SMALL, device)
        loss = (given["x"].requires_grad_()[..., None] * given["state"]).sum()
        assert not mambatile.selective_state_update(**given).requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"state": torch.zeros(2, 2, 4, 8)}, ValueError, "state has 2 slots, but x has batch 3"),
        ({"state": torch.zeros(1, 2, 4, 8).expand(3, -1, -1, -1)}, ValueError, "state is an expanded view"),
        ({"state": torch.zeros(3, 2, 4, 8).double()}, TypeError, "state has dtype torch.float64"),
        ({"state": None}, TypeError, "state is NoneType"),
        ({"x": [1.0]}, TypeError, "x is list"),
        ({"A": torch.zeros(2)}, ValueError, r"A has shape \(2,\); it must be \(heads=2, headdim=4, dstate=8\)"),
        ({"B": torch.zeros(3, 3, 8)}, ValueError, "B has 3 groups, which does not divide x's 2 heads"),
        ({"z": torch.zeros(3, 2, 4, device="meta")}, ValueError, "z is on meta, but x is on cpu"),
        ({"state_batch_indices": torch.zeros(3)}, TypeError, "state_batch_indices has dtype torch.float32"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        mambatile.selective_state_update(**inputs_of(SMALL) | changes)


def spoil_by_rounding_the_state(y, state, slots):
    state[slots[0]] = state[slots[0]].half()


def spoil_a_free_slot(y, state, slots):
    state[min(set(range(len(state))) - set(slots)), 0, 0, 0] += 1e-6


def spoil_one_output(y, state, slots):
    y[2, 1, 3] += 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_by_rounding_the_state, "The state is wrong"),
        (spoil_a_free_slot, "which no row names"),
        (spoil_one_output, "The output is wrong in 1 of"),
    ],
)
def test_the_judge_sees_a_planted_fault(spoil, message):
    given = inputs_of("step-b3-h2-p8-n16-bf16-D-bias-softplus-pool")
    expectation = OPERATOR.expect(given)
    result = OPERATOR.call(mambatile.selective_state_update, given)
    assert expectation.judge(result, False).fault is None
    spoil(*result, given["state_batch_indices"].tolist())
    assert message in expectation.judge(result, False).fault


def test_zeros_in_a_padding_row_are_only_our_convention():
    given = inputs_of("step-b3-h2-p8-n16-bf16-D-bias-softplus-pool")
    expectation, [convention] = OPERATOR.expect(given), OPERATOR.conventions
    result = OPERATOR.call(mambatile.selective_state_update, given)
    assert convention(given, result) is None
    result[0][1, 0, 0] = 1e-6
    assert expectation.judge(result, False).fault is None
    assert "padding rows is not zero" in convention(given, result)


@pytest.mark.parametrize(
    ("name", "blocks", "occupancy"),
    [
        ("step-b1-h16-n128-bf16", 128, None),
        ("step-b1-h128-n128-bf16", 512, None),
        ("step-b16-h16-n128-bf16", 512, None),
        ("step-b256-h16-n128-bf16", 16384, None),
        ("decode-b1-t4-h128-n128-bf16-blocks", 512, 8),
        ("decode-b1-t4-h128-n128-bf16-tree-buffer", 1024, None),
        ("decode-b1-t8-h128-n128-bf16-blocks", 1024, None),
    ],
)
def test_a_small_batch_runs_in_one_wave_and_only_a_short_chain_gives_up_registers(name, blocks, occupancy):
    pytest.importorskip("cuda.tile")
    launches = []
    record(registry.parse_case(name), "cutile", Gpu("H100", 90, 132), launches)
    assert [(each.grid, each.occupancy) for each in launches] == [((blocks,), occupancy)]
