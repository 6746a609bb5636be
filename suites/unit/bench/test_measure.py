"""What is timed is what is checked."""

import faulty
import pytest
import torch

from mambatile.runtime.timing import Stopwatch, Timed
from mambatile_suites.bench.job import Entry
from mambatile_suites.bench.measure import EAGER_CALLS, measure_case
from mambatile_suites.bench.values import Values
from mambatile_suites.core import registry, storage

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SCAN = "b1-l100-h2-p8-n8-fp32-slow-D-init"
CASES = [SCAN, f"grad-{SCAN}-z-sliced", "step-b4-h2-p8-n8-fp32-D-pool", "norm-r4-w64-bf16-z", "normgrad-r4-w64-fp32-z"]


@pytest.fixture
def measured(tmp_path):
    def measure(*impls, case=SCAN, device=CPU):
        faulty.REMEMBERED.clear()
        faulty.HITS.clear()
        entries = [Entry(impl, registry.parse_case(case)) for impl in impls]
        return measure_case(entries, device, tmp_path / "culprit")

    return measure


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)])
def test_a_sound_kernel_is_right_after_its_samples(measured, case, device):
    [found] = measured("mambatile-torch", case=case, device=device)
    assert (found.details.fault, len(found.seconds) >= 64) == (None, True)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_sees_the_values_that_the_kernels_were_given(name):
    case = registry.parse_case(name)
    values = Values(registry.operator_of(case), case, CPU)
    first = storage.duplicate(values.given)
    values.redraw()
    for _ in range(3):
        values.vary()
    assert storage.changed(values.given, values.untouched(), ()) == []
    floating = {name for name, each in storage.tensors_of(first).items() if each.is_floating_point()}
    assert set(storage.changed(values.given, first, ())) == floating


def test_a_result_that_is_remembered_by_value_gains_nothing(measured):
    [found] = measured("faulty:remembers_by_value")
    assert found.details.fault is None
    assert sum(faulty.HITS[:EAGER_CALLS]) == EAGER_CALLS - 1
    # The samples. Each round's call that is not counted may repeat the values before it.
    assert faulty.HITS.count(False) > len(found.seconds)


@pytest.mark.parametrize("name", ["remembers_by_address", "remembers_its_decays"])
def test_a_stale_result_is_wrong_though_the_first_was_right(measured, name):
    stale, sound = measured(f"faulty:{name}", "faulty:sound", case=SCAN.replace("-slow", ""))  # so that A matters
    assert stale.details.error < 1e-5
    assert stale.details.fault.startswith("Called as it was timed, on new values:\nThe output is wrong")
    assert sound.details.fault is None


def test_a_kernel_that_spoils_its_inputs_fools_no_reference_and_harms_no_other(measured):
    spoiler, sound = measured("faulty:zeroes_its_input", "faulty:sound")
    assert (bool(spoiler.details.fault), sound.details.fault) == (True, None)


def test_a_replay_that_does_nothing_is_wrong(measured, monkeypatch):
    monkeypatch.setattr(Stopwatch, "prepare", lambda _, call: call() or Timed(lambda: None, "wall"))
    [found] = measured("faulty:sound")
    assert "The output is wrong" in found.details.fault


def test_pytorchs_own_not_implemented_error_is_an_error_and_a_refusal_is_not(measured):
    found = measured("faulty:lacks_16_bits", "faulty:refuses_16_bits_and_gates", case=SCAN.replace("fp32", "bf16"))
    assert [each.kind for each in found] == ["error", "unsupported"]
    assert found[0].reason.startswith("NotImplementedError at faulty.py:")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_kernel_that_idles_while_it_is_captured_is_wrong(measured):
    [found] = measured("faulty:idles_in_a_graph", device=GPU)
    assert found.details.fault.startswith("Replayed from the CUDA graph that was timed, on new values:")


@pytest.mark.gpu
def test_work_on_another_stream_ends_before_its_sample_does():
    stream, stopwatch, square, ends = torch.cuda.Stream(), Stopwatch(GPU), torch.zeros(4096, 4096, device=GPU), []

    def escape():
        pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        with torch.cuda.stream(stream):
            pair[0].record()
            square @ square
            pair[1].record()
        ends.append(pair)

    samples = stopwatch.samples(Timed(escape, "events"), 3, warm=False)
    assert all(1000 * sample >= start.elapsed_time(end) for sample, (start, end) in zip(samples, ends, strict=True))
