"""What the check's cases do not show of the Hopper kernel: which plans change no bit, and that no wait can hang."""

from dataclasses import replace

import pytest
import torch

import mambatile
from mambatile.runtime import launch
from mambatile.runtime.backends import cute_obstacle
from mambatile.ssd.backends import dispatch
from mambatile.ssd.cute import policy, schedule
from mambatile_suites.core import registry, storage
from mambatile_suites.operators.scan.inputs import shape_of

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
RELAYED, CUT = "b7-l700-h96-n128-bf16-slow-D-init", "prefill-r2-l9000-h96-n128-bf16-slow-D-indexed"
CHAINED = "b2-l30000-h8-n128-bf16-slow-D-init"


@pytest.fixture(autouse=True)
def on_cute():
    if reason := cute_obstacle(GPU):
        pytest.skip(reason)
    with mambatile.backend("cute"):
        yield


def result_of(name):
    """It is planned anew."""
    dispatch.prepared.clear()
    case = registry.parse_case(name)
    operator = registry.operator_of(case)
    return operator.call(operator.function, operator.make_inputs(case, GPU))


@pytest.mark.parametrize("name", ["b1-l3000-h4-n128-bf16-slow-D-init", "b1-l3000-h4-n128-fp16-slow-D-init", RELAYED])
def test_every_configuration_and_plan_but_a_chain_gives_the_same_bits(name, monkeypatch):
    shape, gpu, results = shape_of(registry.parse_case(name)), launch.gpu_of(GPU), []
    options = [each for config in policy.configs(shape) for each in policy.estimates(shape, config, False, gpu)]
    for option in (each for each in options if not each.plan.is_chain):
        monkeypatch.setattr(policy, "chosen", lambda *_, option=option: option)
        results.append(result_of(name))
    assert len(results) >= 4
    assert all(storage.same_bits(each, results[0]) for each in results)


def test_a_chain_of_more_blocks_than_sms_ends_and_agrees_with_one_walk(monkeypatch):
    config, results = policy.configs(shape_of(registry.parse_case(CHAINED)))[0], []
    for plan in (schedule.in_waves(8, 16, 469, 16), schedule.in_a_chain(8, 16, 469, 40, 0.5)):
        monkeypatch.setattr(policy, "chosen", lambda *_, plan=plan: policy.Estimate(0, config, plan))
        results.append(result_of(CHAINED)[1])
    assert (results[1] - results[0]).norm() < 1e-4 * results[0].norm()


@pytest.mark.parametrize(("name", "claimed"), [(RELAYED, 300), (CUT, 768)])
def test_it_ends_with_the_same_bits_on_far_fewer_sms_than_it_planned_for(name, claimed, monkeypatch):
    expected, larger, plans, run = result_of(name), replace(launch.gpu_of(GPU), multiprocessors=claimed), [], launch.run
    monkeypatch.setattr(launch, "gpu_of", lambda _: larger)
    monkeypatch.setattr(launch, "run", lambda each, device: (plans.append(each[-1].arguments[-3]), run(each, device)))
    assert storage.same_bits(result_of(name), expected)
    assert [(plan.blocks, plan.is_relay) for plan in plans] == [(claimed, name == RELAYED)]


@pytest.mark.parametrize("name", [RELAYED, CHAINED])
def test_calls_on_several_streams_and_beside_matmuls_do_not_wait_for_each_other(name):
    inputs = registry.load("scan").make_inputs(registry.parse_case(name), GPU)
    expected, square = mambatile.mamba_chunk_scan_combined(**inputs), torch.ones(2048, 2048, device=GPU)
    streams, results = [torch.cuda.Stream(priority=-index) for index in range(3)], []
    torch.cuda.synchronize()
    for stream in streams * 8:
        with torch.cuda.stream(stream):
            results.append(mambatile.mamba_chunk_scan_combined(**inputs))
            square @ square
    torch.cuda.synchronize()
    assert all(storage.same_bits(each, expected) for each in results)
