"""A call that repeats an earlier one's signature skips its checks and its plan, and must launch what it would have."""

import gc
import math
import weakref

import pytest
import torch

import mambatile
from mambatile.runtime import dispatch, launch, replay
from mambatile.runtime.backends import cute_obstacle
from mambatile.runtime.cute.kernels import CuteKernel
from mambatile.ssd import backends, space, three_kernel
from mambatile.ssd.cute import policy
from mambatile_suites.core import registry, storage

CPU, H100 = torch.device("cpu"), launch.Gpu("H100", 90, 132)
PLAIN, RELAYED, CHAINED = "b2-l100-h4-n64-bf16-D-init", "b7-l700-h96-n128-bf16-init", "b1-l30000-h2-n64-bf16-D"
CASES = [PLAIN, RELAYED, CHAINED, "b1-l70-h2-n64-fp16-Dp-z-bias-softplus-limit-init-packed-sliced"]


def inputs_of(name, device=CPU):
    return registry.load("scan").make_inputs(registry.parse_case(name), device)


def shifted(tensor):
    """Return a copy of the same strides, one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


CHANGES = {
    "nothing": lambda given: {},
    "strides": lambda given: {"x": transposed(given["x"]), "dt": transposed(given["dt"])},
    "alignment": lambda given: {name: shifted(given[name]) for name in ("B", "initial_states")},
    "alignment of x": lambda given: {"x": shifted(given["x"])},
    "alignment of C": lambda given: {"C": shifted(given["C"])},
    "alignment of z": lambda given: {"z": shifted(given["x"])},
    "alignment of the states": lambda given: {"initial_states": shifted(given["initial_states"])},
    "dtype": lambda given: {"D": given["D"].half(), "dt": given["dt"].half()},
    "absence": lambda given: {"D": None},
    "gate": lambda given: {"z": given["x"].clone()},
    "softplus": lambda given: {"dt_softplus": True},
    "limit": lambda given: {"dt_limit": [0.01, 0.05]},
}


@pytest.fixture
def launches(monkeypatch):
    """Of calls on CPU tensors, for which nothing runs."""
    found = []
    monkeypatch.setattr(replay, "REPLAYED", "cpu")
    monkeypatch.setitem(vars(backends.dispatch.backends["cute"]), "unavailable", lambda device: None)
    monkeypatch.setitem(vars(backends.dispatch.backends["cute"]), "yields", lambda problem: space.is_fixed())
    with launch.standing_in(launch.StandIn("cpu", H100, found.append)):
        yield found


def launched(launches, inputs):
    """Return what the kernel gets, with a name or an alignment for each address."""
    y, final = mambatile.mamba_chunk_scan_combined(**inputs | {"return_final_states": True})
    kernel, grid, arguments, *_ = launches.pop()
    tensors = inputs | {"y": y, "final": final}
    names = {each.data_ptr(): name for name, each in tensors.items() if isinstance(each, torch.Tensor)}
    arrays, *scalars = kernel.bind(*arguments)
    return kernel, grid, [(names.get(at, at % 16), *rest) for at, *rest in arrays], scalars


def unprepared(launches, inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "REPLAYED", None)
        return launched(launches, inputs)


@pytest.mark.parametrize("name", CASES)
def test_a_second_call_launches_the_same_on_its_own_tensors_and_asks_no_policy(name, launches, monkeypatch):
    first, second = inputs_of(name), inputs_of(name)
    expected = unprepared(launches, first)
    assert launched(launches, first) == expected
    monkeypatch.delattr(policy, "chosen")
    assert launched(launches, second) == expected
    plan = expected[3][1]
    assert (plan.is_relay, plan.is_chain) == (name == RELAYED, name == CHAINED)


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_of_the_same_sizes_gets_nothing_stale(change, launches):
    given = inputs_of(PLAIN)
    before, changed = launched(launches, given), given | CHANGES[change](given)
    expected = unprepared(launches, changed)
    assert launched(launches, changed) == launched(launches, changed) == expected
    assert (expected == before) == (change == "nothing")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"chunk_size": 128.0}, "chunk_size is 128.0"),
        ({"dt_limit": (math.nan, math.inf)}, "dt_limit is"),
        ({"dt_limit": {0: 1}}, "dt_limit is"),
        ({"A": torch.ones(4, device="meta")}, "A is on meta"),
        ({"A": torch.ones(4).numpy()}, "A is ndarray"),
        ({"x": None}, "x is NoneType"),
    ],
)
def test_a_wrong_argument_is_still_named(wrong, message, launches):
    given = inputs_of(PLAIN) | {"chunk_size": 128}
    launched(launches, given)
    with pytest.raises((TypeError, ValueError), match=message):
        mambatile.mamba_chunk_scan_combined(**given | wrong)


def test_a_later_choice_of_backend_or_configuration_is_followed(launches, monkeypatch):
    def is_on_cute():
        launches.clear()
        mambatile.mamba_chunk_scan_combined(**inputs_of(PLAIN))
        return isinstance(launches[-1].kernel, CuteKernel)

    assert is_on_cute()
    with mambatile.backend("cutile"):
        assert not is_on_cute()
    with space.fixed(three_kernel.Config()):
        assert not is_on_cute()
    assert is_on_cute()
    monkeypatch.setenv("MAMBATILE_BACKEND", "fused")
    assert not is_on_cute()


def test_calls_on_another_backend_take_no_signature(launches, monkeypatch):
    given = inputs_of(PLAIN)
    expected = launched(launches, given)
    with mambatile.backend("cutile"), monkeypatch.context() as patch:
        mambatile.mamba_chunk_scan_combined(**given)
        patch.delattr(dispatch, "signature_of")
        mambatile.mamba_chunk_scan_combined(**given)
    assert launched(launches, given) == expected
    monkeypatch.delattr(policy, "chosen")
    assert launched(launches, given) == expected


def test_autograd_follows_a_call_that_was_prepared_without_it(launches):
    given = inputs_of(PLAIN) | {"return_final_states": False}
    assert not mambatile.mamba_chunk_scan_combined(**given).requires_grad
    given["A"].requires_grad_()
    assert mambatile.mamba_chunk_scan_combined(**given).requires_grad
    assert len(backends.dispatch.prepared) == 1


def test_no_tensor_is_kept_and_only_so_many_signatures(launches, monkeypatch):
    monkeypatch.setattr(replay, "KEPT", 2)
    for length in range(1, 6):
        given = inputs_of(f"b1-l{length}-h2-n64-bf16-D-init")
        launched(launches, given)
        assert 1 <= len(backends.dispatch.prepared) <= 2
    references = [weakref.ref(each) for each in given.values() if isinstance(each, torch.Tensor)]
    del given
    gc.collect()
    assert [each() for each in references] == [None] * 7


@pytest.mark.gpu
def test_on_a_gpu_the_bits_are_those_of_a_call_that_is_planned_anew(monkeypatch):
    if reason := cute_obstacle(torch.device("cuda")):
        pytest.skip(reason)
    given = inputs_of(PLAIN, torch.device("cuda"))
    calls = [given | change(given) for change in CHANGES.values()]
    calls += [inputs_of(name, torch.device("cuda")) for name in CASES]
    calls += [each | {"dt": each["dt"] / 2} for each in calls]
    with mambatile.backend("cute"):
        found = [mambatile.mamba_chunk_scan_combined(**each) for each in calls]
        assert 0 < len(backends.dispatch.prepared) < len(calls)
        monkeypatch.setattr(replay, "REPLAYED", None)
        expected = [mambatile.mamba_chunk_scan_combined(**each) for each in calls]
    assert all(map(storage.same_bits, found, expected))
