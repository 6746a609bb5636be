from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from synthetic_runs import H100, STACK, calibration, measurement, run, samples, save, typical

from mambatile_suites.core.status import Status
from mambatile_suites.gate.comparison import require_baseline_in
from mambatile_suites.gate.merge import replace_measurements
from mambatile_suites.gate.model import Checked, Device, Failure, Skip, Stage
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import judge, restrict

PASSED, FAILED, CANNOT_JUDGE, NOISY = Status
BASE = run(measurement())
CPU = Device("cpu", "CPU")
SHIFTING = [1980] * 4 + [1700] * 4


def against_base(slowdown=1.0, **details):
    return judge(run(measurement(seconds=100e-6 * slowdown, seed=5, **details)), BASE)


def said(verdict):
    lines = [line for each in verdict.findings for line in (each.summary, *each.details)]
    return "\n".join([verdict.headline, *lines, *verdict.notes])


def checked(impl="mambatile", passed=5, failures=()):
    return Checked(impl, "cuTile", passed, 0, passed, 0.5, 0.5, [Failure(case, "off", "replay") for case in failures])


@pytest.mark.parametrize("seconds", [15e-6, 1e-3])
@pytest.mark.parametrize("each", [5, 10])
@pytest.mark.parametrize(("factor", "outcome"), [(0.9, "faster"), (1, "same"), (1.023, "same"), (1.05, "slower")])
def test_process_noise_passes_and_five_percent_is_caught(seconds, each, factor, outcome):
    def many(scale, first_seed):
        like = measurement()
        drawn = (samples(seconds * scale, first_seed + index, each=each) for index in range(100))
        return run(*(replace(like, case=str(index), seconds=values) for index, values in enumerate(drawn)))

    assert {row.outcome for row in judge(many(factor, 0), many(1, 1000)).rows} == {outcome}


@pytest.mark.parametrize(
    ("microseconds", "kernels", "outcome"),
    [
        (5.22, {"rms_norm": 2.03e-6}, "same"),  # as unchanged code gave on an H100
        (4.45, {"rms_norm": 2.03e-6}, "same"),
        (5.22, {"rms_norm": 2.41e-6}, "slower"),
        (4.45, {"rms_norm": 1.64e-6}, "faster"),
        (5.22, {"rms_norm": 1.5e-6, "copy": 0.53e-6}, "slower"),
        (5.22, {}, "slower"),
        (5.45, {"rms_norm": 2.03e-6}, "slower"),
    ],
)
def test_half_a_microsecond_of_a_replay_counts_unless_the_kernels_kept_their_time(microseconds, kernels, outcome):
    small = partial(measurement, floor_bytes=30_000)
    base = run(small(seconds=4.83e-6, kernel_seconds={"rms_norm": 2.02e-6}))
    verdict = judge(run(small(seconds=microseconds * 1e-6, seed=5, kernel_seconds=kernels)), base)
    assert [row.outcome for row in verdict.rows] == [outcome]
    assert ("the kernels kept their time" in said(verdict)) == (outcome == "same")


def test_the_interval_holds_the_true_ratio_when_whole_rounds_move_together():
    def drawn(case, seed):
        random = np.random.default_rng(seed)
        values = 1e-3 * (1 + random.normal(0, 0.02, (8, 1)) + random.normal(0, 0.001, (8, 10)))
        return replace(BASE.measurements[0], case=str(case), seconds=values.ravel().tolist())

    new, base = (run(*(drawn(case, first + case) for case in range(200))) for first in (0, 1000))
    assert np.mean([row.timing.ratio.low <= 1 <= row.timing.ratio.high for row in judge(new, base).rows]) > 0.9


def test_the_verdict_does_not_depend_on_chance_or_order():
    new = typical(1.03, seed=1)
    backwards = replace(new, measurements=new.measurements[::-1])
    assert judge(new, typical()).rows == judge(backwards, typical()).rows[::-1]


def test_widely_spread_samples_are_inconclusive_except_against_themselves():
    noisy = run(replace(measurement(), seconds=np.repeat(np.linspace(70e-6, 130e-6, 8), 8).tolist()))
    assert judge(noisy, BASE).status == NOISY
    assert judge(noisy, BASE).suspects == [("mambatile", "short")]
    assert judge(noisy, noisy).status == PASSED


