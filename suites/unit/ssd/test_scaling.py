"""float16 operands in units of their own, where the cases do not go."""

import pytest
import torch
from serving import KERNEL_PLACES, inputs_of, on

import mambatile
from mambatile_reference.scan import scan
from mambatile_suites import testing

BACKENDS = pytest.mark.parametrize("backend", ["fused", "three-kernel"])


def scanned(backend, inputs):
    with mambatile.backend(backend):
        return mambatile.mamba_chunk_scan_combined(**inputs)


@BACKENDS
@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("spoiler", [torch.inf, torch.nan])
def test_an_infinity_in_one_channel_of_x_costs_the_others_no_accuracy(spoiler, backend, place):
    with on(place) as device:
        inputs = inputs_of("b1-l140-h1-p16-n16-fp16-slow-init", device)
        exact = scan(**{name: each for name, each in inputs.items() if name != "return_final_states"})[0][..., 1:]
        inputs["x"][0, 5, 0, 0] = spoiler
        y = scanned(backend, inputs)[0][..., 1:]
    assert (y - exact).norm() < torch.finfo(torch.float16).eps * exact.norm()


@BACKENDS
@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("change", ["growth", "huge state", "chunks of zeros", "tiny steps"])
def test_the_units_follow_a_state_far_outside_float16s_range(change, backend, place):
    with on(place) as device:
        inputs = inputs_of("b1-l260-h2-p16-n16-fp16-none-init-dt32", device)
        if change == "growth":  # by 2^8 in 64 tokens
            inputs["A"].fill_(0.087), inputs["dt"].fill_(1), inputs["C"].mul_(2.0**-12), inputs["x"].mul_(2.0**-12)
            inputs["initial_states"].zero_(), inputs["C"][:, 200:].zero_()
        elif change == "tiny steps":
            inputs["dt"].mul_(1e-9), inputs["initial_states"].zero_()
        else:
            inputs["initial_states"].mul_(1e12), inputs["C"].zero_()
            inputs["x"][:, :200].mul_(change == "huge state")
        testing.assert_result(scanned(backend, inputs), inputs)
