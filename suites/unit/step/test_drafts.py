"""Both decode steps with several tokens, where the cases do not go."""

import math

import pytest
import torch
from serving import KERNEL_PLACES, PLACES, inputs_of, on

import mambatile
from mambatile.runtime import drafts
from mambatile_suites.core import registry, storage

STEP, CONV = "decode-b3-t4-h2-p8-n8-fp32-D-z-bias-softplus", "convdecode-b3-t4-d8-fp32-bias-silu"
BOTH = pytest.mark.parametrize("name", [STEP, CONV])


def operator_of(name):
    return registry.operator_of(registry.parse_case(name))


def decoded(name, inputs):
    return operator_of(name).call(operator_of(name).function, storage.duplicate(inputs))


def decoded_over_zeros(name, inputs):
    """The interpreter's new tensors are NaN already, so only here does a NaN show that it was written."""
    return decoded(name, inputs | {"out": torch.zeros_like(inputs["x"])})


def indices_in(inputs):
    return next(name for name in inputs if name.endswith("indices"))


@pytest.mark.parametrize("place", KERNEL_PLACES)
def test_a_short_last_request_reads_nothing_past_x(place):
    name = "decode-b3-t4-h2-p8-n8-fp32-D-ragged-each"  # whose table bounds the tokens, so they are unrolled
    with on(place) as device:
        inputs = inputs_of(name, device)
        inputs |= {each: inputs[each][:3] for each in ("x", "dt", "B", "C")}
        inputs["cu_seqlens"].copy_(torch.arange(4))
        assert operator_of(name).expect(inputs).judge(decoded(name, inputs), True).fault is None


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("words", ["", "-tree", "-ragged-each", "-ragged"])
@BOTH
def test_the_output_may_overwrite_x(name, words, place):
    with on(place) as device:
        inputs = inputs_of(name + words, device)
        y, pool, *_ = decoded(name, inputs)
        found, found_pool, *_ = operator_of(name).call(operator_of(name).function, inputs | {"out": inputs["x"]})
    tokens = int(inputs["cu_seqlens"][-1]) if "cu_seqlens" in inputs else None
    assert found is inputs["x"]
    assert storage.same_bits([found[:tokens], found_pool], [y[:tokens], pool])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("wrong", ["source", "accepted", "length"])
@BOTH
def test_a_request_that_leaves_its_table_gets_nan_and_writes_nothing(name, wrong, place):
    with on(place) as device:
        inputs = inputs_of(f"{name}-ragged-each", device)
        table, tokens = inputs[indices_in(inputs)], 5 if wrong == "length" else 4
        inputs["cu_seqlens"].copy_(torch.tensor([0, tokens, 8, 10]))
        if wrong == "source":
            table[0] = 10**6
        inputs["num_accepted_tokens"][0] = 5 if wrong == "accepted" else 1
        y, pool, *_ = decoded(name, inputs)
        written = decoded_over_zeros(name, inputs)[0]
    before = inputs["state" if name == STEP else "conv_state"]
    assert y[:tokens].isnan().all()
    assert written[:tokens].isnan().all()
    assert y[tokens:10].isfinite().all()
    assert not y[10:].any()
    assert {*(pool != before).flatten(1).any(1).nonzero()[:, 0].tolist()} <= {*table[1:].flatten().tolist()}


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("ends", [[-1, 2], [10, 13], [2, 2]])
@BOTH
def test_a_request_that_is_empty_or_leaves_x_writes_no_state(monkeypatch, name, ends, place):
    monkeypatch.setattr(drafts, "is_readable", lambda _: False)
    with on(place) as device:
        inputs = inputs_of(f"{name}-ragged", device)
        inputs["cu_seqlens"].copy_(torch.tensor([ends[0], *[ends[1]] * 3]))
        y, pool, *_ = decoded_over_zeros(name, inputs)
    assert y[max(ends[0], 0) : ends[1]].isnan().all()
    assert torch.equal(pool, inputs["state" if name == STEP else "conv_state"])


@pytest.mark.parametrize("place", PLACES)
def test_more_accepted_tokens_than_the_window_holds_give_nan(place):
    with on(place) as device:
        inputs = inputs_of(f"{CONV}-window", device)
        inputs["num_accepted_tokens"][1] = 5
        y, pool, *_ = decoded_over_zeros(CONV, inputs)
    assert y.isnan().flatten(1).all(1).tolist() == [False, True, False]
    slot = inputs["conv_state_indices"][1]
    assert torch.equal(pool[slot], inputs["conv_state"][slot])