@pytest.mark.parametrize(("count", "status"), [(1, NOISY), (61, FAILED)])
def test_samples_that_no_longer_fill_their_rounds_are_still_judged(count, status):
    assert judge(run(replace(measurement(), seconds=samples(120e-6)[:count])), BASE).status == status


def test_the_threshold_can_be_widened():
    assert judge(typical(1.05, seed=1), typical(), threshold=0.1).status == PASSED


@pytest.mark.parametrize(
    ("slowdown", "details", "status"),
    [
        (1.0, {"other_processes": 1}, NOISY),
        (3.0, {"other_processes": 1}, NOISY),
        (1.0, {"sm_clock_mhz": SHIFTING}, NOISY),
        (1.1, {"sm_clock_mhz": SHIFTING}, NOISY),
        (1.5, {"sm_clock_mhz": SHIFTING}, FAILED),
        (1.0, {"sm_clock_mhz": SHIFTING, "power_capped": True}, NOISY),
        (1.0, {"sm_clock_mhz": [1755, 1830] * 4, "power_capped": True}, PASSED),
        (1.0, {"sm_clock_mhz": [1980, 1485, 1725, 1590, 1800, 1500, 1695, 1620], "power_capped": True}, PASSED),
        (1.0, {"sm_clock_mhz": [1980, 1485, 1725, 1590, 1800, 1500, 1695, 1620]}, NOISY),
        (1.05, {"sm_clock_mhz": [1755] * 8, "power_capped": True}, NOISY),
        (1.25, {"sm_clock_mhz": [1755] * 8, "power_capped": True}, FAILED),
        (1.0, {"throttled": ["thermal slowdown"]}, NOISY),
        (2.0, {"throttled": ["power brake"]}, NOISY),
    ],
)
def test_a_disturbed_gpu_never_passes_and_a_steady_cap_is_no_disturbance(slowdown, details, status):
    assert against_base(slowdown, **details).status == status


def test_a_disturbed_baseline_is_inconclusive_too():
    assert "in the baseline, another process" in judge(BASE, run(measurement(other_processes=1))).headline


@pytest.mark.parametrize(
    ("ours", "peer", "machine", "status", "words"),
    [
        (1.06, 1.0, 1.0, FAILED, "The machine held still"),
        (1.06, 1.06, 1.0, FAILED, "The machine does not explain"),
        (1.06, 1.06, 1.06, NOISY, "which could explain it"),
        (1.06, 1.0, 1.06, FAILED, "The machine does not explain"),
        (1.30, 1.06, 1.06, FAILED, "The machine does not explain"),
        (1.0, 0.83, 0.83, NOISY, "could hide a slowdown"),
        (0.83, 0.83, 0.83, PASSED, "The machine moved"),
        (1.0, 1.0, 0.83, PASSED, "The machine moved"),
        (1.0, 0.83, 1.0, PASSED, "The machine held still"),
    ],
)
def test_calibration_tells_the_machine_from_the_code(ours, peer, machine, status, words):
    new = run(
        measurement(seconds=100e-6 * ours, seed=1),
        measurement("mamba_ssm", seconds=100e-6 * peer, seed=2),
        calibration=calibration(copy=machine),
    )
    verdict = judge(new, run(measurement(), measurement("mamba_ssm")))
    assert verdict.status == status
    assert words in said(verdict)


@pytest.mark.parametrize(
    ("name", "tolerated", "too_much", "suspect"),
    [
        ("peak_bytes", 205 * 2**20, 220 * 2**20, False),
        ("error", 2.3e-3, 3e-3, False),
        ("eager_seconds", [150e-6], [200e-6], True),
    ],
)
def test_memory_error_and_eager_time_are_gated(name, tolerated, too_much, suspect):
    assert against_base(**{name: tolerated}).status == PASSED
    verdict = against_base(**{name: too_much})
    assert (verdict.status, bool(verdict.suspects)) == (FAILED, suspect)


