import sys
from pathlib import Path

import pytest

from mambatile.runtime.driver import Card, Driver
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.stacks import request
from mambatile_suites.stacks.plan import make_plan
from mambatile_suites.stacks.request import choose_flavour, parse_request

ROOT = Path(__file__).parents[3]
H100 = [Card("NVIDIA H100", 90)]
linux = pytest.mark.skipif(sys.platform != "linux", reason="Triton, CUDA's libraries and the peers are for Linux")


def plan(*arguments, flavour="gpu"):
    return make_plan(parse_request(arguments), flavour, ROOT)


def asked(made):
    return [line.partition(" ;")[0] for step in made.steps for line in step.requirements]


def test_the_arguments_that_choose_no_stack_go_on_in_their_order():
    parsed = parse_request(["--impl", "a", "--with", "torch==2.12.0", "--st", "b.json", "--stack=latest"])
    assert (parsed.stack, list(parsed.overrides)) == ("latest", ["torch"])
    assert parsed.rest == ["--impl", "a", "--st", "b.json"]


@linux
def test_the_default_is_the_disclosed_stack_with_the_peers_built_after_torch_and_without_dependencies():
    lock, mamba, tilegym, project = plan().steps
    assert "torch===2.13.0" in lock.requirements
    assert not any(line.startswith(("mamba", "tilegym")) for line in lock.requirements + lock.constraints)
    assert mamba.requirements[0].startswith("mamba-ssm==2.3.2.post1")
    assert {"--no-deps", "--no-build-isolation", "--no-cache-dir"} <= set(mamba.options)
    assert mamba.variables["MAMBA_SKIP_CUDA_BUILD"] == "TRUE"
    assert "--no-deps" in tilegym.options
    assert project.requirements == [f"--editable {ROOT.as_uri()}"]


@linux
def test_causal_conv1d_is_compiled_only_on_request_and_after_torch():
    *usual, convolution, _ = plan("--with", "causal-conv1d==1.7.0").steps
    assert (usual, convolution.requirements) == (plan().steps[:-1], ["causal-conv1d==1.7.0"])
    assert {"--no-deps", "--no-build-isolation", "--no-cache-dir"} <= set(convolution.options)


@linux
def test_a_cpu_install_asks_for_no_cuda_library_but_holds_any_that_torch_brings_to_the_gpu_lock():
    lock = plan(flavour="cpu").steps[0]
    assert not any(line.startswith("nvidia-cublas") for line in lock.requirements)
    assert any(line.startswith("nvidia-cublas==") for line in lock.constraints)
    assert "torch==2.13.0" in lock.constraints
    assert "--no-deps" not in lock.options


def test_another_torch_replaces_the_locked_one_and_its_libraries_and_comes_before_other_overrides():
    lines = asked(plan("--with", "triton==3.5.0", "--with", "torch==2.12.0"))
    assert [line for line in lines if line.startswith(("torch", "nvidia-cublas"))] == ["torch==2.12.0"]
    assert lines.index("torch==2.12.0") < lines.index("triton==3.5.0")


def test_overriding_tileiras_moves_ptxas_and_libnvvm_to_its_minor_release():
    moved = {"nvidia-cuda-tileiras==13.3.36", "nvidia-cuda-nvcc==13.3.*", "nvidia-nvvm==13.3.*"}
    made = plan("--with", "tileiras==13.3.36")
    assert moved <= set(asked(made)[-6:])
    assert not made.floating


@linux
def test_an_overridden_peer_is_installed_once_and_as_a_peer():
    (step,) = (s for s in plan("--with", "mamba_ssm==2.2.6").steps if s.requirements[0].startswith("mamba"))
    assert step.requirements == ["mamba_ssm==2.2.6"]
    assert "--no-deps" in step.options


def test_each_stack_has_a_folder_of_its_own_whatever_the_command_is_given():
    plans = [plan(), plan(flavour="cpu"), plan("--stack", "torch2.11"), plan("--stack", "latest")]
    plans += [plan("--with", f"torch==2.12.{patch}") for patch in range(2)]
    assert len({made.name for made in plans}) == len(plans)
    assert plan("--impl", "mamba_ssm") == plan()


def test_latest_and_a_url_are_resolved_each_time_and_a_lock_is_not():
    latest = plan("--stack", "latest")
    assert latest.floating
    assert "--upgrade-strategy=eager" in latest.steps[0].options
    assert not any("==" in line.partition(";")[0] for line in asked(latest))
    assert plan("--with", "triton @ file:///triton").floating
    assert not plan("--with", "triton==3.6.0").floating


def test_a_users_lock_is_installed_as_written_and_completed_without_moving_it(tmp_path):
    (tmp_path / "mine.txt").write_text("torch==2.12.0\nmambatile==0.1.0\n", encoding="utf-8")
    lock, rest, *_ = plan("--stack", str(tmp_path / "mine.txt")).steps
    assert (lock.requirements, lock.options) == (["torch==2.12.0"], ["--no-deps"])
    assert rest.constraints == ["torch==2.12.0"]
    assert any(line.startswith("pytest-benchmark") for line in rest.requirements)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--stack", "disclsed"], "Give disclosed, torch2.11, latest"), (["--with", "torch>2"], "NAME==VERSION")],
)
def test_a_bad_choice_is_refused_with_the_way_out(arguments, message):
    with pytest.raises(CannotJudgeError, match=message):
        plan(*arguments)


@pytest.mark.parametrize(
    ("driver", "arguments", "flavour"),
    [
        (None, [], "cpu"),
        (Driver("580.1", (13, 0), []), [], "cpu"),
        (Driver("580.1", (13, 0), H100), [], "gpu"),
        (Driver("580.1", (13, 0), H100), ["--no-gpu"], "cpu"),
        (Driver("535.1", (12, 2), H100), ["--no-gpu"], "cpu"),
    ],
)
def test_the_gpu_lock_is_for_a_visible_gpu(monkeypatch, driver, arguments, flavour):
    monkeypatch.setattr(request, "find_driver", lambda: driver)
    assert choose_flavour(parse_request(arguments), uses_gpu=True) == flavour


@pytest.mark.parametrize("driver", [Driver("535.1", (12, 2), H100), Driver("535.1", (13, 0), [], "MISMATCH")])
def test_a_bad_driver_stops_a_gpu_job_and_only_warns_any_other(monkeypatch, capsys, driver):
    monkeypatch.setattr(request, "find_driver", lambda: driver)
    with pytest.raises(CannotJudgeError, match=r"535\.1"):
        choose_flavour(parse_request([]), uses_gpu=True)
    assert choose_flavour(parse_request([]), uses_gpu=False) == "cpu"
    assert "535.1" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="the peers need Linux")
def test_only_the_stack_engines_has_the_engines_and_it_takes_none_of_their_dependencies():
    def engines_in(*arguments):
        steps = make_plan(parse_request(arguments), "cpu", ROOT).steps
        return [(*step.requirements, step.options[0]) for step in steps if step.title in ("vllm", "sglang")]

    assert engines_in() == []
    assert engines_in("--stack", "engines") == [("vllm==0.36.0", "--no-deps"), ("sglang==1.0.1", "--no-deps")]
