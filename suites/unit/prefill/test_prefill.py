"""Prefill of the scan and of the convolution, where the cases do not go."""

import math
from itertools import pairwise

import pytest
import torch
from serving import KERNEL_PLACES, PLACES, inputs_of, on

from mambatile.runtime import pools
from mambatile_reference import serving
from mambatile_suites.core import registry, storage

SCAN = "prefill-r5-l300-h2-p16-n16-bf16-slow-D-z-bias-softplus-indexed"
CONV = "convprefill-r5-l40-d8-bf16-bias-silu-indexed"
BOTH = pytest.mark.parametrize("name", [SCAN, CONV])
PER_TOKEN = ("x", "dt", "B", "C", "z")


def operator_of(name):
    return registry.operator_of(registry.parse_case(name))


def served(name, inputs):
    return operator_of(name).call(operator_of(name).function, storage.duplicate(inputs))


def assert_each_request_has_the_bits_of_running_alone(name, device):
    inputs = inputs_of(name, device)
    y, states, _ = served(name, inputs)
    for number, (begin, end) in enumerate(pairwise(inputs["cu_seqlens"].tolist())):
        slot = inputs["state_indices"][number, None]
        alone = {each: inputs[each][begin:end].clone() for each in PER_TOKEN if each in inputs}
        alone |= {"cu_seqlens": inputs["cu_seqlens"].new_tensor([0, end - begin]), "state_indices": slot.clone()}
        found, found_states, _ = served(name, inputs | alone)
        assert storage.same_bits([found, found_states[slot]], [y[begin:end], states[slot]])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", [SCAN, CONV, "prefill-r2-l1700-h1-p8-n8-fp16-slow-indexed"])
def test_a_request_gets_the_bits_of_running_alone(name, place):
    with on(place) as device:
        assert_each_request_has_the_bits_of_running_alone(name, device)


@pytest.mark.parametrize("place", KERNEL_PLACES)
def test_a_huge_value_in_one_request_sets_no_float16_unit_of_another(place):
    name = "prefill-r2-l40-h1-p8-n8-fp16-slow-indexed"
    with on(place) as device:
        inputs = inputs_of(name, device)
        inputs["cu_seqlens"][1] = 10
        inputs["C"][10:] *= 2.0**-14
        inputs["B"][10:] *= 2.0**-6
        inputs["x"][10:] *= 2.0**12
        expected = served(name, inputs)[0]
        inputs["C"][:10] = 60000
        assert storage.same_bits(served(name, inputs)[0][10:], expected[10:])


@pytest.mark.parametrize("place", KERNEL_PLACES)
def test_requests_may_start_and_end_on_the_edges_of_segments(place):
    name = "prefill-r3-l2047-h1-p8-n8-fp32-none-indexed"
    with on(place) as device:
        inputs = inputs_of(name, device)
        inputs["cu_seqlens"][1:3] = torch.tensor([511, 511 + 1024])  # a segment has 512 tokens here
        assert operator_of(name).expect(inputs).judge(served(name, inputs), True).fault is None


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["h128-g8-n128", "h16-n128", "h40-n64"])
def test_it_does_so_where_a_batch_and_a_lone_request_get_other_configurations(shape):
    assert_each_request_has_the_bits_of_running_alone(
        f"prefill-r9-l8192-{shape}-bf16-slow-D-bias-softplus-indexed", "cuda"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["prefill-r6-l4096-h16-n128-bf16-slow-D-indexed", CONV])
def test_one_graph_serves_any_cu_seqlens_and_nothing_waits_for_the_gpu(name):
    name, graph = f"{name}-fresh-checkpoints", torch.cuda.CUDAGraph()
    operator, inputs = operator_of(name), inputs_of(name, "cuda")
    served(name, inputs)
    with torch.cuda.graph(graph):  # in which a wait is an error
        result = operator.call(operator.function, inputs)
    for other in ("s1", "padded-s2", "padded-empty-s3"):
        values = inputs_of(f"{name}-{other}", "cuda")
        storage.overwrite(inputs, values)
        graph.replay()
        assert operator.expect(values).judge(result, True).fault is None


@pytest.mark.parametrize("place", PLACES)
@BOTH
def test_checkpoints_change_no_bit_and_a_later_nan_does_not_reach_them(name, place):
    with on(place) as device:
        inputs = inputs_of(name, device)
        y, states, _ = served(name, inputs)
        ends, slots = inputs["cu_seqlens"].tolist(), inputs["state_indices"]
        end = max(pairwise(ends), key=lambda span: span[1] - span[0])[1]
        inputs |= {
            "checkpoint_tokens": slots.new_tensor([end - 2, -1, 10**6]),
            "checkpoint_indices": slots.new_zeros(3),
        }
        found, with_checkpoint, _ = served(name, inputs)
        assert storage.same_bits([found, with_checkpoint[1:]], [y, states[1:]])
        for each in {"x", "B"} & inputs.keys():
            inputs[each][end - 1] = math.nan
        assert storage.same_bits(served(name, inputs)[1][0], with_checkpoint[0])
        assert not torch.equal(with_checkpoint[0], states[0])


@pytest.mark.parametrize("place", PLACES)
@BOTH
def test_the_output_may_overwrite_x(name, place):
    with on(place) as device:
        inputs = inputs_of(f"{name}-padded", device)
        y, states, _ = served(name, inputs)
        assert operator_of(name).function(**inputs, out=inputs["x"]) is inputs["x"]
    assert storage.same_bits([inputs["x"], inputs["states"]], [y, states])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", [SCAN, CONV, "convprefill-r5-l40-d8-w1-bf16-long-indexed"])