def test_a_cpu_run_is_not_gated_on_eager_time_and_says_what_it_is():
    new, base = (run(measurement(timer="wall", eager_seconds=[eager]), device=CPU) for eager in (1.0, 1e-4))
    assert judge(new, base).status == PASSED
    assert "No GPU speed was measured" in judge(new, base).headline
    assert "No GPU speed was measured" in judge(new, None).headline


def test_a_slower_case_shows_its_kernels_and_configurations():
    text = said(against_base(1.2, configuration={"tile": 32}))
    assert "kernel compute_out: 90.0 µs -> 108.0 µs (+20.0%)" in text
    assert "configuration: tile 64 -> 32" in text


@pytest.mark.parametrize(("gated", "status"), [(["mambatile"], PASSED), (["mambatile", "mamba_ssm"], FAILED)])
@pytest.mark.parametrize("change", [{"seconds": 200e-6}, {"fault": "off at token 3"}])
def test_a_peer_is_reported_and_fails_only_when_gated(gated, status, change):
    base = run(measurement(), measurement("mamba_ssm"))
    verdict = judge(run(measurement(), measurement("mamba_ssm", **change), gated=gated), base)
    assert verdict.status == status
    assert [each.impl for each in verdict.findings] == ["mamba_ssm"]


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (run(measurement(), device=replace(H100, name="NVIDIA H200")), "this run from NVIDIA H200"),
        (run(measurement(timer="events")), "timed in another way"),
        (run(measurement(case="renamed")), "short is in the baseline and not in this run"),
        (run(measurement(case="b"), skipped=[Skip("mambatile", "short", "unsupported", "")]), "no longer runs short"),
        (run(measurement("mine:f"), gated=["mine:f"]), "no case of mine:f in common"),
        (run(), "measured on no case"),
    ],
)
def test_what_does_not_compare_is_never_a_pass(new, words):
    verdict = judge(new, BASE)
    assert verdict.status == CANNOT_JUDGE
    assert words in said(verdict)


def test_a_part_of_the_grid_passes_only_against_that_part_of_the_baseline():
    part = run(measurement("mambatile", "short", 30e-6, seed=7))
    assert judge(part, typical()).status == CANNOT_JUDGE
    assert judge(part, restrict(typical(), part.header.planned)).status == PASSED


def test_a_new_case_is_said_not_to_be_gated():
    verdict = judge(run(measurement(), measurement(case="added")), BASE)
    assert (verdict.status, verdict.without_baseline) == (PASSED, [("mambatile", "added")])
    assert verdict.headline == "Passed: 1 of 2 cases gated; no slowdown beyond 3% (1 same, 1 new, speed not gated)."


def test_another_stack_is_compared_and_its_changes_are_listed():
    stack = replace(STACK, name="latest", packages={"cuda-tile": "1.9.0", "numpy": "2.3.0"})
    verdict = judge(typical(1.1, seed=1, stack=stack), typical())
    assert (verdict.status, verdict.suspects) == (FAILED, [("mambatile", "long")])
    changes = [(each.name, each.before, each.after) for each in verdict.changes]
    assert changes == [("Stack", "disclosed", "latest"), ("cuda-tile", "1.5.0", "1.9.0")]


@pytest.mark.parametrize(
    ("new", "status"),
    [
        (run(measurement(fault="off at token 3")), FAILED),
        (run(measurement(error=None)), FAILED),
        (run(measurement(), checked=[checked(failures=["tiny"])]), FAILED),
        (run(measurement(), checked=[checked("mamba_ssm", failures=["tiny"])]), PASSED),
        (run(measurement(), checked=[checked(passed=0)]), CANNOT_JUDGE),
        (run(measurement(), steps=[Stage("compile", 1, "spills")]), FAILED),
        (run(measurement(), steps=[Stage("compile", -9, "killed")]), CANNOT_JUDGE),
        (run(measurement(), skipped=[Skip("mambatile", "b", "error", "crashed")]), FAILED),
        (run(measurement(), skipped=[Skip("mambatile", "b", "out-of-memory", "")]), CANNOT_JUDGE),
        (run(measurement(), skipped=[Skip("mambatile", "b", "unsupported", "")]), PASSED),
        (run(measurement(), skipped=[Skip("tilegym", "b", "error", "")]), PASSED),
        (run(measurement(), planned=[("mambatile", "short"), ("mambatile", "b")]), CANNOT_JUDGE),
        (run(skipped=[Skip("mambatile", "b", "unsupported", "")], checked=[checked()]), CANNOT_JUDGE),
        (run(measurement(), gated=[]), CANNOT_JUDGE),
        (run(checked=[checked()]), PASSED),
        (run(), CANNOT_JUDGE),
    ],
)
def test_without_a_baseline_the_verdict_rests_on_correctness(new, status):
    assert judge(new, None).status == status


