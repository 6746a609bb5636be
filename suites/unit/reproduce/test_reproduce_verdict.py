"""What `reproduce` concludes from run files."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from commands import mambatile
from synthetic_reproductions import B300, exact, published, stack
from synthetic_runs import run, samples, save

from mambatile_suites.core.grids import select
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.interval import Samples, geometric_mean_of_ratios, ratio_of_medians
from mambatile_suites.report.tables import Table
from mambatile_suites.reproduce import ablation, results, sensitivity
from mambatile_suites.reproduce.evidence import read_evidence
from mambatile_suites.reproduce.ratios import gain_in
from mambatile_suites.reproduce.verdict import conclude, disagreements, tally

PASSED, FAILED, CANNOT_JUDGE, NOISY = Status
CASE = "b4-l2048-h8-n128-bf16-D-init"
THREE = "mambatile-three-kernel"


def spoiled(whole, impl, **details):
    first = next(each for each in whole.measurements if each.impl == impl)
    others = [each for each in whole.measurements if each is not first]
    return replace(
        whole, measurements=others + [replace(first, details=replace(first.details, **details))] * bool(details)
    )


def test_the_claims_grid_is_the_one_that_tilegym_benchmarks():
    wanted = {f"b4-l{2**power}-h8-n{dstate}-bf16-D-init" for power in range(10, 19) for dstate in (64, 128, 256, 512)}
    assert {case.name for case in select("published")} == wanted


@pytest.mark.parametrize(
    ("ratios", "header", "status", "words"),
    [
        ((1.14, 1.82), {"device": B300}, PASSED, "Confirmed on the disclosed GPU and stack"),
        ((1.12, 2.1), {"device": B300, "stack": stack(Python="3.13.1")}, PASSED, "was disclosed: Python."),
        ((1.0, 1.82), {"device": B300}, FAILED, "5 of the 36 points clearly miss 1.14x"),
        ((1.14, 1.5), {"device": B300}, FAILED, "no point reaches 1.82x"),
        ((1.14, 1.82), {"device": B300, "stack": stack(Triton="3.6.0")}, PASSED, "because these differ: Triton."),
        ((1.14, 1.82), {"device": B300, "stack": replace(stack(), components=[])}, PASSED, "neither confirms"),
        ((1.14, 1.82), {}, PASSED, "The claim carries over to the NVIDIA H100"),
        ((1.0, 1.9), {}, PASSED, "carries over in part"),
        ((0.8, 1.2), {}, PASSED, "does not carry over"),
    ],
)
def test_only_the_disclosed_gpu_and_stack_can_confirm_or_refute(ratios, header, status, words):
    conclusion = conclude({"published": published(*ratios, **header)}, 0.03)
    assert (conclusion.status, words in conclusion.text) == (status, True), conclusion.text
    assert ("neither confirms nor refutes" in conclusion.text) != ("onfirmed on the disclosed" in conclusion.text)


def test_points_are_counted_below_inside_and_above_the_claim():
    # Steps of 0.03 from 0.96: 1.14 is the seventh point, and 1.80 the 29th.
    assert tally(gain_in(published(0.96, 2.01), "tilegym", "mamba_ssm")) == (6, 23, 7)


@pytest.mark.parametrize(
    ("impl", "details", "status", "words"),
    [
        ("tilegym", {"fault": "off by one"}, FAILED, "tilegym is wrong"),
        (THREE, {"fault": "off by one"}, FAILED, f"{THREE} is wrong"),
        ("mamba_ssm", {}, CANNOT_JUDGE, "ended before it measured mamba_ssm"),
        ("mamba_ssm", {"timer": "events"}, CANNOT_JUDGE, "cannot be compared on 1 of the 36 points"),
        ("tilegym", {"other_processes": 1}, NOISY, "another process"),
    ],
)
def test_a_wrong_missing_or_disturbed_point_allows_no_conclusion(impl, details, status, words):
    conclusion = conclude({"published": spoiled(published(device=B300), impl, **details)}, 0.03)
    assert (conclusion.status, conclusion.text[:13], words in conclusion.text) == (status, "No conclusion", True)


def test_a_second_run_has_to_agree_in_both_directions():
    seconds = (published(1.15, 1.83), published(1.14, 2.0), published(1.0, 1.82))
    assert [conclude({"published": published(), "repeat": each}, 0.03).status for each in seconds] == [
        PASSED,
        NOISY,
        NOISY,
    ]
    assert [bool(disagreements(published(), each, 0.03)) for each in seconds] == [False, True, True]


def test_the_mean_of_many_points_is_sharper_than_one():
    pairs = [(Samples(samples(2e-4, seed), 8), Samples(samples(1e-4, 50 + seed), 8)) for seed in range(25)]
    mean, one = geometric_mean_of_ratios(pairs), ratio_of_medians(*pairs[0])
    assert mean.low < 2 < mean.high
    assert 3 < (one.high - one.low) / (mean.high - mean.low) < 8  # the root of 25


def test_an_optimisations_worth_is_the_time_without_it_over_the_time_with_it():
    times = {
        THREE: 100e-6,
        f"{THREE} (without latency hints)": 125e-6,
        f"{THREE} (with swapped operands in compute_out)": 200e-6,
        f"{THREE} (without the [batch, head, token] layout)": 101e-6,
        "mambatile-fused": 80e-6,
    }
    table = ablation.worth_table(run(*(exact(impl, CASE, seconds) for impl, seconds in times.items())), 0.03)
    assert [(row[1][:5], row[3]) for row in table.rows] == [
        ("1.25x", "helps on 1 of 1"),
        ("-", "not measured"),
        ("0.50x", "hurts on 1 of 1"),
        ("1.01x", "does nothing"),
        ("-", "not measured"),
        ("-", "not measured"),
        ("1.25x", "helps on 1 of 1"),
    ]


def test_each_side_gets_its_own_best_chunk_size():
    times = {("mamba_ssm", 128): 300, ("mamba_ssm", 256): 240, ("tilegym", 64): 120, ("tilegym", 128): 200}
    chunks = run(*(exact(impl, f"{CASE}-c{size}", time / 1e6) for (impl, size), time in times.items()))
    chunks.measurements.append(exact("mamba_ssm", f"{CASE}-c512", 1e-6, fault="fast, and wrong"))
    rows = sensitivity.overview({"published": published(), "chunks": chunks}).rows
    assert [row[1][:5] for row in rows[2:]] == ["1.00x", "1.50x", "2.00x"]
    chunks.measurements.append(exact("mambatile", CASE, 100e-6))
    _, summary, *_ = results.blocks({"published": published(), "chunks": chunks})
    assert [row[1] for row in summary.rows[-2:]] == ["1.20x", "2.40x"]


def test_our_results_count_memory_without_the_results_and_an_options_cost_without_its_bytes():
    results_bytes = 4 * 2048 * 8 * 64 * 2 + 4 * 8 * 64 * 128 * 4
    grid = run(
        exact("mambatile", CASE, 50e-6, peak_bytes=results_bytes + 2**20, error=2.2e-3),
        exact("mamba_ssm", CASE, 150e-6, peak_bytes=results_bytes + 2**22),
        exact("tilegym", CASE, 100e-6),
    )
    more = 60_000_000 + round(2**31 / 720e-6 * 10e-6)  # 10 µs of the copy
    options = run(exact("mambatile", CASE, 50e-6), exact("mambatile", f"{CASE}-z", 66e-6, floor_bytes=more))
    summary, _, costs = (
        each for each in results.blocks({"published": grid, "options": options}) if isinstance(each, Table)
    )
    assert [row[1] for row in summary.rows[:5]] == ["2.00x", "3.00x", "2.00x", "0.25x", "1.10x"]
    assert [row[2] for row in costs.rows] == ["-", "+10.0%"]


def test_runs_of_two_machines_are_not_mixed(tmp_path):
    save(tmp_path / "published.json", published())
    save(tmp_path / "repeat.json", published(grid="repeat", device=B300))
    with pytest.raises(CannotJudgeError, match=r"repeat\.json is of the grid repeat on NVIDIA B300"):
        read_evidence(tmp_path)


def test_with_no_gpu_it_shows_the_stored_run_as_stored_and_keeps_names_as_text(tmp_path):
    card = replace(B300, name="<b>Toy</b> [x](y)")
    save(tmp_path / "stored/toy/disclosed/published.json", published(device=card))
    status, output = mambatile("reproduce", "--baselines", "stored", cwd=tmp_path)
    page = (tmp_path / "results/reproduce/reproduction.md").read_text(encoding="utf-8")
    assert (status, output.count("Stored result"), "measured nothing" in " ".join(page.split())) == (0, 2, True), output
    assert "<b>" not in page
    assert "so they are a faithful reproduction" in page
    plot = ElementTree.parse(tmp_path / "results/reproduce/reproduction.svg")
    assert card.name in plot.find("{*}title").text
    assert len(plot.findall(".//{*}polyline")) == 3 + 4 * 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--stored", "--baselines", "."), "There is no stored reproduction in ."),
        (("--from", "."), ". has no published.json"),
        (("--stored", "--require-gpu"), "cannot go with --require-gpu"),
    ],
)
def test_what_cannot_be_shown_is_exit_2_with_its_cause(tmp_path, arguments, cause):
    status, output = mambatile("reproduce", *arguments, cwd=tmp_path)
    assert (status, cause in output) == (2, True), output
