"""Red means wrong: what is unsupported, what is the command's fault, and what only the interpreter cannot do."""

import os
import re
import signal
import subprocess
import sys
import time

import faulty
import pytest
import torch
import zoo
from commands import mambatile

from mambatile.runtime.workers import Pool, Worker
from mambatile_reference.step import step
from mambatile_suites import testing
from mambatile_suites.check import suite
from mambatile_suites.check.entrants import entrants_of
from mambatile_suites.check.examine import Depth, Examination, Examiner, Outcome
from mambatile_suites.check.isolation import Session
from mambatile_suites.check.plan import Visit
from mambatile_suites.check.results import Tally, conclude
from mambatile_suites.check.subject import Subject
from mambatile_suites.core import registry
from mambatile_suites.core.status import Status
from mambatile_suites.core.supports import Supports, supports

CPU = torch.device("cpu")
SMALL = "b1-l40-h2-p8-n8-bf16-slow"
needs_interpreter = pytest.mark.skipif(
    torch.cuda.is_available() or sys.platform != "linux", reason="needs Triton, no GPU"
)


def examined(function, name, declared=Supports(), **more):  # noqa: B008
    return Examiner(function, declared, True, CPU, **more).examine(registry.parse_case(name), Depth.FULL)


def test_pytorchs_own_not_implemented_error_is_a_crash_in_the_users_line():
    found = examined(faulty.lacks_16_bits, SMALL)
    assert found.outcome is Outcome.RAISED
    assert re.match(r"It raised NotImplementedError at faulty.py:\d+: .*BFloat16", found.message)
    assert examined(faulty.refuses_16_bits_and_gates, SMALL).outcome is Outcome.UNSUPPORTED


def test_an_error_deep_inside_pytorch_shows_the_users_frame():
    def scan(x, **_):
        return torch.nn.Linear(3, 3)(x)

    assert f"at test_verdicts.py:{scan.__code__.co_firstlineno + 1}:" in examined(scan, SMALL).message


def test_an_autograd_function_with_no_backward_pass_has_no_gradients():
    class Scan(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, inputs):
            return faulty.sound(**inputs)

    assert examined(lambda **inputs: Scan.apply(inputs["x"], inputs), f"grad-{SMALL}").outcome is Outcome.NO_GRADIENTS


def test_the_first_line_names_what_was_declared_away_and_what_was_always_refused(monkeypatch):
    def answer(session, subject, visit, timeout):
        return Examination(
            Outcome.UNSUPPORTED if visit.case.dtype == "fp16" else Outcome.PASSED, "No.", compared_with_triton=True
        )

    monkeypatch.setattr(Session, "examine", answer)
    request = suite.CheckRequest(["mambatile-torch"], [], 0, 0, operators=["scan"], declared="without=z,views,seq_idx")
    found, [result] = suite.check(request, CPU)
    assert {"fp16", "z", "views", "seq_idx"} <= set(result.unchecked)
    assert {"bf16", "D", "strided", "packed", "falling"}.isdisjoint(result.unchecked)
    assert f"not checked: {', '.join(result.unchecked)}" in found.summary


def test_a_kernel_with_no_dt_limit_is_never_given_a_negative_step():
    cases = testing.fixed_cases(supports(options=["dt_bias", "dt_softplus"], headdim=1, dstate=1))
    for inputs in (testing.make_inputs(case, CPU) for case in cases):
        assert "dt_softplus" in inputs or (inputs["dt"].double() + inputs.get("dt_bias", 0) >= 0).all()
    assert any("negative" in case for case in testing.fixed_cases(supports(options=["dt_limit"])))


def test_no_operand_gets_a_dtype_that_was_declared_away():
    for case in testing.fixed_cases(supports(dtypes="fp32", headdim=1, dstate=1)):
        dtypes = {each.dtype for each in testing.make_inputs(case, "meta").values() if torch.is_tensor(each)}
        assert dtypes <= {torch.float32, torch.int32, torch.int64}


