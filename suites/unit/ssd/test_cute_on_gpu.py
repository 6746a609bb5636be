"""What the check's cases do not show of the Hopper kernel: that no plan changes a bit, and that no wait can hang."""

from dataclasses import replace

import pytest
import torch

import mambatile
from mambatile.runtime import launch
from mambatile.runtime.backends import cute_obstacle
from mambatile.ssd.cute import policy
from mambatile_suites.core import registry, storage
from mambatile_suites.operators.scan.inputs import shape_of

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
RELAYED, CUT = "b7-l700-h96-n128-bf16-slow-D-init", "prefill-r2-l9000-h96-n128-bf16-slow-D-indexed"


@pytest.fixture(autouse=True)
def on_cute():
    if reason := cute_obstacle(GPU):
        pytest.skip(reason)
    with mambatile.backend("cute"):
        yield


def result_of(name):
    case = registry.parse_case(name)
    operator = registry.operator_of(case)
    return operator.call(operator.function, operator.make_inputs(case, GPU))


@pytest.mark.parametrize("name", ["b1-l3000-h4-n128-bf16-slow-D-init", "b1-l3000-h4-n128-fp16-slow-D-init", RELAYED])
def test_every_configuration_and_plan_gives_the_same_bits(name, monkeypatch):
    shape, expected = shape_of(registry.parse_case(name)), result_of(name)
    options = [
        e for config in policy.configs(shape) for e in policy.estimates(shape, config, False, launch.gpu_of(GPU))
    ]
    assert len(options) >= 4
    for option in options:
        monkeypatch.setattr(policy, "chosen", lambda *_, option=option: option)
        assert storage.same_bits(result_of(name), expected)


@pytest.mark.parametrize(("name", "claimed"), [(RELAYED, 300), (CUT, 768)])
def test_it_ends_with_the_same_bits_on_far_fewer_sms_than_it_planned_for(name, claimed, monkeypatch):
    expected, larger, plans, run = result_of(name), replace(launch.gpu_of(GPU), multiprocessors=claimed), [], launch.run
    monkeypatch.setattr(launch, "gpu_of", lambda _: larger)
    monkeypatch.setattr(launch, "run", lambda each, device: (plans.append(each[-1].arguments[-3]), run(each, device)))
    assert storage.same_bits(result_of(name), expected)
    assert [(plan.blocks, plan.is_relay) for plan in plans] == [(claimed, name == RELAYED)]


def test_relays_on_several_streams_and_beside_matmuls_do_not_wait_for_each_other():
    inputs = registry.load("scan").make_inputs(registry.parse_case(RELAYED), GPU)
    expected, square = mambatile.mamba_chunk_scan_combined(**inputs), torch.ones(2048, 2048, device=GPU)
    streams, results = [torch.cuda.Stream(priority=-index) for index in range(3)], []
    torch.cuda.synchronize()
    for stream in streams * 8:
        with torch.cuda.stream(stream):
            results.append(mambatile.mamba_chunk_scan_combined(**inputs))
            square @ square
    torch.cuda.synchronize()
    assert all(storage.same_bits(each, expected) for each in results)