def test_without_a_baseline_a_pass_says_how_to_gate_speed():
    verdict = judge(BASE, None)
    assert "speed not gated" in verdict.headline
    assert verdict.accept_command == 'mambatile accept results/run.json --reason "..."'


def test_a_second_measurement_replaces_the_first_and_nothing_else(tmp_path):
    first, again = typical(1.2), measurement("mambatile", "long", 300e-6, seed=9)
    replace_measurements(save(tmp_path / "run.json", first), save(tmp_path / "again.json", run(again)))
    expected = list(first.measurements)
    expected[2] = replace(again, details=replace(again.details, attempt=2))
    assert read_run(tmp_path / "run.json") == replace(first, measurements=expected)


def test_a_second_measurement_cannot_clear_a_wrong_result(tmp_path):
    wrong = run(measurement(seconds=1e-3, fault="off"))
    assert judge(wrong, BASE).suspects == []
    replace_measurements(save(tmp_path / "run.json", wrong), save(tmp_path / "again.json", BASE))
    assert read_run(tmp_path / "run.json") == wrong


def beside_a_peer(ours, peer, **header):
    """Each side is a slowdown and what else differs from the baseline, in which both take 100 µs."""
    sides = (("mambatile", *ours), ("mamba_ssm", *peer))
    new = run(*(measurement(impl, seconds=100e-6 * factor, seed=3, **more) for impl, factor, more in sides), **header)
    return judge(new, run(measurement(), measurement("mamba_ssm")))


LOW = {"sm_clock_mhz": [1650] * 8}


@pytest.mark.parametrize(
    ("ours", "peer", "status"),
    [
        ((1.15, LOW), (1.15, LOW), NOISY),
        ((1.15, LOW), (1.0, LOW), NOISY),  # a peer that waits for memory does not feel the clock
        ((1.15, LOW), (1.0, {}), FAILED),  # ours alone draws the power that lowers it
        ((1.5, LOW), (1.15, LOW), FAILED),
    ],
)
def test_a_steady_low_clock_is_not_the_codes_fault(ours, peer, status):
    verdict = beside_a_peer(ours, peer)
    assert verdict.status == status
    assert ("the GPU's clock was 1650 MHz, not 1980" in verdict.headline) == (status == NOISY)


def test_a_higher_clock_cannot_hide_a_slowdown():
    assert judge(run(measurement(seed=5)), run(measurement(**LOW))).status == NOISY


def with_slow_calls(each, every, factor):
    slow = [sample * (factor if index % every == 0 else 1) for index, sample in enumerate(each.seconds)]
    return replace(each, seconds=slow)


@pytest.mark.parametrize(
    ("every", "factor", "status"), [(4, 10, FAILED), (3, 2, FAILED), (8, 5, FAILED), (64, 50, PASSED)]
)
def test_a_slow_minority_of_calls_fails_and_one_outlier_does_not(every, factor, status):
    verdict = judge(run(with_slow_calls(measurement(seed=5), every, factor)), BASE)
    assert verdict.status == status
    assert ("The median held" in said(verdict)) == (status == FAILED)


def test_slow_calls_that_a_peer_has_too_are_noise():
    both = [measurement(), measurement("mamba_ssm")]
    assert judge(run(*(with_slow_calls(each, 4, 10) for each in both)), run(*both)).status == NOISY