@pytest.mark.parametrize("place", PLACES)
@BOTH
def test_a_parent_that_is_no_earlier_token_means_the_token_before(name, place):
    with on(place) as device:
        inputs = inputs_of(f"{name}-tree", device)
        inputs["parent_tokens"][:] = torch.arange(-1, 3)
        chain = decoded(name, inputs)
        inputs["parent_tokens"][:] = torch.tensor([0, 7, -1, -3])
        assert storage.same_bits(decoded(name, inputs)[:2], chain[:2])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("words", ["each", "moved", "buffer"])
@BOTH
def test_a_table_that_is_left_out_has_its_default(name, words, place):
    with on(place) as device:
        inputs, rows = inputs_of(f"{name}-{words}", device), torch.arange(3, device=device)
        source = indices_in(inputs)
        defaults = {
            "each": {"num_accepted_tokens": torch.ones_like(rows)},
            "moved": {source: rows, f"dst_{source}": rows + 3},
            "buffer": {f"dst_{source}": rows, source: rows},
        }[words]
        inputs |= defaults
        given = decoded(name, inputs)
        inputs[next(iter(defaults))] = None
        assert storage.same_bits(decoded(name, inputs), given)


@pytest.mark.parametrize("place", PLACES)
@BOTH
def test_slot_0_is_no_padding_unless_it_is_named(name, place):
    with on(place) as device:
        inputs = inputs_of(f"{name}-ragged-each", device)
        inputs[indices_in(inputs)][0, 0], inputs["num_accepted_tokens"][0] = 0, 1
        assert operator_of(name).expect(inputs).judge(decoded(name, inputs), True).fault is None
        inputs["cu_seqlens"].copy_(torch.tensor([0, 5, 8, 10]))
        assert decoded_over_zeros(name, inputs)[0][:5].isnan().all()


@pytest.mark.parametrize("place", PLACES)
@BOTH
def test_a_destination_of_padding_keeps_nothing_and_one_past_the_pool_gives_nan(name, place):
    with on(place) as device:
        inputs = inputs_of(f"{name}-moved", device)
        y = decoded(name, inputs)[0]
        inputs[f"dst_{indices_in(inputs)}"].copy_(torch.tensor([-1, 0, 10**6]))
        found, pool, *_ = decoded_over_zeros(name, inputs | {"pad_slot_id": 0})
    (y if name == STEP else y.mT)[2, -1] = math.nan
    torch.testing.assert_close(found, y, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(pool, inputs["state" if name == STEP else "conv_state"])


@pytest.mark.parametrize("place", PLACES)
def test_a_chain_has_the_values_of_one_plain_step_after_another(place):
    with on(place) as device:
        inputs = inputs_of(STEP, device)
        y, pool, *_ = decoded(STEP, inputs)
        for t in range(4):
            token = {name: inputs[name][:, t] for name in ("x", "dt", "B", "C", "z")}
            torch.testing.assert_close(mambatile.selective_state_update(**inputs | token), y[:, t])
    torch.testing.assert_close(inputs["state"], pool)


@pytest.mark.parametrize(
    ("name", "change", "error", "words"),
    [
        (STEP, {"cu_seqlens": torch.tensor([0, 1])}, ValueError, "with cu_seqlens its tokens lie along axis 0"),
        (STEP, {"num_accepted_tokens": torch.ones(3, dtype=torch.int32)}, ValueError, "chooses a column"),
        (STEP, {"dst_state_batch_indices": torch.ones(3, 2, dtype=torch.int32)}, ValueError, "tokens=4"),
        (STEP, {"parent_tokens": torch.ones(3, 4)}, TypeError, "parent_tokens has dtype"),
        (STEP, {"draft_states": torch.ones(3, 2, 2, 8, 8)}, ValueError, "draft_states has shape"),
        (STEP, {"pad_slot_id": 0.0}, TypeError, "pad_slot_id is float"),
        (f"{STEP}-ragged", {"cu_seqlens": torch.tensor([0, 5, 4, 8])}, ValueError, "must rise"),
        (CONV, {"num_accepted_tokens": torch.ones(3, dtype=torch.int32)}, ValueError, "holds 3 tokens; .* needs 6"),
        (f"{CONV}-window", {"parent_tokens": torch.ones(3, 4, dtype=torch.int32)}, ValueError, "no tree"),
        (f"{CONV}-slot0", {"cache_seqlens": torch.ones(3, dtype=torch.int32)}, ValueError, "a ring"),
    ],
)
def test_a_wrong_argument_is_named(name, change, error, words):
    with pytest.raises(error, match=words):
        operator_of(name).function(**inputs_of(name) | change)
