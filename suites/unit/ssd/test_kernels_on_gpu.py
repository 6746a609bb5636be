import pytest
import torch

import mambatile
from mambatile.runtime import backends, toolchain
from mambatile.runtime.timing import Stopwatch
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.expectation import Expectation
from mambatile_suites.operators.scan.inputs import make_inputs

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
CASE = Case.parse("b2-l512-h4-n128-bf16-slow-D-init")


def test_a_batch_stride_past_32_bits_works():
    inputs = make_inputs(CASE, GPU)
    x = inputs["x"]
    spread = x.new_empty(2**31 + x[0].numel()).as_strided(x.shape, (2**31, *x.stride()[1:])).copy_(x)
    with mambatile.backend("cutile"):
        result = mambatile.mamba_chunk_scan_combined(**inputs | {"x": spread})
    assert Expectation(inputs).judge(result, tf32=True).fault is None


def test_parameters_and_expanded_views_reach_the_kernels():
    inputs = make_inputs(CASE, GPU)
    inputs |= {"A": torch.nn.Parameter(inputs["A"]), "B": inputs["B"][:1].expand_as(inputs["B"])}
    with mambatile.backend("cutile"), torch.no_grad():
        assert Expectation(inputs).judge(mambatile.mamba_chunk_scan_combined(**inputs), tf32=True).fault is None


def test_auto_warns_once_with_the_diagnosis_and_still_answers(monkeypatch):
    monkeypatch.setattr(
        toolchain, "obstacle", lambda arch: toolchain.SetupFault("tileiras is too old.", "pip install x")
    )
    monkeypatch.setattr(backends, "_warned", set())
    inputs = make_inputs(CASE, GPU)
    with pytest.warns(backends.FallbackWarning, match="tileiras is too old") as caught:
        results = [mambatile.mamba_chunk_scan_combined(**inputs) for _ in range(2)]
    assert len(caught) == 1
    assert Expectation(inputs).judge(results[1], tf32=True).fault is None


def test_a_call_that_synchronises_is_timed_between_plain_events():
    values, stopwatch = torch.ones(2**20, device=GPU), Stopwatch(GPU)
    timed = [stopwatch.prepare(call) for call in (values.sum, lambda: values.sum().item())]
    assert [each.timer for each in timed] == ["graph", "events"]
    assert all(len(stopwatch.samples(each, 3)) == 3 for each in timed)
