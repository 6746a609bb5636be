"""What the equivalence suite cannot see in the kernels: odd input, the last digits, and what bears only on speed."""

from itertools import pairwise

import pytest
import torch

ct = pytest.importorskip("cuda.tile")

import mambatile  # noqa: E402
from mambatile.runtime import launch  # noqa: E402
from mambatile.runtime.activations import softplus  # noqa: E402
from mambatile.runtime.requests import ENDS, rises  # noqa: E402
from mambatile.ssd import tiles  # noqa: E402
from mambatile.ssd.fused.backend import Config  # noqa: E402
from mambatile.ssd.fused.segments import FINE, Cuts, first_chunk  # noqa: E402
from mambatile.ssd.fused.walk import WalkConfig  # noqa: E402
from mambatile.ssd.space import fixed  # noqa: E402
from mambatile_reference import interpret  # noqa: E402
from mambatile_suites.testing import assert_result, make_inputs  # noqa: E402


@ct.kernel
def verdict(ends, length: int, out):
    ct.store(out, (0,), ct.where(rises(ends, length), ct.full((1,), 1.0, ct.float32), 0.0))


def accepts(ends, length):
    with interpret():
        out = torch.empty(1)
        launch.run([launch.Launch(verdict, (1,), (ends, length, out))], out.device)
    return {1.0: True, 0.0: False}[out.item()]


@pytest.mark.parametrize("sequences", [1, 3, ENDS, ENDS + 1, 2 * ENDS + 7])
def test_one_wrong_boundary_is_found_wherever_it_is(sequences):
    ends = 2 * torch.arange(sequences + 1)
    assert accepts(ends, 2 * sequences)
    assert not accepts(ends, 2 * sequences - 1)
    assert not accepts(ends + 1, 2 * sequences + 1)
    for place in {1, sequences // 2 + 1, min(ENDS, sequences), sequences}:
        assert not accepts(ends.index_fill(0, torch.tensor(place), ends[place - 1] - 1), 2 * sequences)


@pytest.mark.parametrize("backend", ["fused", "three-kernel"])
def test_tokens_past_the_last_boundary_are_no_part_of_a_sequences_state(backend):
    inputs = make_inputs("b1-l100-h1-p4-n4-fp32-slow-packed-varlen-at50", "cpu")
    inputs["cu_seqlens"][-1] = 90
    with interpret(), mambatile.backend(backend):
        assert_result(mambatile.mamba_chunk_scan_combined(**inputs), inputs)


@pytest.mark.parametrize("backend", ["fused", "three-kernel"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_A_is_widened_before_it_is_scaled(backend, dtype):
    inputs = make_inputs("b1-l100-h4-p4-n4-fp32-slow-init", "cpu")
    A = inputs["A"].to(dtype)
    with interpret(), mambatile.backend(backend):
        narrow, wide = (mambatile.mamba_chunk_scan_combined(**inputs | {"A": each}) for each in (A, A.float()))
    torch.testing.assert_close(narrow, wide, rtol=0, atol=0)


def test_a_boundary_past_a_row_of_whole_chunks_is_not_followed(monkeypatch):
    inputs = make_inputs("b1-l128-h1-p4-n4-fp32-slow-packed-varlen-at50", "cpu")
    inputs["cu_seqlens"][-1] = 200
    monkeypatch.setattr(
        "mambatile.ssd.problem.is_readable", lambda _: False
    )  # as on a GPU, where the host does not read them
    with interpret(), mambatile.backend("fused"):
        assert mambatile.mamba_chunk_scan_combined(**inputs)[2].isnan().all()


@pytest.mark.parametrize("bulk_states", [False, True])
def test_a_walk_that_only_the_tuner_would_choose_takes_a_wide_state_in_parts(bulk_states):
    inputs = make_inputs("b1-l200-h2-p4-n40-bf16-none-init-packed-varlen-at170", "cpu")
    config = Config(Cuts(3), walk=WalkConfig(dstate_tile=16, swap=True, bulk_states=bulk_states))
    with interpret(), mambatile.backend("fused"), fixed(config):
        assert_result(mambatile.mamba_chunk_scan_combined(**inputs), inputs)


@ct.kernel
def softplus_of(values, out):
    ct.store(out, (0,), softplus(ct.load(values, (0,), (4096,))))


def test_the_softplus_has_no_bias_where_its_series_converges_slowest():
    values = torch.linspace(-0.02, 0, 4096)
    with interpret():
        out = torch.empty(4096)
        launch.run([launch.Launch(softplus_of, (1,), (values, out))], out.device)
    assert (out / values.double().exp().log1p()).mean() == pytest.approx(1, abs=5e-8)


@pytest.mark.parametrize(
    ("dtype", "exact", "computed"),
    [("bfloat16",) * 3, ("float16", "float16", "tfloat32"), ("float32", "tfloat32", "tfloat32")],
)
def test_operands_with_no_unit_take_the_narrowest_dtype_that_has_their_range(dtype, exact, computed):
    seen = []

    @ct.kernel
    def note(x):
        tile = ct.load(x, (0,), (4,))
        seen.extend([tiles.exact(tile).dtype, tiles.unbounded(tile.astype(ct.float32), x).dtype])
        assert tiles.operand(tile.astype(ct.float32), x).dtype == tiles.exact(tile).dtype

    with interpret():
        launch.run([launch.Launch(note, (1,), (torch.ones(4, dtype=getattr(torch, dtype)),))], torch.device("cpu"))
    assert seen == [getattr(ct, exact), getattr(ct, computed)]


def test_only_a_latency_of_zero_gives_no_hint():
    assert [tiles.hint(latency) for latency in (0, 1, 5)] == [None, 1, 5]


def test_each_segment_is_shorter_than_the_last_by_the_skew_and_ends_at_the_nearest_chunk():
    edges = [first_chunk(segment, 100, 4, skew=2 * FINE) for segment in range(5)]
    assert [end - begin for begin, end in pairwise(edges)] == [28, 26, 24, 22]
    assert [first_chunk(segment, 10, 4, skew=0) for segment in range(5)] == [0, 3, 5, 8, 10]


@pytest.mark.parametrize("backend", ["fused", "three-kernel"])
@pytest.mark.parametrize("axis", ["batch", "length", "heads", "headdim", "dstate"])
def test_a_size_of_zero_leaves_only_the_skip_term_and_the_initial_state(backend, axis):
    sizes = {"batch": 2, "length": 3, "heads": 2, "headdim": 4, "dstate": 5} | {axis: 0}
    batch, length, heads, headdim, dstate = sizes.values()
    x, B = torch.ones(batch, length, heads, headdim), torch.ones(batch, length, 1, dstate)
    initial, D = torch.ones(batch, heads, headdim, dstate), torch.full((heads,), 2.0)
    with interpret(), mambatile.backend(backend):
        result = mambatile.mamba_chunk_scan_combined(
            x, torch.ones(batch, length, heads), -D, B, B, 64, D=D, initial_states=initial, return_final_states=True
        )
    torch.testing.assert_close(result, (2 * x, initial))
