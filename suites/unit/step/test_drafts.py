"""Both decode steps with several tokens, where the cases do not go."""

import math

import pytest
import torch
from serving import PLACES, inputs_of, on

import mambatile
from mambatile_suites.core import registry, storage

STEP, CONV = "decode-b3-t4-h2-p8-n8-fp32-D-z-bias-softplus", "convdecode-b3-t4-d8-fp32-bias-silu"
BOTH = pytest.mark.parametrize("name", [STEP, CONV])


def operator_of(name):
    return registry.operator_of(registry.parse_case(name))


def decoded(name, inputs):
    return operator_of(name).call(operator_of(name).function, storage.duplicate(inputs))


def indices_in(inputs):
    return next(name for name in inputs if name.endswith("indices"))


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
    before = inputs["state" if name == STEP else "conv_state"]
    assert y[:tokens].isnan().all()
    assert y[tokens:10].isfinite().all()
    assert not y[10:].any()
    assert {*(pool != before).flatten(1).any(1).nonzero()[:, 0].tolist()} <= {*table[1:].flatten().tolist()}


@pytest.mark.parametrize("place", PLACES)
@BOTH
def test_a_destination_of_padding_keeps_nothing_and_one_past_the_pool_gives_nan(name, place):
    with on(place) as device:
        inputs = inputs_of(f"{name}-moved", device)
        y = decoded(name, inputs)[0]
        inputs[f"dst_{indices_in(inputs)}"].copy_(torch.tensor([-1, 0, 10**6]))
        found, pool, *_ = decoded(name, inputs | {"pad_slot_id": 0})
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
