"""Which stored baseline gates a run."""

from dataclasses import replace
from pathlib import Path

import pytest
from synthetic_runs import H100, measurement, run, save

from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.baselines import SHIPPED, Lookup, baseline_path
from mambatile_suites.gate.model import Component, Stack
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import judge


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on(name, triton="3.6.0", cutile="1.5.0", seconds=100e-6, impl="mambatile", **header):
    stack = Stack(name, [Component("Triton", None, triton, None), Component("cuTile", None, cutile, None)], {})
    return run(measurement(impl, seconds=seconds), stack=stack, gated=[impl], **header)


def store(made, folder="baselines"):
    return save(baseline_path(Path(folder), made.header.device.name, made.header.stack.name, made.header.grid), made)


def test_an_upgrade_is_gated_on_the_stack_before_it_and_told_what_differs():
    store(on("old"))
    new = on("new", triton="3.7.1", seconds=800e-6)
    verdict = judge(new, Lookup().find(new.header, whole=True).run)
    assert verdict.status == Status.FAILED
    assert "The baseline is of the stack old, not new: Triton 3.6.0 -> 3.7.1." in verdict.notes


def test_the_own_stack_comes_first_then_the_fewest_differences_then_the_newest():
    header = on("new", "3.7.1", "1.9.0").header
    for made in (
        on("far", date="2026-09-01"),
        on("near", "3.7.1", date="2026-02-01"),
        on("newer", cutile="1.9.0", date="2026-03-01"),
        on("new", date="2026-01-01"),
    ):
        assert store(made) == Lookup().find(header, whole=True).path


def test_another_gpu_or_grid_is_never_the_nearest():
    store(on("old", device=replace(H100, name="NVIDIA H200")))
    store(on("old", grid="models"))
    assert Lookup().find(on("new").header, whole=True) is None


def test_a_baseline_without_the_users_kernel_does_not_hide_one_that_has_it():
    theirs = store(on("old", impl="mine:scan"))
    assert Lookup().find(on("torch2.11", impl="mine:scan").header, whole=False).path == theirs


def test_an_h100_is_gated_on_any_stack_by_a_shipped_baseline_whose_path_stays_private():
    shipped = read_run(SHIPPED / "nvidia-h100-80gb-hbm3/torch2.11/quick.json").header
    found = Lookup().find(replace(shipped, stack=replace(shipped.stack, name="disclosed")), whole=True)
    assert found.options() == ["--grid", "quick", "--baseline-stack", "torch2.11"]


def test_a_named_folder_is_the_only_one_searched():
    store(on("old"))
    Path("other").mkdir()
    assert Lookup(Path("other")).find(on("old").header, whole=True) is None


@pytest.mark.parametrize(
    ("lookup", "cause"),
    [(Lookup(Path("basleines")), "basleines, which is not a folder"), (Lookup(stack="olf"), "These have one: old")],
)
def test_a_mistyped_folder_or_stack_is_an_error(lookup, cause):
    store(on("old"))
    with pytest.raises(CannotJudgeError, match=cause):
        lookup.find(on("old").header, whole=True)


def test_a_damaged_candidate_is_an_error_and_not_passed_over():
    store(on("old")).write_text("{")
    with pytest.raises(CannotJudgeError, match="cut short"):
        Lookup().find(on("new").header, whole=True)
