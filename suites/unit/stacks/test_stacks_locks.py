from pathlib import Path

import pytest
from packaging.requirements import Requirement

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.stacks.locks import FOLDER, lock_names, lock_path, parse_pin, read_lock
from mambatile_suites.stacks.plan import project_requirements
from mambatile_suites.stacks.refresh import lock_lines

ROOT = Path(__file__).parents[3]
COMMON = {"cuda-tile": "1.5.0", "mamba-ssm": "2.3.2.post1", "tilegym": "1.5.1"}
COMMON |= dict.fromkeys(["nvidia-cuda-tileiras", "nvidia-cuda-nvcc", "nvidia-nvvm"], "13.4.92")
STACKS = {
    "disclosed": {"torch": "2.13.0", "triton": "3.7.1", **COMMON},
    "torch2.11": {"torch": "2.11.0", "triton": "3.6.0", **COMMON},
}
every_lock = pytest.mark.parametrize(("name", "flavour"), [(n, f) for n in STACKS for f in ("gpu", "cpu")])


def versions(path, **machine):
    requirements = [(pin, Requirement(pin.line).marker) for pin in read_lock(path)]
    return {pin.name: pin.version for pin, marker in requirements if marker is None or marker.evaluate(machine)}


def on_linux(path, python="3.12.3"):
    return versions(path, sys_platform="linux", platform_machine="x86_64", python_full_version=python)


def test_the_default_stack_is_listed_first():
    assert lock_names() == ["disclosed", "torch2.11"]


@every_lock
def test_a_lock_holds_its_stacks_versions_and_names_no_place(name, flavour):
    locked = on_linux(lock_path(name, flavour)).items()
    assert STACKS[name].items() <= locked
    assert on_linux(FOLDER / f"{name}.in").items() <= locked, "run: nox -s lock"
    assert "://" not in lock_path(name, flavour).read_text(encoding="utf-8")


@every_lock
@pytest.mark.parametrize("python", ["3.11.0", "3.12.3", "3.13.0"])
def test_a_lock_satisfies_pyproject(name, flavour, python):
    locked = on_linux(lock_path(name, flavour), python)
    needs = map(Requirement, project_requirements(ROOT))
    assert [str(n) for n in needs if n.name not in locked or locked[n.name] not in n.specifier] == [], "nox -s lock"


@pytest.mark.parametrize("name", STACKS)
def test_the_cpu_lock_is_the_gpu_lock_without_torchs_cuda_libraries(name):
    cpu, gpu = on_linux(lock_path(name, "cpu")), on_linux(lock_path(name, "gpu"))
    assert cpu.items() < gpu.items()
    assert {"nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-nccl-cu13"} <= gpu.keys() - cpu.keys()


@pytest.mark.parametrize("name", STACKS)
def test_only_the_cpu_lock_admits_a_cpu_build_of_torch(name):
    def admits(flavour):
        (torch,) = (Requirement(pin.line) for pin in read_lock(lock_path(name, flavour)) if pin.name == "torch")
        return f"{STACKS[name]['torch']}+cpu" in torch.specifier

    assert (admits("cpu"), admits("gpu")) == (True, False)


@every_lock
def test_macos_and_windows_get_only_what_has_wheels_there(name, flavour):
    parts = {"torch", "triton", "cuda-tile", "nvidia-cuda-tileiras", "nvidia-cublas", "mamba-ssm", "tilegym"}
    mac = versions(lock_path(name, flavour), sys_platform="darwin", platform_machine="arm64")
    windows = versions(lock_path(name, flavour), sys_platform="win32", platform_machine="AMD64")
    assert parts & mac.keys() == {"torch"}
    assert parts & windows.keys() == {"torch", "cuda-tile", "nvidia-cuda-tileiras"}


def test_refreshing_keeps_the_nvidia_packages_that_the_compiler_needs_in_the_cpu_lock():
    torch, sympy, cublas, nvvm, peer = (
        parse_pin(f"{name}==1", "test") for name in ("torch", "sympy", "nvidia-cublas", "nvidia-nvvm", "tilegym")
    )
    locks = lock_lines([torch, sympy, cublas, nvvm], [nvvm], [peer])
    assert locks["cpu"][:-2] == ["torch==1", "sympy==1", "nvidia-nvvm==1"]
    assert locks["gpu"][:-2] == ["torch===1", "sympy==1", "nvidia-cublas==1", "nvidia-nvvm==1"]
    assert locks["cpu"][-1] == locks["gpu"][-1] == "tilegym==1 ; sys_platform == 'linux'"


def test_a_lock_may_have_comments_markers_hashes_and_urls(tmp_path):
    lock = tmp_path / "lock.txt"
    text = (
        "# top\nMamba_SSM==2.0 \\\n  --hash=sha256:ab\n  # via x\nold==1 ; python_version < '3'\nk @ file:///k#egg=k\n"
    )
    lock.write_text(text, encoding="utf-8")
    pins = read_lock(lock)
    assert [(p.name, p.version, p.applies) for p in pins] == [
        ("mamba-ssm", "2.0", True),
        ("old", "1", False),
        ("k", None, True),
    ]
    assert pins[0].line.endswith("--hash=sha256:ab")
    assert pins[2].line.endswith("#egg=k")


@pytest.mark.parametrize("content", [b"torch", b"torch>=2", b"torch==2.*", b"-r other.txt", b"# nothing", b"\xff\xfe"])
def test_a_file_that_is_no_lock_is_refused_by_name(tmp_path, content):
    (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(CannotJudgeError, match=r"mine\.txt"):
        read_lock(tmp_path / "mine.txt")
