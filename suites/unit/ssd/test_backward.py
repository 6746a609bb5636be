"""The scan's backward kernels, in what the check's cases do not reach."""

from dataclasses import asdict

import pytest
import torch
from layers import TF32, assert_near, counted_launches
from serving import KERNEL_PLACES, PLACES, inputs_of, on

pytest.importorskip("cuda.tile")

import mambatile
from mambatile.runtime.export import export
from mambatile.runtime.launch import Gpu, StandIn, standing_in
from mambatile.runtime.toolchain import compile_obstacle
from mambatile.runtime.tuning import choice, records
from mambatile.runtime.tuning.trial import find_fault
from mambatile.ssd import wide
from mambatile.ssd.backward import policy
from mambatile.ssd.backward.group_gradients import GroupConfig
from mambatile.ssd.backward.pair_gradients import PairConfig
from mambatile.ssd.backward.policy import Config
from mambatile.ssd.backward.runs import Runs
from mambatile.ssd.backward.space import config_for, fixed
from mambatile.ssd.compute_out import OutConfig
from mambatile.ssd.fwd_pass_state import StateConfig
from mambatile.ssd.three_kernel import Layout
from mambatile.ssd.tuning.spaces import BACKWARD_SPACES
from mambatile_reference import interpret
from mambatile_suites.core import registry
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.inputs import shape_of
from mambatile_suites.testing import assert_gradients

CPU, H100, SPACE = torch.device("cpu"), Gpu("H100", 90, 132), BACKWARD_SPACES["cutile"]
RAGGED = "grad-b2-l150-h3-p40-n48-{}-slow-D-z-bias-softplus-init-packed-at70"
CONFIGS = {
    "plain": Config(),
    "swapped, in uneven runs": Config(
        fwd_pass_state=StateConfig(swap=True), dx=OutConfig(swap=True, persistent=True), runs=Runs(2)
    ),
    "small tiles, and more runs than heads": Config(
        Layout(64, head_major=False),
        runs=Runs(5),
        pair_gradients=PairConfig(32, 32),
        group_gradients=GroupConfig(32, 32),
    ),
}


def gradients(inputs):
    return registry.load("grad").call(mambatile.mamba_chunk_scan_combined, inputs)


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize(
    ("config", "dtype"), [*zip(CONFIGS.values(), ["bf16", "fp16", "fp32"], strict=True)], ids=CONFIGS
)
def test_every_configuration_gives_the_references_gradients(config, dtype, place):
    with on(place, multiprocessors=3) as device, fixed(config):
        inputs = inputs_of(RAGGED.format(dtype), device)
        assert registry.load("grad").expect(inputs).judge(gradients(inputs), tf32=True).fault is None


@pytest.mark.parametrize("place", PLACES)
def test_a_step_of_zero_has_the_gradient_of_what_it_would_write(place):
    """With no step anywhere nothing decays, and y[t] is the sum of d[s] x[s] (B[s] . C[t]) to first order."""
    with on(place) as device:
        inputs = inputs_of("grad-b1-l140-h1-p16-n16-fp32-slow-nofinal", device)
        inputs["dt"].zero_()
        found = gradients(inputs)
    x, B, C, dy = (inputs[name][0, :, 0].double() for name in ("x", "B", "C", "dout"))
    assert_near(found.dt[0, :, 0], ((dy @ x.T) * (C @ B.T)).tril().sum(0), TF32)
    assert not any(each.any() for each in (found.x, found.A, found.B, found.C))


@pytest.mark.parametrize("place", PLACES)
def test_a_step_on_a_limit_has_its_gradient_and_one_past_it_has_none(place):
    with on(place) as device:
        inputs = inputs_of("grad-b1-l4-h1-p4-n4-fp32-slow", device) | {"dt_limit": (0.25, 0.5)}
        inputs["dt"][0, :, 0] = torch.tensor([0.125, 0.25, 0.5, 0.75])
        assert gradients(inputs).dt.flatten().bool().tolist() == [False, True, True, False]


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("cuts", ["at5.5.70", "at0.20"])
def test_a_packed_sequences_state_has_the_gradients_of_the_final_state_of_the_row_up_to_there(cuts, place):
    def back(seeds, results):
        return dict(zip(leaves, torch.autograd.grad(results, [*leaves.values()], seeds, True), strict=True))

    with on(place) as device:
        inputs = inputs_of(f"b1-l90-h2-p8-n8-fp32-slow-D-z-bias-init-packed-varlen-{cuts}", device)
        leaves = {
            name: inputs[name].detach().requires_grad_() for name in ("x", "dt", "A", "B", "dt_bias", "initial_states")
        }
        out, _, states = mambatile.mamba_chunk_scan_combined(**inputs | leaves)
        seed, edges = (
            torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states),
            inputs.pop("cu_seqlens"),
        )
        parts = [back(seed * each[:, None, None, None], states) for each in torch.eye(len(seed), device=device)]
        from_output, from_all = back(out.detach(), out), back([out.detach(), seed], [out, states])
    for name in leaves:
        assert_near(from_all[name], from_output[name] + sum(part[name] for part in parts), 1e-5)
    for part, dfinal, begin, end in zip(parts, seed, edges[:-1], edges[1:], strict=True):
        cut = {name: inputs[name][:, :end] for name in ("x", "dt", "B", "C", "z", "seq_idx")}
        if begin == end:
            assert not any(each.any() for each in part.values())
        else:
            found = {name: each[:, :end] if name in cut else each for name, each in part.items()}
            assert_gradients(found, inputs | cut | {"dfinal_states": dfinal[None], "return_varlen_states": False})


