"""A project's settings, and which implementation gets which cases."""

from pathlib import Path

import outside
import pytest
import torch
from synthetic_runs import STACK

from mambatile_suites import testing
from mambatile_suites.bench.job import BenchRequest
from mambatile_suites.bench.plan import plan
from mambatile_suites.check import suite
from mambatile_suites.core import project, registry, selection
from mambatile_suites.core.grids import select, workload
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.baselines import Lookup, own

CPU = torch.device("cpu")
TWO = """
[[shapes]]
rows = [2, 4]
width = 8
[[shapes]]
length = 8
heads = 2
dstate = 4
[[shapes]]
operator = "step"
device = "gpu"
heads = 2
dstate = 4
"""
SETTINGS = """
[tool.mambatile]
grids = ["perf/two.toml"]
baselines = "perf/stored"
peers = ["mambatile", "other"]

[tool.mambatile.implementations]
acme-norm = { function = "outside:my_norm", supports = "rows=4" }
acme-scan = "outside:my_scan"
other = { function = "faulty:sound", operator = "scan" }
"""
NORMS, SCAN = ["norm-r2-w8-bf16", "norm-r4-w8-bf16"], "b1-l8-h2-n4-bf16"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "perf").mkdir()
    (tmp_path / "perf/two.toml").write_text(TWO)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def timed(impls=(), grid=None, cases=(), operators=()):
    work = workload(impls, grid, cases, operators, on_gpu=False)
    return work.grid, {case.name: names for case, names in work.cases.items()}


@pytest.mark.parametrize("operator", ["norm", "step", "scan"])
def test_a_signature_tells_a_functions_operator_and_so_its_grid(operator):
    assert selection.owners(f"outside:my_{operator}") == [operator]
    assert timed([f"outside:my_{operator}"])[0] == f"{operator}-smoke".removeprefix("scan-")


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x, dt, A, B, C, cu_seqlens=None, **others: None, "scan"),
        (lambda x, dt, A, B, C, cu_seqlens, states, **others: None, "prefill"),
        (lambda state, x, dt, A, B, C, state_batch_indices=None, **others: None, "step"),
        (lambda x, conv_state, weight, conv_state_indices=None, **others: None, "convstep"),
    ],
)
def test_a_signature_that_fits_a_serving_operator_too_is_the_plain_ones(function, operator):
    assert selection.fitting(function, []) == operator


def test_each_function_gets_the_cases_of_its_own_operator(folder):
    _, cases = timed(["outside:my_norm", "outside:my_scan"], "perf/two.toml")
    assert cases == {SCAN: ["outside:my_scan"], **{name: ["outside:my_norm"] for name in NORMS}}
    assert list(timed(["faulty:sound"], "perf/two.toml", operators=["scan"])[1]) == [SCAN]
    with pytest.raises(CannotJudgeError, match="does not tell which of scan and norm"):
        timed(["faulty:sound"], "perf/two.toml")


def test_a_shape_may_be_for_one_kind_of_device(folder):
    on_gpu, on_cpu = ({case.name for case in select("perf/two.toml", on_gpu=each)} for each in (True, False))
    assert on_gpu - on_cpu == {"step-b1-h2-n4-bf16"}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_project_needs_no_option_in_any_of_its_folders(folder, monkeypatch, encoding, newline):
    Path("pyproject.toml").write_text(SETTINGS, encoding, newline=newline)
    monkeypatch.chdir("perf")
    assert timed() == ("user-two", {SCAN: ["acme-scan"], **{name: ["acme-norm"] for name in NORMS}})
    assert timed(["outside:my_scan"]) == timed(["acme-scan"], "two") == ("user-two", {SCAN: ["acme-scan"]})
    assert own() == Path("stored")
    assert [selection.peers(registry.load(name)) for name in ("grad", "norm")] == [
        ["mambatile", "other"],
        ["mambatile"],
    ]
    job, _ = plan(BenchRequest([], None, [], Lookup(), False, Path("run.json")), CPU, STACK)
    assert [(each.case, each.kind) for each in job.header.skipped] == [(NORMS[0], "unsupported")]


def test_no_implementation_and_no_case_of_a_project_is_left_out_in_silence(folder):
    Path("pyproject.toml").write_text(SETTINGS + 'acme-step = "outside:my_step"')
    with pytest.raises(CannotJudgeError, match="acme-step computes step, and the cases to time are of scan and norm"):
        timed()
    Path("perf/two.toml").write_text(TWO.replace('device = "gpu"', "") + 'cases = ["tally-rows1-width1-bins1-bf16"]')
    project.offer(["outside:TALLY"])
    with pytest.raises(CannotJudgeError, match="has cases of tally, and no implementation"):
        timed()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tool.mambatile]\ngrid = 'a.toml'", "unknown field `grid`"),
        ("[tool.mambatile]\nsource = 'src'", "Expected `array`"),
        ("[tool.mambatile.implementations]\na = 'outside.my_scan'", "module:function"),
        ("[tool.mambatile.implementations]\nmambatile = 'outside:my_scan'", "which is taken"),
        ("[tool.mambatile.implementations]\na = 'outside:absent'", r"a \(outside:absent\) cannot be loaded"),
        ("[tool.mambatile\n", "pyproject.toml cannot be read"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(folder, text, cause):
    Path("pyproject.toml").write_text(text)
    with pytest.raises(CannotJudgeError, match=cause):
        timed()


def test_the_search_for_settings_ends_at_the_top_of_a_repository(folder):
    Path("pyproject.toml").write_text(SETTINGS)
    (folder / "perf/.git").mkdir()
    assert project.find(folder / "perf").subjects == []


def test_a_declaration_takes_the_operators_own_names():
    declared = testing.supports(gradients="weight", without="views", width=[8, 16])
    [name, *_] = testing.fixed_cases(declared, "normgrad")
    assert name == "normgrad-r5-w16-bf16-z-only.weight-s1"
    testing.assert_equivalent(outside.only_the_weight_learns, name, CPU)
    with pytest.raises(AssertionError, match="The gradient of x"):
        testing.assert_equivalent(outside.only_the_weight_learns, name.replace("-only.weight", ""), CPU)
    with pytest.raises(CannotJudgeError, match="names 'dt', which is none of x, z, weight, bias"):
        testing.fixed_cases(testing.supports(gradients="dt"), "normgrad")


def test_a_function_that_needs_a_gpu_is_not_wrong_on_a_cpu():
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    with pytest.raises(CannotJudgeError, match="It asks for a GPU"):
        testing.assert_equivalent(outside.wants_a_gpu, SCAN, CPU)
    with pytest.raises(CannotJudgeError, match="outside:my_scan needs a GPU"):
        suite.check(suite.CheckRequest(["outside:my_scan"], [], 0, 0, declared="cpu=false"), CPU)


@pytest.mark.slow
def test_a_norm_without_gradients_passes_on_its_forward_pass(folder):
    Path("frozen.py").write_text(
        "import outside\ndef norm(x, weight, bias, **more): return outside.my_norm(x, weight, bias, **more).detach()"
    )
    step, _ = suite.check(suite.CheckRequest(["frozen:norm"], [], 0, 0, declared="rows=1:9 width=1:40", workers=1), CPU)
    assert (step.status, step.summary.endswith("the gradients of frozen:norm were not checked")) == (
        Status.PASSED,
        True,
    )
