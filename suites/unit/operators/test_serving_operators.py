"""What holds for each operator but the scan, which has suites of its own here."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from commands import mambatile as command
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import PLACES, on

import mambatile
from mambatile_reference.peers import MAMBA_SSM, mamba_serving
from mambatile_suites.check.examine import Depth, Examiner
from mambatile_suites.core import registry
from mambatile_suites.core.grids import select
from mambatile_suites.core.supports import Supports
from mambatile_suites.gate.runfile import read_run

OTHERS = [registry.load(name) for name in registry.names() if name not in ("scan", "grad")]
FIXED = [case for operator in OTHERS for case in operator.fixed]
LARGE = [case for operator in OTHERS for case in operator.large]
needs_mamba = pytest.mark.skipif(bool(MAMBA_SSM.absence()), reason="needs mamba_ssm")


def name_of(value):
    return getattr(value, "name", None)


def fault_of(case, device, function=None):
    operator = registry.operator_of(case)
    inputs = operator.make_inputs(case, device)
    expectation, tf32 = operator.expect(inputs), operator.implementations[0].tf32
    return expectation.judge(operator.call(function or operator.function, inputs), tf32).fault


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("case", FIXED, ids=name_of)
def test_fixed_cases_equal_the_reference(place, case):
    with on(place, multiprocessors=1 if case.seed else 132) as device:
        assert fault_of(case, device) is None


@pytest.mark.parametrize("place", ["torch", "interpreter"])
@pytest.mark.parametrize("operator", [each for each in OTHERS if "layer" not in each.name], ids=name_of)
@settings(max_examples=40)
@given(data=st.data())
def test_drawn_cases_equal_the_reference_and_their_names_replay_them(place, operator, data):
    case = data.draw(operator.drawn())
    assert registry.parse_case(case.name) == case
    with on(place, multiprocessors=data.draw(st.sampled_from([1, 132]))) as device:
        assert fault_of(case, device) is None


@pytest.mark.parametrize("case", [*FIXED, *LARGE], ids=name_of)
def test_cutile_accepts_the_launch(case):
    pytest.importorskip("cuda.tile")
    from mambatile.runtime.export import export
    from mambatile.runtime.launch import Gpu, StandIn, standing_in

    operator, launches = registry.operator_of(case), []
    with standing_in(StandIn("meta", Gpu("H100", 90, 132), launches.append)), mambatile.backend("cutile"):
        operator.call(operator.function, operator.make_inputs(case, torch.device("meta")))
    assert export(launches[-1], 90, "tileir_bytecode")


@needs_mamba
@pytest.mark.parametrize("name", ["step-b3-h2-p8-n16-bf16-statebf16-z-pool", "norm-r3-g2-w24-fp16-zlast-bias-shared"])
def test_mamba_ssm_equals_the_reference(name):
    case, device = registry.parse_case(name), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with registry.resolve("mamba_ssm", torch.device(device), registry.operator_of(case).name).ready() as function:
        assert fault_of(case, device, function) is None


@needs_mamba
@pytest.mark.parametrize(("module", "name"), [("selective_state_update",) * 2, ("layernorm_gated", "rmsnorm_fn")])
def test_the_signature_is_mamba_ssms_and_adds_only_optional_keywords(module, name):
    def described(function):
        every = inspect.signature(function).parameters.values()
        return [
            each.replace(annotation=None)
            for each in every
            if each.kind != each.KEYWORD_ONLY or each.default is each.empty
        ]

    assert described(getattr(mambatile, name)) == described(mamba_serving.original(module, name))


@pytest.mark.parametrize("operator", OTHERS, ids=name_of)
def test_an_operator_has_a_grid(operator):
    name = "serving" if operator.name == "prefill" else operator.name
    assert {case.name for case in select(name)} == set(operator.grids[name]) != set()


@pytest.mark.slow
def test_their_cases_are_benchmarked_accepted_and_reported_like_the_scans(tmp_path):
    step, norm = "step-b3-h2-p8-n16-fp32-D", "norm-r5-w32-bf16-z"
    grad = "grad-b1-l8-h2-p4-n16-fp32-slow"
    for words in (
        ("bench", "--case", step, "--case", norm, "--case", grad),
        ("accept", "--reason", "first"),
        ("report",),
    ):
        status, output = command(*words, cwd=tmp_path)
        assert status == 0, output
    [baseline] = tmp_path.glob("baselines/cpu/*/*.json")
    found = {each["params"]["case"]: each["extra_info"] for each in json.loads(baseline.read_text())["benchmarks"]}
    assert [(each["length"], each["fault"]) for each in (found[step], found[norm])] == [(3, None), (5, None)]
    # The state both ways, x and y, B and C, dt, A and D; and x, z, y and the weight.
    assert found[step]["floor_bytes"] == 4 * (2 * 768 + 2 * 48 + 2 * 48 + 6 + 2 + 2)
    assert found[norm]["floor_bytes"] == 2 * (3 * 160 + 32)
    # x, y, B, C, dt, A and the final state, each with its gradient.
    assert (found[grad]["floor_bytes"], found[grad]["fault"]) == (4 * 2 * (2 * 64 + 2 * 128 + 16 + 2 + 128), None)


def test_the_stored_h100_baseline_covers_the_steps_grid():
    run = read_run(Path(__file__).parents[3] / "baselines/nvidia-h100-80gb-hbm3/torch2.11/step.json")
    wanted = {(impl, case.name) for case in select("step") for impl in ("mambatile", "mamba_ssm")}
    assert {(each.impl, each.case) for each in run.measurements if not each.details.fault} == wanted


def test_the_check_keeps_the_share_of_the_bounds_that_a_result_used():
    case = registry.parse_case("prefill-r2-l40-h1-p8-n8-bf16-slow-padded")
    examiner = Examiner(mambatile.mamba_chunk_scan_varlen, Supports(), True, torch.device("cpu"), complete=True)
    assert 0 < examiner.examine(case, Depth.ONE_CALL).element_share < 1


@pytest.mark.parametrize(
    ("name", "floats", "indices"),
    [
        # x, y, dt, A, B and C; two slots of 2 x 3 x 5 for each request; cu_seqlens and state_indices
        ("prefill-r2-l7-h2-p3-n5-fp32-indexed-out", 42 + 42 + 14 + 2 + 35 + 35 + 4 * 30, 3 + 2),
        # likewise for 3 tokens, with one slot read and three written; the table and num_accepted_tokens
        ("decode-b1-t3-h2-p3-n5-fp32-blocks-out", 18 + 18 + 6 + 2 + 15 + 15 + 4 * 30, 3 + 1),
    ],
)
def test_the_memory_floor_counts_the_slots_that_a_call_moves_and_its_output_once(name, floats, indices, tmp_path):
    assert command("bench", "--impl", "mambatile-torch", "--case", name, "--out", tmp_path / "run.json")[0] == 0
    [measured] = read_run(tmp_path / "run.json").measurements
    assert measured.details.floor_bytes == 4 * (floats + indices)