def test_only_our_step_must_write_zeros_for_padding_rows():
    def leaves_padding(state, **inputs):
        y, after = step(state, **inputs)
        state.copy_(after)
        return y.float().masked_fill(inputs["state_batch_indices"][:, None, None] < 0, torch.nan)

    case = "step-b3-h2-p4-n4-fp32-pool"
    assert examined(leaves_padding, case).outcome is Outcome.PASSED
    assert "padding rows is not zero" in examined(leaves_padding, case, complete=True).fault


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--operator scan --case norm-r2-w16-fp32", "norm-r2-w16-fp32 is a case of norm, but --operator is scan"),
        (f"--examples 5 --case {SMALL}", "--examples would draw none"),
        ("--case norm-r2-w16-fp32", "Its signature does not fit: forward() got an unexpected keyword argument"),
    ],
)
def test_a_command_that_makes_no_sense_is_a_usage_error(arguments, cause):
    status, output = mambatile("check", "--impl", "zoo:plain_chunks", *arguments.split())
    assert (status, cause in output, "WRONG" in output) == (2, True, False), output


def test_a_type_error_inside_the_function_is_its_own_fault():
    assert examined(lambda **inputs: zoo.plain_chunks(**inputs, more=1), SMALL).outcome is Outcome.RAISED


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")
def test_a_process_that_the_system_kills_is_not_judged():
    session, subject = Session(Worker(preload=Subject.__module__)), Subject("faulty:is_killed")
    try:
        found = session.examine(subject, Visit(case := registry.parse_case(SMALL)), 120)
    finally:
        session.worker.close()
    assert conclude([Tally(subject, "", seen={case: found})], [])[0].status == Status.CANNOT_JUDGE


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")
@pytest.mark.parametrize(("first", "status", "words"), [("", 2, "interrupted after 1 cases"), ("-D", 1, "is wrong")])
@pytest.mark.slow
def test_an_interrupted_check_prints_what_it_has(tmp_path, first, status, words):
    (tmp_path / "mine.py").write_text(
        "import pathlib, time, faulty\n"
        "def scan(D=None, **inputs):\n"
        "    if 'z' in inputs and inputs['x'].shape[1] == 41:\n"
        "        pathlib.Path('waiting').touch(), time.sleep(600)\n"
        "    return faulty.sound(**inputs)\n"
    )
    cases = ["--case", SMALL + first, "--case", SMALL.replace("l40", "l41") + "-z"]
    command = [sys.executable, "-m", "mambatile_suites", "check", "--impl", "mine:scan", "--workers", "1", *cases]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "-1"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "waiting").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate()
    assert (process.returncode, words in output, "l41" in output) == (status, True, False), output


@needs_interpreter
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_users_triton_kernel_is_judged_on_a_cpu(dtype):
    import triton_norm

    testing.assert_equivalent(triton_norm.sound, f"norm-r3-w200-{dtype}")
    with pytest.raises(AssertionError, match="within row 0 to 2, channel 199,"):
        testing.assert_equivalent(triton_norm.short, f"norm-r3-w200-{dtype}")


@needs_interpreter
@pytest.mark.slow
def test_what_tritons_interpreter_lacks_is_no_fault_of_the_kernel():
    status, output = mambatile("check", "--impl", "triton_norm:with_ptx", "--case", "norm-r3-w200-bf16")
    assert status == 2, output
    assert "triton_norm:with_ptx (user's function, interpreted, rmsnorm_fn): not judged" in output
    assert "InterpreterError at triton_norm.py:20" in output


@needs_interpreter
@pytest.mark.slow
def test_a_function_that_launches_triton_gets_the_interpreters_time():
    request = suite.CheckRequest(["triton_norm:sound", "faulty:sound"], [], 0, 0, operators=["norm"])
    with Pool(1, preload=Subject.__module__) as pool:
        assert [each.timeout for each in entrants_of(request, CPU, [], pool)] == [180, 60]


@needs_interpreter
def test_a_users_triton_kernel_is_not_timed_on_a_cpu(tmp_path):
    status, output = mambatile("bench", "--impl", "triton_norm:sound", "--case", "norm-r3-w200-bf16", cwd=tmp_path)
    assert (status, "can only be timed on a GPU" in output) == (2, True), output
