"""The float64 gradients, and the call that the check and the benchmarks share."""

import pytest
import torch

import mambatile
from mambatile_reference.scan import scan
from mambatile_suites.core import bounds, registry
from mambatile_suites.operators.scan import grad_scales
from mambatile_suites.operators.scan.grad_case import GradCase
from mambatile_suites.operators.scan.grad_inputs import HARNESS

CPU = torch.device("cpu")


def inputs_of(name, device=CPU):
    return registry.load("grad").make_inputs(GradCase.parse(name), device)


def by_autograd(inputs):
    """Through the token-by-token scan, in float64."""
    arguments = HARNESS.arguments_of(inputs)
    del arguments["return_final_states"]
    leaves = {name: inputs[name].double().requires_grad_() for name in inputs["requires_grad"]}
    pairs = zip(scan(**arguments | leaves), ("dout", "dfinal_states"), strict=True)
    loss = sum((result * inputs[name]).sum() for result, name in pairs if name in inputs)
    return dict(zip(leaves, torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True), strict=True))


@pytest.mark.parametrize(
    "name",
    [
        "grad-b2-l150-h4-g2-p3-n5-fp32-slow-Dp-z-bias-softplus-limit-init-packed-at0.64.100",
        "grad-b2-l130-h4-p3-n2-bf16-mixed-D-bias-init-negative-outonly",
        "grad-b1-l129-h2-p3-n2-fp16-none-D-z-init-idle-stateonly",
        "grad-b1-l1-h1-p1-n1-fp32-fast-init",
    ],
)
def test_the_chunked_gradients_equal_autograds_through_the_plain_scan(name):
    inputs = inputs_of(name)
    blocks = {block.name: block.exact for block in registry.load("grad").expect(inputs).reference.blocks()}
    for input_name, gradient in by_autograd(inputs).items():
        exact = blocks[grad_scales.title(input_name)]
        exact = exact.transpose(1, 2) if input_name == "initial_states" else exact
        torch.testing.assert_close(exact.reshape(gradient.shape), gradient, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", ["x", "dt", "B", "C", "z"])
def test_every_token_of_a_large_cases_gradients_is_compared(monkeypatch, name):
    monkeypatch.setattr(bounds, "KEPT", 0)
    monkeypatch.setattr(bounds, "BLOCK", 64)
    monkeypatch.setattr(grad_scales, "LONG_CHUNK", 8)
    inputs = inputs_of("grad-b1-l100-h2-p2-n2-fp32-slow-D-z-init")
    expectation = registry.load("grad").expect(inputs)
    right = {each: gradient.float() for each, gradient in by_autograd(inputs).items()}
    assert expectation.judge_gradients(right, False).fault is None
    for token in (0, 20, 47, 48, 99):
        wrong = right[name].index_fill(1, torch.tensor(token), 99)
        assert f"within batch 0, token {token}," in expectation.judge_gradients(right | {name: wrong}, False).fault


def test_the_error_is_the_worst_gradients():
    inputs = inputs_of("grad-b1-l20-h2-p4-n4-fp32-slow")
    right = {name: each.float() for name, each in by_autograd(inputs).items()}
    outcome = registry.load("grad").expect(inputs).judge_gradients(right | {"B": right["B"] * 1.0002}, True)
    assert (outcome.error, outcome.errors["B"]) == pytest.approx((2e-4, 2e-4), rel=1e-2)
    assert outcome.errors["x"] < 1e-7


def test_the_call_runs_on_meta_tensors():
    inputs = inputs_of("grad-b2-l100-h4-n16-bf16-D-z-bias-init-zeros-dysummed", torch.device("meta"))
    found = registry.load("grad").call(mambatile.mamba_chunk_scan_combined, inputs)
    assert [getattr(found, name).shape for name in inputs["requires_grad"]] == [
        inputs[name].shape for name in inputs["requires_grad"]
    ]