def _one_token_of_ones(device):
    """In float16, with a headdim and a dstate of 8, a step of 1 and no decay."""
    shapes = {"x": (1, 1, 1, 8), "dt": (1, 1, 1), "B": (1, 1, 1, 8), "C": (1, 1, 1, 8)}
    leaves = {name: torch.ones(each, dtype=torch.half, device=device).requires_grad_() for name, each in shapes.items()}
    return leaves | {"A": torch.zeros(1, device=device), "chunk_size": 64}


@pytest.mark.parametrize("place", PLACES)
def test_a_float16_gradient_fits_though_its_parts_through_the_state_and_through_d_overflow(place):
    with on(place) as device:
        inputs = _one_token_of_ones(device)
        out = mambatile.mamba_chunk_scan_combined(**inputs, D=torch.tensor([-7.5], device=device))
        (dx,) = torch.autograd.grad(out, inputs["x"], torch.full_like(out, 10240))
    assert dx.unique().tolist() == [10240 * (8 - 7.5)]


@pytest.mark.parametrize("place", PLACES)
def test_a_float16_gradient_fits_though_its_parts_from_the_output_and_from_a_sequences_state_overflow(place):
    with on(place) as device:
        inputs, edges = _one_token_of_ones(device), torch.tensor([0, 1], device=device)
        out, states = mambatile.mamba_chunk_scan_combined(**inputs, cu_seqlens=edges, return_varlen_states=True)
        seeds = torch.full_like(out, 8192 + 256), torch.full_like(states, -8192)
        found = torch.autograd.grad([out, states], [inputs[name] for name in ("x", "B", "dt")], seeds)
    assert [each.unique().tolist() for each in found] == [[8 * 256], [8 * 256], [64 * 256]]


def test_rows_taken_one_at_a_time_give_the_same_gradients(monkeypatch):
    inputs = inputs_of("grad-b2-l40-h2-p8-n8-fp32-slow-D-z-bias-init")
    with on("interpreter"), fixed(Config()):
        together = gradients(inputs)
        monkeypatch.setattr(wide, "is_wide", lambda *_: True)
        torch.testing.assert_close(gradients(inputs), together, rtol=1e-6, atol=0)


def test_no_array_passes_cutiles_32_bit_strides():
    launches = []
    with standing_in(StandIn("meta", H100, launches.append)), mambatile.backend("cutile"):
        gradients(inputs_of("grad-b2-l524288-h80-n128-bf16-Dp-z-init", "meta"))
    strides = [max(value.stride()) for launch in launches for value in launch.arguments if torch.is_tensor(value)]
    assert max(strides) < 2**31


@pytest.mark.skipif(bool(compile_obstacle(90)), reason="needs tileiras")
@pytest.mark.parametrize("name", ["b2-l300-h4-p80-n48-fp16-D-z-init-packed", "b1-l1-h1-p1-n1-fp32-stateonly"])
def test_cutile_takes_the_variants_that_the_compile_check_leaves_out(name):
    launches = []
    with standing_in(StandIn("meta", H100, launches.append)), mambatile.backend("cutile"):
        gradients(inputs_of(f"grad-{name}", "meta"))
    assert len(launches) >= 10
    assert all(export(launch, 90, "tileir_bytecode") for launch in launches)


def test_only_the_kernels_of_the_wanted_gradients_run():
    with on("interpreter"), counted_launches() as counts:
        gradients(inputs_of("grad-b1-l8-h1-p4-n4-fp32-slow-only.x"))
        assert not counts["pair_gradients"]
        gradients(inputs_of("grad-b1-l8-h1-p4-n4-fp32-slow-only.B"))
        assert (counts["pair_gradients"], counts["compute_out"]) == (1, 3)


def test_what_no_block_writes_shows_as_nan_inside_the_registered_operators():
    before = torch.empty, torch.Tensor.new_empty
    with interpret(), standing_in(StandIn("cpu", H100, lambda launch: None)):
        found = gradients(inputs_of("grad-b1-l8-h1-p4-n4-fp32-slow"))
    assert all(each.isnan().all() for each in (*found[:5], *found.results))
    assert (torch.empty, torch.Tensor.new_empty) == before


@pytest.mark.parametrize(("name", "splits"), [("b4-l16384-h8-n128-bf16", 1), ("b1-l128-h64-n64-bf16", 64)])
def test_a_group_is_split_only_where_the_gpu_would_idle(name, splits):
    assert policy.built_in(shape_of(Case.parse(name)), H100).runs == Runs(splits)


def test_a_tuning_record_replaces_the_policy_except_while_a_candidate_is_timed():
    shape, gpu = shape_of(Case.parse("b4-l4096-h8-n128-bf16")), torch.device("cuda")
    last = {kernel: candidates[-1] for kernel, candidates in SPACE.families(shape, H100)[1].items()}
    records.write(records.cache_folder(), records.key_of(SPACE, shape, H100), records.Record(4096, last, 1e-3, 2e-3))
    assert asdict(config_for(shape, H100, gpu)) == last
    with choice.policies_only():
        assert config_for(shape, H100, gpu) == policy.built_in(shape, H100)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_tuners_exam_passes_the_real_kernels_and_fails_ones_that_lose_a_head(dtype, monkeypatch):
    monkeypatch.setattr("mambatile.ssd.tuning.gradient_task.PIECE", 100)
    shape = shape_of(Case.parse(f"b1-l256-h2-p16-n16-{dtype}-z"))
    configuration = asdict(Config())
    with interpret():
        assert find_fault(SPACE, [shape], configuration, CPU) is None
        monkeypatch.setattr("mambatile.ssd.backward.pair_gradients.heads_of", lambda *_: (0, 0, 1))
        assert "the gradient of" in find_fault(SPACE, [shape], configuration, CPU)