@pytest.mark.parametrize(("peer_factor", "status"), [(5, NOISY), (1, FAILED)])
def test_a_few_slow_calls_of_a_peer_are_enough_for_that_doubt(peer_factor, status):
    """A slow host delays the first sample of some rounds, and may hit one implementation more often than another."""
    ours, peer = measurement(), measurement("mamba_ssm")
    verdict = judge(run(with_slow_calls(ours, 8, 5), with_slow_calls(peer, 64, peer_factor)), run(ours, peer))
    assert verdict.status == status


def test_a_time_far_under_the_memory_floor_is_neither_faster_nor_a_baseline():
    impossible = run(measurement(seconds=2e-6))  # 60 MB take 20 µs
    for verdict in (judge(impossible, None), judge(impossible, BASE), judge(BASE, impossible)):
        assert verdict.status == CANNOT_JUDGE
        assert "time on short is impossible" in verdict.headline
        assert not {row.outcome for row in verdict.rows} & {"faster", "slower"}


@pytest.mark.parametrize(("ours", "peer", "status"), [(180, 180, PASSED), (180, 100, FAILED), (400, 180, FAILED)])
def test_a_host_that_is_slow_for_the_peers_too_is_not_our_failure(ours, peer, status):
    verdict = beside_a_peer((1, {"eager_seconds": [ours * 1e-6]}), (1, {"eager_seconds": [peer * 1e-6]}))
    assert verdict.status == status


@pytest.mark.parametrize(("host", "status"), [(1.8, PASSED), (1.0, FAILED)])
def test_without_a_peer_the_calibration_shows_a_slow_host(host, status):
    def on(factor, eager):
        machine = replace(calibration(), host_seconds=[factor * 1e-4])
        return run(measurement(eager_seconds=[eager]), calibration=machine)

    assert judge(on(host, 180e-6), on(1.0, 100e-6)).status == status


def test_a_verdict_says_what_it_did_not_see():
    assert "NVML gave no readings" in against_base(sm_clock_mhz=[]).headline
    assert "NVML" not in against_base().headline
    assert "no equivalence results" in said(against_base())
    partly = run(
        measurement(),
        skipped=[Skip("mambatile", "odd", "unsupported", "")],
        checked=[replace(checked(), unsupported=3)],
    )
    assert "no equivalence results" not in said(judge(partly, BASE))
    assert judge(partly, BASE).headline == (
        "Passed: 1 of 2 cases gated; no slowdown beyond 3% (1 same). "
        "Unsupported, so not judged: 3 check cases and 1 benchmark."
    )


def test_a_pass_names_the_dtypes_and_options_that_were_not_checked():
    narrow = run(measurement(), checked=[replace(checked(), unchecked=["fp16", "z"])] * 2)
    assert judge(narrow, BASE).headline.endswith("(1 same). Not checked: fp16, z.")


def test_a_failed_check_has_its_own_cause_alone():
    step = Stage("check", 1, "wrong results from mambatile", ["Triton raised on 3 of the cases"])
    [finding] = judge(run(measurement(), checked=[checked(failures=["tiny"])], steps=[step]), None).findings
    assert (finding.details, finding.command) == (["off"], "replay")


def test_a_timeout_is_not_a_wrong_result():
    late = replace(checked(), failures=[Failure("tiny", "It gave no answer", "replay", timed_out=True)])
    assert judge(run(measurement(), checked=[late]), None).status == CANNOT_JUDGE


def test_an_interpreted_kernel_passes_on_its_check_alone_and_never_meets_a_required_baseline(tmp_path):
    skip = Skip("mambatile", "short", "interpreted", "its kernels can only be timed on a GPU.")
    untimed = run(skipped=[skip])
    assert judge(untimed, None).status == Status.CANNOT_JUDGE
    checked = replace(untimed.header, checked=[Checked("mambatile", "interpreted", 99, 0, 0, 0.1, 0.1, [])])
    path = save(tmp_path / "run.json", replace(untimed, header=checked))
    assert judge(read_run(path), None).status == Status.PASSED
    require_baseline_in(path, None, "accept")
    assert judge(read_run(path), None).status == Status.CANNOT_JUDGE
