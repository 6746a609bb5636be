"""The shipped H100 baseline and records, and the gate on real runs from that card."""

import json
import re
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import pytest
from commands import mambatile

from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning import records
from mambatile_reference.peers import TILEGYM
from mambatile_suites.core import registry
from mambatile_suites.core.grids import select
from mambatile_suites.core.implementation import EITHER
from mambatile_suites.core.recording import cute_kernels
from mambatile_suites.core.status import Status
from mambatile_suites.gate.acceptance import objections
from mambatile_suites.gate.baselines import Lookup
from mambatile_suites.gate.changes import Change
from mambatile_suites.gate.model import Skip
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import judge
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.inputs import shape_of
from mambatile_suites.report import speed
from mambatile_suites.report.tables import gaps
from mambatile_suites.reproduce import figures
from mambatile_suites.reproduce.evidence import PARTS, read_evidence, stored_folder
from mambatile_suites.reproduce.verdict import conclude, differing
from mambatile_suites.stacks.current import current_stack

ROOT, RUNS = Path(__file__).parents[3], Path(__file__).parents[1] / "support/h100_runs"
STORED = ROOT / "baselines/nvidia-h100-80gb-hbm3/torch2.11"
H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 132)
OF_OTHER_OPERATORS = [registry.load(name).default_grids[0] for name in registry.names()[1:]]


@pytest.fixture(scope="module")
def evidence():
    return read_evidence(stored_folder(None))


def baseline_of(grid):
    """The reproduction has its grids' baselines."""
    return read_run((stored_folder(None) if grid in PARTS else STORED) / f"{grid}.json")


def against_base(name):
    return judge(read_run(RUNS / f"{name}.json"), read_run(RUNS / "base.json"))


@pytest.mark.parametrize("grid", ["quick", "published", "models", "options", "dtypes", *OF_OTHER_OPERATORS])
def test_a_baseline_has_ours_and_its_peer_on_its_whole_grid_and_could_be_accepted(grid):
    baseline = baseline_of(grid)
    peers = set(registry.operator_of(select(grid)[0]).peers) - {"tilegym"}
    assert peers
    for impl in ("mambatile", *peers):
        assert set(speed.by_impl(baseline)[impl]) == {case.name for case in select(grid)}
    assert {(skip.impl, skip.kind) for skip in baseline.header.skipped} <= {
        ("tilegym", "unavailable" if grid == "dtypes" else "unsupported")
    }
    assert list(objections(baseline, 0.03)) == []


@pytest.mark.parametrize("grid", ["quick", "published", "models", "options", "dtypes", "ablation"])
def test_a_baseline_was_measured_with_todays_policy(grid):
    pytest.importorskip("cuda.tile")
    pytest.importorskip("cutlass")
    from mambatile.ssd.tuning.spaces import SPACES

    spaces = {space.name: space for space in SPACES.values()}
    ours = [each for each in baseline_of(grid).measurements if each.impl in spaces]
    assert ours
    for each in ours:
        case = Case.parse(each.case)
        is_cute = each.details.how == EITHER and bool(cute_kernels(case, H100))
        assert each.details.configuration == (None if is_cute else spaces[each.impl].policy(shape_of(case), H100))
        assert ("hopper_walk" in each.details.kernel_usage) == is_cute


def test_so_was_that_of_the_gradients():
    pytest.importorskip("cuda.tile")
    pytest.importorskip("cutlass")
    from mambatile.ssd.backward.policy import Config, built_in

    ours = speed.by_impl(read_run(STORED / "grad.json"))["mambatile"]
    for case in select("grad"):
        details, kernels = ours[case.name].details, {each.name for each in cute_kernels(case, H100)}
        assert {name for name in details.kernel_usage if name.startswith("hopper_")} == kernels, case.name
        if "hopper_gradients" not in kernels:
            assert Config.from_dict(details.configuration) == built_in(shape_of(case), H100), case.name


@pytest.mark.parametrize("grid", ["published", "models", "options"])
def test_the_reproduction_gates_its_grids_on_the_other_stack_too(grid):
    header = replace(baseline_of(grid).header, stack=baseline_of("quick").header.stack)
    assert Lookup().find(header, whole=True).path == stored_folder(None) / f"{grid}.json"


def test_a_run_without_causal_conv1d_says_so_and_is_gated_all_the_same():
    base = read_run(STORED / "conv.json")
    skips = [Skip(each.impl, each.case, "unavailable", "not installed") for each in base.measurements[1::2]]
    assert {skip.impl for skip in skips} == {"causal_conv1d"}
    run = replace(base, header=replace(base.header, skipped=skips), measurements=base.measurements[::2])
    verdict = judge(run, base)
    assert (verdict.status, {row.outcome for row in verdict.rows if row.gated}) == (Status.PASSED, {"same"})
    assert gaps(run)[0][0] == "causal_conv1d, unavailable: not installed"


