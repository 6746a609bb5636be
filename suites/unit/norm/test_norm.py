import math

import pytest
import torch
from serving import KERNEL_PLACES, PLACES, inputs_of, on
from torch.nn.functional import rms_norm, silu

import mambatile
from mambatile.runtime.launch import Gpu, StandIn, standing_in
from mambatile_reference.norm import norm
from mambatile_suites.operators.norm.operator import OPERATOR


@pytest.mark.parametrize("last", [False, True])
def test_the_reference_agrees_with_pytorchs_own_norm(last):
    torch.manual_seed(0)
    (x, z), (weight, bias) = torch.randn(2, 5, 3, 8).double(), torch.randn(2, 3, 8).double()
    expected = (rms_norm(x if last else x * silu(z), (8,), eps=0.1) * weight + bias) * (silu(z) if last else 1)
    actual = norm(x.flatten(1), weight.flatten(), bias.flatten(), z.flatten(1), 0.1, 8, last)
    torch.testing.assert_close(actual, expected.flatten(1), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("sizes", [(16,), (2, 3, 4, 16), (0, 16), (3, 0)])
def test_any_leading_axes_in_any_order_and_empty_ones(place, sizes):
    with on(place) as device:
        x, weight = torch.randn(sizes, device=device), torch.randn(sizes[-1], device=device)
        x = x.transpose(1, 2) if x.ndim == 4 else x
        y = mambatile.rmsnorm_fn(x, weight, None)
    assert y.is_contiguous()
    torch.testing.assert_close(y, x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight)


@pytest.mark.parametrize("place", KERNEL_PLACES)
def test_nan_spoils_its_own_group_or_channel_and_no_other(place):
    with on(place) as device:
        given = inputs_of("norm-r3-g2-w24-fp32-z", device)
        given["x"][1, 30] = given["weight"][5] = math.nan
        torch.testing.assert_close(mambatile.rmsnorm_fn(**given), norm(**given).float(), equal_nan=True)


def test_the_heads_of_a_projection_are_read_where_they_lie():
    pytest.importorskip("cuda.tile")
    queries, launches = torch.randn(2, 7, 3 * 4 * 16)[..., :64].unflatten(-1, (4, 16)), []
    with standing_in(StandIn("cpu", Gpu("H100", 90, 132), launches.append)):
        mambatile.rmsnorm_fn(queries, torch.ones(16), None)
    assert launches[0].arguments[0].data_ptr() == queries.data_ptr()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.tensor(1.0)}, ValueError, r"x has shape \(\)"),
        ({"x": torch.ones(2, 12).long()}, TypeError, "x has dtype torch.int64"),
        ({"weight": None}, TypeError, "weight is NoneType"),
        ({"weight": torch.ones(5)}, ValueError, r"weight has shape \(5,\); it must be \(channels=12\)"),
        ({"bias": torch.ones(4)}, ValueError, r"bias has shape \(4,\); it must be \(channels=12\)"),
        ({"z": torch.ones(12)}, ValueError, r"z has shape \(12,\); it must be \(2, 12\)"),
        ({"group_size": 5}, ValueError, "group_size is 5; it must be a divisor of x's 12 channels"),
        ({"group_size": 0}, ValueError, "group_size is 0"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
        ({"eps": None}, ValueError, "eps is None"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        mambatile.rmsnorm_fn(**inputs_of("norm-r2-g3-w4-fp32-z") | changes)


@pytest.mark.parametrize("changes", [{"eps": 1e-6}, {"group_size": None}, {"norm_before_gate": True}, {"bias": None}])
def test_the_judge_sees_a_misread_argument(changes):
    given = inputs_of("norm-r8-g2-w64-bf16-z-bias-scaled")
    expectation = OPERATOR.expect(given)
    assert expectation.judge(mambatile.rmsnorm_fn(**given), False).fault is None
    assert "The output is wrong" in expectation.judge(mambatile.rmsnorm_fn(**given | changes), False).fault
