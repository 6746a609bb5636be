"""The kernels on the interpreter, in configurations that the policies do not all reach."""

from dataclasses import asdict, replace

import pytest
import torch

pytest.importorskip("cuda.tile")

import mambatile
from mambatile.runtime.launch import Gpu, StandIn, standing_in
from mambatile.runtime.tuning.trial import find_fault
from mambatile.ssd import cutile, policy
from mambatile.ssd.chunk_cumsum import CumsumConfig
from mambatile.ssd.compute_out import OutConfig
from mambatile.ssd.fwd_pass_state import StateConfig
from mambatile.ssd.space import fixed
from mambatile.ssd.three_kernel import Config, Layout
from mambatile.ssd.tuning.spaces import SPACES
from mambatile_reference import interpret
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.expectation import Expectation
from mambatile_suites.operators.scan.inputs import make_inputs, shape_of

CPU, H100 = torch.device("cpu"), Gpu("H100", 90, 132)
RAGGED = "b2-l150-h2-p40-n48-{}-slow-Dp-z-bias-softplus-limit-init-sliced"
CONFIGS = {
    "all off": Config(Layout(head_major=False)),
    "hints": Config(fwd_pass_state=StateConfig(latency=4), compute_out=OutConfig(latency=3, persistent=True)),
    "swapped": Config(fwd_pass_state=StateConfig(swap=True), compute_out=OutConfig(swap=True)),
    "small tiles": Config(Layout(32), CumsumConfig(1), StateConfig(16, 32), OutConfig(32, 16)),
}


def interpreted(inputs):
    with interpret(multiprocessors=3), mambatile.backend("three-kernel"):
        return mambatile.mamba_chunk_scan_combined(**inputs)


def launches_of(name):
    launches = []
    with standing_in(StandIn("meta", H100, launches.append)), mambatile.backend("three-kernel"):
        mambatile.mamba_chunk_scan_combined(**make_inputs(Case.parse(name), "meta"))
    return launches


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_every_optimisation_can_be_switched_without_changing_the_result(config, dtype):
    inputs = make_inputs(Case.parse(RAGGED.format(dtype)), CPU)
    with fixed(config):
        assert Expectation(inputs).judge(interpreted(inputs), tf32=True).fault is None


@pytest.mark.parametrize(("head_major", "strides"), [(True, (6144, 768, 256, 1)), (False, (6144, 1, 2048, 8))])
def test_the_layout_field_decides_how_the_decays_lie_in_memory(head_major, strides):
    with fixed(Config(Layout(head_major=head_major))):
        assert launches_of("b2-l256-h8-n64-bf16")[0].arguments[4].stride() == strides


@pytest.mark.parametrize("chunk", [16, 96])
def test_a_chunk_that_the_kernels_cannot_tile_is_refused(chunk):
    with pytest.raises(ValueError, match=f"chunk is {chunk}"):
        Layout(chunk)


def test_no_array_passes_cutiles_32_bit_strides():
    launches = launches_of("b2-l524288-h80-n128-bf16-z-init")
    arrays = [value for launch in launches for value in launch.arguments if torch.is_tensor(value)]
    assert len(launches) == 2 * 3
    assert max(max(array.stride()) for array in arrays) < 2**31


def test_rows_taken_one_at_a_time_give_the_same_bits(monkeypatch):
    inputs = make_inputs(Case.parse(RAGGED.format("bf16")), CPU)
    together = interpreted(inputs)
    monkeypatch.setattr(cutile, "is_wide", lambda *_: True)
    torch.testing.assert_close(interpreted(inputs), together, rtol=0, atol=0)


def test_a_step_of_nan_is_not_clamped_away():
    inputs = make_inputs(Case.parse("b1-l8-h1-p4-n4-fp32-slow-softplus"), CPU)
    inputs["dt"][0, 3] = torch.nan
    assert interpreted(inputs)[0][0, 3:].isnan().all()


def test_a_tiny_step_keeps_its_digits_through_the_softplus():
    inputs = make_inputs(Case.parse("b1-l8-h1-p4-n4-fp32-slow-softplus"), CPU)
    inputs["dt"][:] = -17
    assert Expectation(inputs).judge(interpreted(inputs), tf32=True).fault is None


@pytest.mark.parametrize("arch", [100, 103])
def test_blackwell_swaps_its_operands(arch):
    config = policy.three_kernels(shape_of(Case.parse("b4-l4096-h8-n128-bf16")), replace(H100, arch=arch))
    assert config.fwd_pass_state.swap
    assert config.compute_out.swap


def test_the_tuners_exam_passes_the_real_kernels_and_fails_ones_that_forget(monkeypatch):
    shape = shape_of(Case.parse("b1-l512-h2-p16-n16-bf16"))
    with interpret():
        assert find_fault(SPACES["three-kernel"], [shape], asdict(Config()), CPU) is None
        monkeypatch.setattr("mambatile.ssd.fwd_pass_state.state_share", lambda last, restarts: last * 0.0)
        assert "the output has a relative error" in find_fault(SPACES["three-kernel"], [shape], asdict(Config()), CPU)
