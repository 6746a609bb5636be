"""No value in one packed sequence, or in the padding, changes a bit of another."""

import math

import pytest
import torch
from serving import GPU, PLACES, inputs_of, on

pytest.importorskip("cuda.tile")

import mambatile
from mambatile.runtime import poison
from mambatile.ssd import problem, three_kernel
from mambatile.ssd.fused.backend import Config
from mambatile.ssd.fused.segments import JOINS, Cuts
from mambatile.ssd.fused.walk import WalkConfig
from mambatile.ssd.space import fixed
from mambatile_reference.scan import scan
from mambatile_suites.check.examine import Depth, Examiner, Outcome
from mambatile_suites.core import registry, storage
from mambatile_suites.core.supports import Supports

ROW = "b1-l600-h2-p16-n16-{}-slow-D-init-packed-varlen-at150.300.450"
OTHERS = [*range(150), *range(300, 600)]
CONFIGS = {
    "torch": None,
    "three kernels": three_kernel.Config(),
    **{join: Config(Cuts(4, join), walk=WalkConfig(swap=True, occupancy=2)) for join in JOINS},
    "in parts": Config(walk=WalkConfig(16, 16)),
}
WHERE = [*(("interpreter", name) for name in CONFIGS), *(pytest.param("gpu", n, marks=GPU.marks) for n in CONFIGS)]


def running(name):
    return mambatile.backend("torch") if name == "torch" else fixed(CONFIGS[name])


@pytest.mark.parametrize(("place", "config"), WHERE)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_one_bad_value_spoils_its_own_sequence_and_no_other(dtype, place, config):
    with on(place) as device, running(config):
        inputs = inputs_of(ROW.format(dtype), device)
        y, _, states = mambatile.mamba_chunk_scan_combined(**inputs)
        for name, token, value in [("x", 299, math.nan), ("B", 151, math.inf), ("dt", 290, 1e4), ("dt", 200, math.nan)]:
            spoiled = storage.duplicate(inputs)
            spoiled[name][0, token, 0] = value
            found, _, found_states = mambatile.mamba_chunk_scan_combined(**spoiled)
            assert storage.same_bits([found[0, OTHERS], found_states[[0, 2, 3]]], [y[0, OTHERS], states[[0, 2, 3]]])
            if not math.isfinite(value):  # and it is not hidden
                assert not found[0, token:300, 0].isfinite().any()
                assert not found_states[1, 0].isfinite().any()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("gate", ["", "-z"])
@pytest.mark.parametrize("name", ["x", "B", "C", "dout"])
def test_one_nan_reaches_its_own_sequences_gradients_and_no_others(name, gate, place):
    operator = registry.load("grad")
    with on(place) as device:
        inputs = inputs_of(f"grad-b1-l400-h1-p16-n16-bf16-slow-nofinal-packed-at150.300{gate}", device)
        clean = operator.call(operator.function, inputs)
        inputs[name][0, 280] = math.nan
        found = operator.call(operator.function, inputs)
    for each in ("x", "dt", "B", "C"):
        assert storage.same_bits(*(getattr(side, each)[0, OTHERS[:250]] for side in (found, clean)))
    has_step = inputs["dt"][0, 150:281, 0] > 0  # without one, a token's B has no gradient
    assert (found.C[0, 280:300] if name in ("x", "B") else found.B[0, 150:281][has_step]).isnan().all()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ["C", "dout"])
def test_a_nan_in_a_sequence_that_starts_with_a_chunk_does_not_reach_the_one_before(name, place):
    operator = registry.load("grad")
    with on(place) as device:
        inputs = inputs_of("grad-b1-l256-h1-p16-n16-bf16-slow-nofinal-init-packed-at128", device)
        clean = operator.call(operator.function, inputs)
        inputs[name][0, 140] = math.nan
        found = operator.call(operator.function, inputs)
    for each in ("x", "dt", "B", "C"):
        assert storage.same_bits(*(getattr(side, each)[0, :128] for side in (found, clean)))
    assert storage.same_bits(found.initial_states, clean.initial_states)
    assert found.x[0, 128:141].isnan().any()


@pytest.mark.parametrize("place", PLACES)
def test_a_nan_in_a_sequence_that_ends_with_a_chunk_does_not_reach_the_next(place):
    operator = registry.load("grad")
    with on(place) as device:
        inputs = inputs_of("grad-b1-l256-h1-p16-n16-bf16-slow-packed-at128", device)
        clean = operator.call(operator.function, inputs)
        inputs["dt"][0, 127] = math.nan
        found = operator.call(operator.function, inputs)
    for each in ("x", "dt", "B", "C"):
        assert storage.same_bits(*(getattr(side, each)[0, 128:] for side in (found, clean)))
    assert found.C[0, 127].isnan().all()


@pytest.mark.parametrize("place", PLACES)
def test_cu_seqlens_alone_keeps_sequences_apart(place):
    with on(place) as device:
        inputs = inputs_of(ROW.format("fp32"), device)
        with_both = mambatile.mamba_chunk_scan_combined(**inputs)
        alone = inputs | {"seq_idx": None}
        assert storage.same_bits(mambatile.mamba_chunk_scan_combined(**alone), with_both)
        without_states = mambatile.mamba_chunk_scan_combined(**alone | {"return_varlen_states": False})
    assert storage.same_bits(without_states, with_both[:2])


@pytest.mark.parametrize("return_varlen_states", [False, True])
def test_cu_seqlens_that_disagrees_with_seq_idx_is_refused(return_varlen_states):
    inputs = inputs_of(ROW.format("fp32")) | {"return_varlen_states": return_varlen_states}
    inputs["cu_seqlens"][2] = 310
    with pytest.raises(ValueError, match="disagree on whether a sequence starts at token 300"):
        mambatile.mamba_chunk_scan_combined(**inputs)


@pytest.mark.parametrize("place", PLACES[1:])
def test_where_the_host_cannot_read_cu_seqlens_a_wrong_one_gives_nan(monkeypatch, place):
    monkeypatch.setattr(problem, "is_readable", lambda _: False)
    monkeypatch.setattr(poison, "poison_of", lambda _: 0)  # or on the interpreter, what is unwritten would be NaN too
    with on(place) as device:
        inputs = inputs_of(ROW.format("bf16"), device)
        inputs["cu_seqlens"][2] = 301
        states = mambatile.mamba_chunk_scan_combined(**inputs)[2]
        assert states.isnan().flatten(1).all(1).tolist() == [False, True, True, False]
        inputs["cu_seqlens"][2] = 100
        assert mambatile.mamba_chunk_scan_combined(**inputs | {"seq_idx": None})[0].isnan().all()


def multiplying_by_zero(return_final_states, **inputs):
    y, state = scan(**inputs)
    return y.to(inputs["x"].dtype), state.float()


@pytest.mark.parametrize(("is_ours", "outcome"), [(False, Outcome.PASSED), (True, Outcome.WRONG)])
def test_the_check_holds_our_kernels_to_isolation_and_only_reports_it_of_others(is_ours, outcome):
    case = registry.parse_case("b1-l40-h1-p4-n4-fp32-slow-packed")
    examiner = Examiner(multiplying_by_zero, Supports(), False, torch.device("cpu"), needs_traits=is_ours)
    found = examiner.examine(case, Depth.SAME_SHAPE)
    assert found.outcome is outcome
    assert "With NaN and infinity outside the sequence" in (
        found.message if is_ours else dict(found.lacked)["isolation"]
    )
