"""The norm's backward pass, beyond what `test_serving_operators` holds every operator to."""

import pytest
import torch
from layers import counted_launches
from serving import KERNEL_PLACES, inputs_of, on
from torch.nn.functional import silu

import mambatile
from mambatile_suites.operators.norm.grad_expectation import HARNESS, NormGradExpectation


def fault_of(function, inputs):
    return NormGradExpectation(inputs).judge(HARNESS.differentiate(function, inputs), False).fault


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("width", [20, 8200])
def test_with_an_eps_of_zero_the_rows_past_the_end_stay_out_of_the_sums(place, width):
    with on(place) as device:
        inputs = inputs_of(f"normgrad-r3-g3-w{width}-fp32-z-bias-shared", device) | {"eps": 0.0}
        assert fault_of(mambatile.rmsnorm_fn, inputs) is None


def test_the_kernel_runs_after_a_forward_kernel_and_not_after_the_torch_backend():
    inputs = inputs_of("normgrad-r2-w16-fp32-z")
    with on("interpreter"), counted_launches() as counts:
        HARNESS.differentiate(mambatile.rmsnorm_fn, inputs)
        with mambatile.backend("torch"):
            HARNESS.differentiate(mambatile.rmsnorm_fn, inputs)
    assert counts == {"rms_norm": 1, "rms_norm_gradients": 1}


def with_the_gradient_of(surrogate, value):
    return surrogate + (value - surrogate).detach()


def norm_with(fault):
    """Each gives the right output."""

    def function(x, weight, bias, z, eps, norm_before_gate):
        x, z, weight = x.float(), z.float(), weight.float()
        gate = with_the_gradient_of(z * z.sigmoid().detach(), silu(z)) if fault == "slope" else silu(z)
        v = x * gate
        scale = (v.square().mean(-1, keepdim=True) + eps).rsqrt()
        n = v * (scale.detach() if fault == "mean" else scale)
        weights = torch.cat([weight.expand(len(x) - 1, -1), (weight.detach() if fault == "row" else weight)[None]])
        return (n * weights + (bias.detach() if fault == "frozen" else bias)).bfloat16()

    return function


@pytest.mark.parametrize(
    ("fault", "named"),
    [("slope", "of z is wrong"), ("mean", "of x"), ("row", "of weight"), ("frozen", "of bias is None")],
)
def test_the_check_names_the_gradient_that_is_wrong(fault, named):
    inputs = inputs_of("normgrad-r40-w256-bf16-z-bias")
    assert fault_of(norm_with(None), inputs) is None
    assert fault_of(norm_with(fault), inputs).startswith(f"The gradient {named}")
