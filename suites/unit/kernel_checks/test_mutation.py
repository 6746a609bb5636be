"""The mutation run's parts. The run itself takes minutes, and is `nox -s mutate`."""

import inspect

import pytest
import torch

pytest.importorskip("mutmut")
pytest.importorskip("cuda.tile")

from mambatile.ssd import tiles
from mambatile_suites.check.subject import Subject
from mambatile_suites.core.status import Status
from mambatile_suites.kernel_checks.mutation import trials
from mambatile_suites.kernel_checks.mutation.mutants import Mutant, mutants_of
from mambatile_suites.kernel_checks.mutation.run import Fate
from mambatile_suites.kernel_checks.mutation.score import listed, score
from mambatile_suites.operators.scan.case import Case

SOURCE = """
def kernel(x, row: Tuple[1]):
    tile = ct.load(x, (row, P), padding_mode=ZERO, latency=2).astype(f32)
    return ct.where(row < 1, tile * (a + b), zero)

def launcher():
    return 1 + 1
"""


def test_each_kind_of_slip_is_planted_once_and_only_in_the_named_functions():
    assert {mutant.change for mutant in mutants_of("module", SOURCE, {"kernel"})} == {
        "ct.load(x, (row, P), padding_mode=ZERO, latency=2).astype(f32) -> ct.load(x, (row, P), padding_mode=ZERO, latency=2)",  # noqa: E501
        "ct.load(x, (row, P), padding_mode=ZERO, latency=2) -> ct.load(x, (row, P), latency=2)",
        "(row, P) -> (0, P)",
        "ct.where(row < 1, tile * (a + b), zero) -> tile * (a + b)",
        "ct.where(row < 1, tile * (a + b), zero) -> zero",
        "< 1 -> <= 1",
        "row < 1 -> row < 2",
        "tile * (a + b) -> tile / (a + b)",
        "tile * (a + b) -> tile",
        "tile * (a + b) -> (a + b)",
        "(a + b) -> (a - b)",
        "(a + b) -> (a)",
        "(a + b) -> (b)",
    }


def test_a_lost_mask_leaves_an_operand_that_binds_as_the_call_did():
    mutants = mutants_of("module", "def kernel(a, t):\n    return 2 * ct.where(a, t + 3, t - 1).real\n", {"kernel"})
    results = []
    for mutant in (each for each in mutants if each.kind == "lost mask"):
        exec(mutant.source, scope := {})
        results.append(scope["kernel"](True, 10))
    assert results == [26, 18]


@pytest.mark.skipif(torch.cuda.is_available(), reason="mutants run on the interpreter")
def test_a_mask_that_is_off_by_one_is_reached_killed_and_taken_out_again():
    trial = trials.Trial(Subject("mambatile-fused"), Case.parse("b1-l70-h1-p4-n4-bf16-slow"))
    trace = trials.trace(trial)
    functions = {function for module, function, _ in trace.places if module == tiles.__name__}
    assert "reaches" in functions
    assert "fit" not in functions  # a launcher's
    [mutant] = (
        each for each in mutants_of(tiles.__name__, inspect.getsource(tiles), {"reaches"}) if ">= " in each.change[:3]
    )
    assert mutant[:3] in trace.places
    assert "The output is wrong" in trials.fault_of((mutant.module, mutant.function, mutant.source), trial)
    assert trials.trace(trial).fault is None


@pytest.mark.parametrize(
    ("killed", "reasons", "status"),
    [(19, {"m.f: left": "why"}, Status.PASSED), (18, {"m.f: left": "why"}, Status.FAILED), (99, {}, Status.FAILED)],
)
def test_the_run_passes_with_95_percent_killed_and_every_survivor_explained(killed, reasons, status):
    dead, alive = (Mutant("m", "f", 1, "number", change, "") for change in ("gone", "left"))
    assert score([Fate(dead, "wrong")] * killed + [Fate(alive)], reasons, is_whole=True)[0] == status


def test_each_test_that_the_survivors_name_exists(request):
    for test in set(listed("test").values()):
        path, _, name = test.partition("::")
        assert f"def {name}" in (request.config.rootpath / path).read_text()