def test_a_slot_past_the_pool_gives_nan_and_writes_nothing(name, place):
    with on(place) as device:
        inputs, (begin, end) = inputs_of(f"{name}-int64", device), (10, 25)
        inputs["cu_seqlens"][1:5], slot = torch.tensor([begin, end, 30, 35]), int(inputs["state_indices"][1])
        y, states, _ = served(name, inputs)
        inputs["state_indices"][1] = 2**32 + slot
        found, found_states, _ = served(name, inputs | {"out": torch.zeros_like(y)})
    y[begin:end], states[slot] = math.nan, inputs["states"][slot]
    torch.testing.assert_close([found, found_states], [y, states], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("place", PLACES)
@BOTH
def test_a_checkpoint_outside_the_requests_is_left_out(name, place):
    with on(place) as device:
        inputs = inputs_of(f"{name}-padded", device)
        states, end = served(name, inputs)[1], int(inputs["cu_seqlens"][-1])
        outside = inputs["state_indices"].new_tensor([-1, end, end + 1, 10**6])
        inputs |= {"checkpoint_tokens": outside, "checkpoint_indices": torch.zeros_like(outside)}
        assert storage.same_bits(served(name, inputs)[1], states)


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("change", [(0, 1), (2, 0), (5, 301), (3, -(2**31))])
@BOTH
def test_where_the_host_cannot_read_cu_seqlens_a_wrong_one_gives_nan_and_keeps_the_pool(
    monkeypatch, name, change, place
):
    monkeypatch.setattr(pools, "is_readable", lambda _: False)
    with on(place) as device:
        inputs = inputs_of(f"{name}-checkpoints", device)
        inputs["cu_seqlens"][change[0]] = change[1]
        inputs["out"] = torch.zeros_like(inputs["x"])  # the interpreter's new tensors are NaN already
        y, states, _ = served(name, inputs)
    assert y.isnan().all()
    assert torch.equal(states, inputs["states"])


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("name", ["prefill-r6-l40-h1-p4-n4-fp32-slow-padded", "convprefill-r6-l40-d4-fp32-padded"])
def test_all_of_a_cu_seqlens_is_read_that_takes_several_loads(monkeypatch, name, place):
    at_once = pytest.importorskip("mambatile.runtime.requests").ENDS
    monkeypatch.setattr(pools, "is_readable", lambda _: False)
    with on(place) as device:
        inputs = inputs_of(name, device)
        y, states, _ = served(name, inputs)
        # Three requests come before those that are empty, and three after.
        ends, slots = inputs["cu_seqlens"], torch.arange(6, device=device)
        inputs["cu_seqlens"] = torch.cat([ends[:3], ends[3].repeat(at_once), ends[3:]])
        inputs["state_indices"] = torch.cat([slots[:3], slots.new_full([at_once], -1), slots[3:]])
        assert storage.same_bits(served(name, inputs)[:2], (y, states))
        for index in (2, -2):
            wrong = {"cu_seqlens": inputs["cu_seqlens"].clone(), "out": torch.zeros_like(y)}
            wrong["cu_seqlens"][index] = wrong["cu_seqlens"][index - 1] - 1
            assert served(name, inputs | wrong)[0].isnan().all()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("ends", [[0], [0, 0, 0]])
@BOTH
def test_with_no_request_all_is_padding(name, ends, place):
    with on(place) as device:
        inputs = inputs_of(name, device) | {"cu_seqlens": torch.tensor(ends, device=device), "state_indices": None}
        inputs |= {each: torch.tensor([0], device=device) for each in ("checkpoint_tokens", "checkpoint_indices")}
        y, states, _ = served(name, inputs)
    assert not y.any()
    assert torch.equal(states, inputs["states"])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"cu_seqlens": torch.tensor([0, 9, 5, 10, 11, 12])}, ValueError, "cu_seqlens is .* must rise"),
        ({"state_indices": torch.zeros(4, dtype=torch.int32)}, ValueError, r"state_indices has shape \(4,\)"),
        ({"state_indices": None, "cu_seqlens": torch.arange(9)}, ValueError, "states has 7 slots"),
        ({"has_initial_state": torch.ones(5)}, TypeError, "has_initial_state has dtype torch.float32"),
        ({"checkpoint_tokens": torch.tensor([3])}, ValueError, "go together"),
        ({"out": torch.empty(3)}, ValueError, "out has shape"),
        ({"states": torch.empty(7, 3)}, ValueError, "states has shape"),
    ],
)
@BOTH
def test_a_wrong_argument_is_named(name, change, error, words):
    with pytest.raises(error, match=words):
        operator_of(name).function(**inputs_of(name) | change)


def test_the_checks_reference_is_the_scan_of_each_request():
    name = f"{SCAN}-fresh-checkpoints-padded-empty"
    inputs = inputs_of(name)
    (y, written), states = serving.prefill(**inputs), inputs["states"].clone()
    for place, state in written.items():
        states[place] = state
    expectation = operator_of(name).expect(inputs)
    assert expectation.judge((y.bfloat16(), states, None), False).fault is None
    states[int(inputs["checkpoint_indices"][0])] *= 1.1
    assert "checkpoints of tokens" in expectation.judge((y.bfloat16(), states, None), False).fault