def test_the_stored_reproduction_is_whole_and_its_second_run_agrees(evidence):
    assert tuple(evidence) == PARTS
    assert conclude(evidence, 0.03).problems == []


def test_the_docs_are_what_reproduce_makes_of_the_stored_runs(tmp_path):
    status, output = mambatile("reproduce", "--stored", "--out", tmp_path)
    assert status == 0, output
    made = {path.name: path.read_text(encoding="utf-8") for path in tmp_path.iterdir()}
    assert len(made) == 4
    assert made == {name: (ROOT / "docs" / name).read_text(encoding="utf-8") for name in made}


def test_the_reproduction_has_every_disclosed_compiler_and_peer(evidence):
    assert differing(evidence["published"].header)[0] == ["GPU", "Compute capability", "PyTorch"]
    assert all(map(speed.is_nearest, speed.by_impl(evidence["published"])["mamba_ssm"].values()))


@pytest.mark.parametrize("page", figures.pages(ROOT), ids=lambda path: path.name)
def test_a_page_has_no_speed_up_but_those_generated_from_the_stored_runs(page):
    text = page.read_text(encoding="utf-8")
    assert text == figures.filled(text), "run: python -m mambatile_suites.reproduce.figures"
    if page.name not in ("reproduction.md", "results.md"):
        assert set(re.findall(r"\d\.\d+x", figures.BLOCK.sub("", text))) <= {"1.14x", "1.82x"}  # NVIDIA's claim


def test_the_readmes_figure_for_the_gated_norm_is_the_geometric_mean_of_its_cases():
    document = json.loads((STORED / "norm.json").read_text(encoding="utf-8"))
    medians = {tuple(each["params"].values()): each["stats"]["median"] for each in document["benchmarks"]}
    ratios = [
        medians["mamba_ssm", case] / time
        for (impl, case), time in medians.items()
        if impl == "mambatile" and "-z" in case
    ]
    assert f"The gated norm | {geometric_mean(ratios):.2f}x ({len(ratios)})" in figures.headlines()


@pytest.mark.parametrize(("grid", "space"), [("published", "TileGymSpace"), ("grad", "TileGymGradientSpace")])
def test_tilegyms_stored_records_serve_every_case_that_it_takes(grid, space):
    if TILEGYM.absence() or current_stack().name not in ("disclosed", "torch2.11"):
        pytest.skip("the records are for the locked stacks' TileGym and cuTile")
    from mambatile_reference.peers import tilegym

    for case in select(grid):
        if case.length % 128 == 0 and case.headdim != 80:
            record = records.nearest([STORED / "tuning"], getattr(tilegym, space)(), shape_of(case), H100)
            assert 1 / 4 <= record.length / case.length <= 4


def test_stored_files_name_no_path():
    for path in [*(ROOT / "baselines").rglob("*.json"), *RUNS.iterdir()]:
        assert not re.search(r'[" ]/\w+/|://', json.dumps(json.loads(path.read_text(encoding="utf-8")))), path


@pytest.mark.parametrize("name", ["unchanged-12", "unchanged-19"])
def test_unchanged_code_passes(name):
    assert [row.outcome for row in against_base(name).rows] == ["same"] * 3


@pytest.mark.parametrize(("name", "length"), [("slowed-15", 4096), ("slowed-1", 16384), ("slowed-17", 65536)])
def test_a_needless_pass_that_costs_five_percent_fails_its_case_alone(name, length):
    verdict = against_base(name)
    assert (verdict.status, [each.case for each in verdict.findings]) == (
        Status.FAILED,
        [f"b4-l{length}-h8-n128-bf16-D-init"],
    )


def test_the_needless_kernel_is_named():
    assert "kernel vectorized_elementwise_kernel: not seen -> " in "".join(against_base("slowed-1").findings[0].details)


def test_the_upgrade_to_cutile_1_9_fails_for_tilegym_and_shows_its_spills():
    verdict = judge(read_run(RUNS / "cutile-1.9.json"), read_run(RUNS / "cutile-1.5.json"))
    assert (verdict.status, {each.impl for each in verdict.findings}) == (Status.FAILED, {"tilegym"})
    assert any(line.endswith("spill bytes 184 -> 496") for line in verdict.findings[0].details)
    assert Change("cuTile", "1.5.0", "1.9.0") in verdict.changes
