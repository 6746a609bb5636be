"""The fused backend on the interpreter, and what its policy launches."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("cuda.tile")

import mambatile
from mambatile.runtime import replay
from mambatile.runtime.cutile_internals import kernel_function
from mambatile.runtime.export import signature
from mambatile.runtime.launch import Gpu, StandIn, standing_in
from mambatile.ssd import cutile, policy, three_kernel
from mambatile.ssd.fused.backend import Config
from mambatile.ssd.fused.segment_states import GainConfig
from mambatile.ssd.fused.segments import JOINS, MOST, Cuts, first_chunk, fit_skew
from mambatile.ssd.fused.walk import WalkConfig
from mambatile.ssd.problem import Shape
from mambatile.ssd.space import fixed
from mambatile_reference import interpret
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.expectation import Expectation
from mambatile_suites.operators.scan.inputs import make_inputs

H100 = Gpu("H100", 90, 132)
RAGGED = "b2-l330-h2-p40-n48-{}-slow-Dp-z-bias-softplus-limit-init-sliced"
PACKED = "b1-l330-h4-g2-p24-n40-{}-slow-D-init-packed-varlen-at0.1.64.64.65.70.256.330"
WALKS = {"swapped": WalkConfig(swap=True, occupancy=2), "in parts": WalkConfig(16, 16, bulk_states=False)}


def inputs_of(name):
    return make_inputs(Case.parse(name), "cpu")


def interpreted(inputs, config, backend="cutile"):
    with interpret(multiprocessors=3), mambatile.backend(backend), fixed(config):
        return mambatile.mamba_chunk_scan_combined(**inputs)


def launches_of(name, backend="cutile", gpu=H100):
    launches = []
    with standing_in(StandIn("meta", gpu, launches.append)), mambatile.backend(backend):
        mambatile.mamba_chunk_scan_combined(**make_inputs(Case.parse(name), "meta"))
    return launches


def kernels_of(*arguments, **options):
    return [kernel_function(launch.kernel).__name__ for launch in launches_of(*arguments, **options)]


@pytest.mark.parametrize("name", [RAGGED.format("bf16"), PACKED.format("fp16")])
@pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)
@pytest.mark.parametrize("join", JOINS)
def test_every_join_gives_the_scan(join, walk, name):
    inputs = inputs_of(name)
    result = interpreted(inputs, Config(Cuts(4, join), GainConfig(32), walk))
    assert Expectation(inputs).judge(result, tf32=True).fault is None


def test_a_relay_gives_the_bits_of_an_uncut_walk():
    inputs = inputs_of(RAGGED.format("bf16"))
    cut, whole = (interpreted(inputs, Config(cuts)) for cuts in (Cuts(MOST, "relay"), Cuts()))
    torch.testing.assert_close(cut, whole, rtol=0, atol=0)


def test_rows_taken_one_at_a_time_give_the_same_bits(monkeypatch):
    inputs, config = inputs_of(RAGGED.format("bf16") + "-packed"), Config(Cuts(2), walk=WalkConfig(dstate_tile=32))
    together = interpreted(inputs, config)
    monkeypatch.setattr(cutile, "is_wide", lambda *_: True)
    torch.testing.assert_close(interpreted(inputs, config), together, rtol=0, atol=0)


@pytest.mark.parametrize(
    "config", [Config(Cuts(2)), Config(Cuts(2), walk=WalkConfig(occupancy=2)), three_kernel.Config()]
)
@pytest.mark.parametrize("ends", [[0, 100, 50, 150], [0, 50, 100, 151], [1, 50, 100, 150], [0, -70, 100, 2**40]])
def test_boundaries_that_the_host_did_not_read_spoil_the_sequences_states_alone(monkeypatch, config, ends):
    inputs = inputs_of("b1-l150-h1-p4-n4-bf16-slow-packed-varlen-at50.100")
    out, final, _ = interpreted(inputs, config)
    monkeypatch.setattr("mambatile.ssd.problem.is_readable", lambda _: False)
    *others, states = interpreted(inputs | {"cu_seqlens": torch.tensor(ends)}, config)
    torch.testing.assert_close(others, [out, final], rtol=0, atol=0)
    assert states.isnan().all()


def test_a_fixed_configuration_does_not_change_a_backend_that_is_named():
    with fixed(three_kernel.Config()):
        assert kernels_of("b1-l64-h1-n64-bf16", "fused") == ["prepare", "walk"]
    with fixed(Config()):
        assert kernels_of("b1-l64-h1-n64-bf16", "three-kernel") == ["chunk_cumsum", "fwd_pass_state", "compute_out"]


@pytest.mark.parametrize(("cuts", "words"), [((0,), "segments is 0"), ((2, "guess"), "join is 'guess'")])
def test_impossible_cuts_are_refused(cuts, words):
    with pytest.raises(ValueError, match=words):
        Cuts(*cuts)


@given(st.integers(1, MOST), st.integers(0, 2**25 - MOST), st.floats(0, 1e7))
def test_the_segments_cover_the_chunks_in_order(segments, more, shorter):
    chunks = segments + more
    skew = fit_skew(shorter, chunks, segments)
    edges = [first_chunk(segment, chunks, segments, skew) for segment in range(segments + 1)]
    assert (edges[0], edges[-1]) == (0, chunks)
    assert all(begin <= end for begin, end in pairwise(edges))


@given(
    st.integers(1, 300), st.integers(1, 2**19), st.integers(1, 130), st.sampled_from([8, 64, 80]),
    st.sampled_from([16, 128, 200, 512]), st.sampled_from([torch.bfloat16, torch.float16]), st.booleans(),
)  # fmt: skip
def test_the_choices_hold_whatever_the_policy_picks(batch, length, heads, headdim, dstate, dtype, gated):
    shape = Shape(batch, length, heads, 1, headdim, dstate, dtype, gated, 128)
    choices = policy.choices(shape._replace(batch=1, length=64, heads=1), H100)
    for backend in ("cutile", "fused", "three-kernel"):
        config = policy.built_in(backend, shape, H100)
        if isinstance(config, Config) and config.cuts.segments > 1:
            config = replace(config, cuts=Cuts(3, config.cuts.join))
        assert config in choices


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("b4-l1024-h8-n128-bf16", ["prepare", "walk"]),
        ("b4-l65536-h8-n256-bf16", ["prepare", "segment_gains", "walk"]),
        ("b4-l4096-h80-n128-bf16", ["prepare", "walk", "walk", "walk"]),
        ("b4-l1024-h8-n256-bf16", ["chunk_cumsum", "fwd_pass_state", "compute_out"]),
        ("b4-l16384-h8-n512-bf16", ["chunk_cumsum", "fwd_pass_state", "compute_out"]),
        ("b4-l4096-h128-g8-n128-fp32", ["prepare", "walk"]),
        ("b4-l4096-h128-g8-n128-fp16", ["prepare", "group_norms", "operand_bounds", "walk"]),
        ("b4-l4096-h8-n128-fp32", ["chunk_cumsum", "fwd_pass_state", "compute_out"]),
    ],
)
def test_cutile_runs_what_was_fastest_on_an_h100(name, kernels):
    assert kernels_of(name) == kernels


def test_a_gpu_that_was_not_measured_runs_the_published_kernels():
    assert "walk" not in kernels_of("b4-l4096-h8-n128-bf16", gpu=replace(H100, arch=100))


def test_two_hundred_lengths_share_a_few_compiled_kernels():
    launches = [each for step in range(200) for each in launches_of(f"b1-l{16 + step**2}-h24-n128-bf16-D")]
    assert len({(id(launch.hinted_kernel()), repr(signature(launch))) for launch in launches}) <= 12


def test_slices_of_a_projection_are_not_copied():
    inputs = make_inputs(Case.parse("b2-l4001-h24-n128-bf16-z-bias-softplus-proj"), "meta")
    launches = []
    with standing_in(StandIn("meta", H100, launches.append)), mambatile.backend("cutile"):
        mambatile.mamba_chunk_scan_combined(**inputs)
    passed = {id(argument) for launch in launches for argument in launch.arguments}
    assert {id(inputs[name]) for name in ("x", "dt", "B", "C", "z")} <= passed


@pytest.mark.parametrize(
    "config",
    [
        Config(Cuts(2), walk=WalkConfig(dstate_tile=16)),
        Config(Cuts(2, "relay")),
        three_kernel.Config(three_kernel.Layout(head_major=False)),
    ],
)
def test_replayed_launches_give_the_same_bits_and_follow_the_arguments(monkeypatch, config):
    first, second = (inputs_of(f"b1-l130-h2-p8-n24-bf16-slow-D-z-bias-init-packed-s{seed}") for seed in (1, 2))
    changes = [
        {"C": second["B"]},
        {},
        {"dt_limit": (0.01, 0.02)},
        {"dt_softplus": True},
        {"D": None},
        {"seq_idx": None},
    ]
    calls = [first | {"C": first["B"]}, first, *(second | change for change in changes)]
    plain = [interpreted(inputs, config) for inputs in calls]
    monkeypatch.setattr(replay, "REPLAYED", "cpu")
    monkeypatch.setattr(replay, "_replays", {})
    torch.testing.assert_close([interpreted(inputs, config) for inputs in calls], plain, rtol=0, atol=0)
    monkeypatch.setattr(cutile, "_launches", None)
    torch.testing.assert_close([interpreted(inputs, config) for inputs in calls], plain, rtol=0, atol=0)
