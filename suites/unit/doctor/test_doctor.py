import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from stand_in_toolkits import linux_only, toolkit

from mambatile.runtime import launch, toolchain
from mambatile.runtime.driver import Card, Driver
from mambatile.runtime.launch import Gpu, StandIn, standing_in
from mambatile.runtime.workers import WorkerError
from mambatile_reference.peers import Peer
from mambatile_suites.doctor import diagnosis, probes
from mambatile_suites.doctor.diagnosis import as_text

pytestmark = linux_only
H100, T4 = Card("NVIDIA H100", 90), Card("Tesla T4", 75)


def doctor(*first_on_path, **variables):
    """The exit status, the report, and the findings by subject."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([*map(str, first_on_path), *sys.path]), **variables}
    command = [sys.executable, "-m", "mambatile_suites", "doctor", "--json"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    report = json.loads(done.stdout)
    return done.returncode, report, {finding["subject"]: finding for finding in report["findings"]}


def test_with_no_gpu_the_kernel_is_compiled_only_and_that_is_no_problem():
    status, report, findings = doctor(CUDA_VISIBLE_DEVICES="-1", MAMBATILE_BACKEND="auto")
    assert (status, report["ok"]) == (0, True)
    assert findings["CuTe DSL"]["state"] == "ok"
    assert findings["kernel"]["text"] == "A small kernel compiled for sm_90. With no GPU, it was not run."
    assert [(each["device"], each["backend"]) for each in report["devices"]] == [("cpu", "torch")]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_kernel_runs_and_cutile_is_chosen():
    status, report, findings = doctor(MAMBATILE_BACKEND="auto")
    assert status == 0, report["findings"]
    assert "with the right result" in findings["kernel"]["text"]
    assert report["devices"][0]["name"] == torch.cuda.get_device_name(0)
    assert report["devices"][0]["backend"] not in (None, "torch")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('libcudnn.so.9: cannot open')", "OSError: libcudnn.so.9: cannot open"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGSEGV)", "crashed (Segmentation fault)"),
    ],
)
def test_a_broken_torch_is_the_one_problem_and_the_compiler_is_still_checked(tmp_path, source, cause):
    (tmp_path / "torch.py").write_text(source, encoding="utf-8")
    status, report, findings = doctor(tmp_path)
    assert (status, report["ok"]) == (2, False)
    assert [name for name, finding in findings.items() if finding["state"] == "problem"] == ["torch"]
    assert cause in findings["torch"]["text"]
    assert "--force-reinstall torch==" in findings["torch"]["fix"]
    assert (findings["tileiras"]["state"], findings["kernel"]["state"]) == ("ok", "not run")


def test_a_compiler_that_looks_sound_but_fails_is_caught_by_the_kernel(tmp_path):
    failing = toolkit(tmp_path, compiling="echo 'out of luck' >&2; exit 3")
    status, report, findings = doctor(CUTILE_TILEIRAS_PATH=str(failing))
    assert (status, report["tileiras"]["origin"]) == (2, "CUTILE_TILEIRAS_PATH")
    assert "out of luck" in findings["kernel"]["text"]
    assert findings["kernel"]["fix"].startswith("unset CUTILE_TILEIRAS_PATH && ")


@pytest.fixture
def diagnose(monkeypatch):
    """Diagnose a machine with these cards, in this process. Backend selection is real; the kernel is not tried."""
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", "off")  # the probes set it, and this undoes that
    monkeypatch.delenv("MAMBATILE_BACKEND", raising=False)

    def run(*cards, cuda=(13, 0), **answers):
        driver = Driver("580.1", cuda, list(cards))
        answers = {"probe_torch": probes.Torch("2.13.0", "13.0", len(cards), "")} | answers
        answers = {"compile_kernel": None, "run_kernel": None} | answers

        def call(self, function, *arguments, timeout):
            try:
                answer = answers[function.__name__] if function.__name__ in answers else function(*arguments)
            except Exception as error:
                answer = WorkerError(f"{type(error).__name__}: {error}", "", exception=type(error).__name__)
            if isinstance(answer, WorkerError):
                raise answer
            return answer

        monkeypatch.setattr(diagnosis.Worker, "call", call)
        monkeypatch.setattr(diagnosis, "find_driver", lambda: driver)
        monkeypatch.setattr(toolchain, "find_driver", lambda: driver)
        monkeypatch.setattr(launch, "_cuda_gpu", lambda index: Gpu(cards[index].name, cards[index].arch, 1))
        toolchain.obstacle.cache_clear()
        return diagnosis.diagnose()

    yield run
    toolchain.obstacle.cache_clear()


@pytest.mark.parametrize(("version", "falls_back"), [("1.5.0", True), ("1.6.0", False)])
def test_cutile_1_5_serves_only_gpus_like_the_first(diagnose, monkeypatch, version, falls_back):
    monkeypatch.setattr(toolchain, "metadata", SimpleNamespace(version=lambda name: version))
    toolchain.mixed_gpus_problem.cache_clear()
    found = diagnose(H100, Card("NVIDIA A100", 80), H100)
    toolchain.mixed_gpus_problem.cache_clear()
    assert [each.backend == "torch" for each in found.devices] == [False, falls_back, False]
    assert ("compiles every kernel for cuda:0, which is sm_90" in as_text(found)) == falls_back


def test_each_gpu_gets_its_own_backend_and_reason(diagnose):
    found = diagnose(H100, T4)
    assert found.devices[0].backend not in (None, "torch")
    assert "cuda:1 (Tesla T4, sm_75): the torch backend will run. It is the fallback. cuTile needs" in as_text(found)
    assert [(each.subject, each.fix) for each in found.problems] == [("cuda:1", "export MAMBATILE_BACKEND=torch")]


def test_asking_for_torch_settles_a_gpu_that_is_too_old(diagnose, monkeypatch):
    monkeypatch.setenv("MAMBATILE_BACKEND", "torch")
    assert diagnose(T4).problems == []


def test_a_named_backend_that_cannot_run_is_not_shown_as_a_fallback(diagnose, monkeypatch):
    monkeypatch.setenv("MAMBATILE_BACKEND", "cutile")
    found = diagnose(H100, cuda=(12, 8))
    assert [each.subject for each in found.problems] == ["driver"]
    assert found.devices[0].backend is None
    assert "CUDA 12.8 at most" in found.devices[0].why


def test_a_misspelt_backend_is_a_problem(diagnose, monkeypatch):
    monkeypatch.setenv("MAMBATILE_BACKEND", "cutlie")
    assert [each.fix for each in diagnose(H100, H100).problems] == ["unset MAMBATILE_BACKEND"]


def test_a_cpu_build_of_torch_beside_a_gpu_is_a_problem(diagnose):
    (problem,) = diagnose(H100, probe_torch=probes.Torch("2.13.0+cpu", None, 0, "")).problems
    assert "built for the CPU alone" in problem.text
    assert problem.fix.endswith("torch===2.13.0")


@pytest.mark.parametrize(("probe", "subject"), [("probe_cutile", "cuTile"), ("run_kernel", "kernel")])
def test_a_probe_that_crashes_is_a_problem_with_its_log(diagnose, probe, subject):
    found = diagnose(H100, **{probe: WorkerError("crashed (Bus error)", "last words")})
    assert [each.subject for each in found.problems] == [subject]
    assert "| last words" in as_text(found)


def test_an_absent_peer_is_a_note_with_its_command(diagnose, monkeypatch):
    monkeypatch.setattr(diagnosis, "PEERS", {"gone": Peer("gone_for_good", "no-such", "1", "pip install gone")})
    found = diagnose(H100)
    assert found.problems == []
    assert "fix: pip install gone" in as_text(found)
    assert "gone_for_good  Not installed" in as_text(found)


def test_a_small_kernel_with_one_wrong_result_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", "off")

    def almost(launch):
        a, b, out = launch.arguments
        out.copy_(a.float() @ b.float())[3, 5] += 1

    with standing_in(StandIn("cpu", Gpu("", 90, 1), almost)), pytest.raises(RuntimeError, match="1 of 4096"):
        probes.run_kernel("cpu")


@pytest.mark.parametrize(
    ("has_hopper", "backend", "state"), [(True, "", "problem"), (True, "cutile", "note"), (False, "", "note")]
)
def test_a_missing_cute_dsl_is_a_problem_only_where_it_would_run(monkeypatch, has_hopper, backend, state):
    monkeypatch.setattr(diagnosis.cute, "builds", dict)
    monkeypatch.setattr(diagnosis.cute, "install_problem", diagnosis.cute.install_problem.__wrapped__)
    monkeypatch.setenv(probes.BACKEND, backend)
    found = diagnosis._cute(None, diagnosis.Finding("torch", "ok", ""), has_hopper)
    assert (found.state, found.text[:26]) == (state, "CuTe DSL is not installed:")
    assert "nvidia-cutlass-dsl[cu13]==4.6.3" in found.fix
